"""Engines that start through the cache, or from an artifact."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fusee
from fusee import LLM, SamplingParams
from fusee.cache import keys
from fusee.cache.artifact import open_artifact
from fusee.cache.store import Store
from fusee.cli import main
from fusee.config import Settings
from fusee.errors import ArtifactError
from fusee.models.checkpoint import open_checkpoint
from fusee.models.jobs import make_job
from tests.support.accuracy import greedy_run, open_for_logits
from tests.support.interpreter import H100

SMALL = dict(max_num_seqs=1, max_num_batched_tokens=16)
FLAGS = ["--max-num-seqs", "1", "--max-num-batched-tokens", "16"]
HEAVY = ("fusee.compiler", "fusee.passes", "torch._dynamo", "torch._inductor", "transformers")

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def logits(folder, **settings):
    with open_for_logits(folder, **SMALL | settings) as llm:
        return greedy_run(llm, [list(range(20))], 2)[0][1]


def programs():
    return sum(each.parent.name == "program" for each in Store().entries())


def key_of(folder, target=H100):
    settings = Settings(str(folder))
    return keys.program_key(make_job(open_checkpoint(settings, headers_only=True), settings, target))


def test_whatever_changes_the_result_changes_the_key(folder, tmp_path, monkeypatch):
    seen = [logits(folder)]
    rope = dict(rope_type="default", rope_theta=50.0)
    for changes, settings in (
        ({}, dict(dtype="float16")),
        (dict(rope_parameters=rope), {}),
        (dict(rms_norm_eps=0.1), {}),
    ):
        edit(folder / "config.json", **changes)
        cached = logits(folder, **settings)
        with monkeypatch.context() as patch:
            patch.setenv("FUSEE_CACHE_DIR", str(tmp_path / str(len(seen))))
            assert torch.equal(cached, logits(folder, **settings))
        assert not any(torch.equal(cached, each) for each in seen)
        seen.append(cached)
    assert programs() == 4


def test_the_key_holds_the_source_of_every_pass_but_not_the_build_of_torch(tiny_llama, tmp_path, monkeypatch):
    first, second = (shutil.copytree(Path(fusee.__file__).parent, tmp_path / name) for name in "ab")
    with open(second / "passes/clean.py", "a") as file:
        file.write("\n")
    assert key_of(tiny_llama)[keys.SOURCE] == keys.source_digest(first) != keys.source_digest(second)
    found = []
    for version in ("2.11.0+cpu", "2.11.0+cu130", "2.12.0+cpu"):
        monkeypatch.setattr("importlib.metadata.version", lambda _, version=version: version)
        found.append(key_of(tiny_llama))
    assert found[0] == found[1] != found[2]


def test_a_fine_tune_reuses_the_program_with_its_own_weights_and_tokenizer(tiny_llama, folder):
    weights = {name: each.flip(0) for name, each in load_file(tiny_llama / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    edit(folder / "config.json", eos_token_id=[1, 2], transformers_version="4.0.0")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    assert not torch.equal(logits(tiny_llama), logits(folder)) and programs() == 1
    assert LLM(folder, **SMALL).chat([{"role": "user", "content": "hi"}], use_tqdm=False)[0].prompt == "hi?"


def test_three_engines_compile_once_and_then_a_start_imports_no_compiler(tiny_llama):
    script = f"""
import socket, sys
socket.socket.connect = None
from fusee.cli import main
main(["generate", {str(tiny_llama)!r}, "hi", "--max-tokens", "9", *{FLAGS}])
print(sorted(name for name in {HEAVY} if name in sys.modules), file=sys.stderr)
"""

    def start(**variables):
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", script], env=os.environ | variables, **pipes)

    results = [each.communicate() for each in [start() for _ in range(3)]]
    assert sum(b"Compiling" in error for _, error in results) == 1
    answer, error = start(PATH="", CC="false").communicate()
    assert error == b"[]\n" and answer.strip() and {each for each, _ in results} == {answer}


def test_an_artifact_moves_and_starts_without_the_cache(tiny_llama, tmp_path, monkeypatch, capsys):
    assert main(["compile", str(tiny_llama), "-o", str(tmp_path / "built"), "--dtype", "float16", *FLAGS]) == 0
    report = capsys.readouterr().out
    assert all(part in report for part in ("fuse_qkv 2", "5 a layer", "Unfused     none", "KiB a token", "trace"))
    expected, moved = logits(tiny_llama, dtype="float16"), (tmp_path / "built").rename(tmp_path / "moved")
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path / "unused"))
    monkeypatch.setattr("fusee.compiler.pipeline.compile_program", None)
    assert torch.equal(logits(tiny_llama, artifact=moved, max_num_seqs=None, max_model_len=1024), expected)
    assert not (tmp_path / "unused").exists()


def test_an_artifact_that_does_not_fit_says_what_differs(folder, tmp_path, monkeypatch):
    artifact = tmp_path / "my artifact"
    main(["compile", str(folder), "-o", str(artifact), "--target", "cpu", *FLAGS])
    monkeypatch.setattr("fusee.startup.find_target", lambda: None)

    def refusal(**settings):
        with pytest.raises(ArtifactError) as failure:
            LLM(folder, artifact=artifact, **settings)
        return str(failure.value)

    assert 'dtype ("bfloat16" -> "float16"), max_model_len (1024 -> 99)' in refusal(dtype="half", max_model_len=99)
    with pytest.raises(ArtifactError, match=r'target \("cpu" -> "sm_90"\)\. '):
        open_artifact(artifact, key_of(folder), Settings(str(folder)))
    with monkeypatch.context() as patch:
        patch.setattr("fusee.cache.entry.FORMAT_VERSION", 2)
        message = refusal(max_num_seqs=1)
        assert "format version 1" in message
        assert message.endswith(f"fusee compile {folder} -o '{artifact}' --max-num-seqs 1")
    with monkeypatch.context() as patch:
        patch.setattr("fusee.cache.keys.source_digest", lambda: "other")
        assert "another release" in refusal()
    edit(folder / "config.json", rms_norm_eps=0.5)
    assert "config.rms_norm_eps (1e-06 -> 0.5)" in refusal()
    os.truncate(artifact / "program.json", 10)
    assert "program.json fails its checksum" in refusal()
    assert main(["compile", str(folder), "-o", str(artifact), "--target", "cpu", *FLAGS]) == 0
    assert LLM(folder, artifact=artifact).generate("hi", SamplingParams(max_tokens=1), use_tqdm=False)[0].finished


@pytest.mark.parametrize("command", ["compile", "dump"])
def test_an_output_folder_with_a_users_files_is_left_alone(folder, command, capsys):
    before = {each: each.read_bytes() for each in folder.iterdir()}
    assert main([command, str(folder), "-o", str(folder)]) == 1 and "did not write" in capsys.readouterr().err
    assert {each: each.read_bytes() for each in folder.iterdir()} == before


def test_compiling_for_a_gpu_needs_no_gpu_and_no_weights(folder, tiny_llama, tmp_path):
    weights = folder / "model.safetensors"
    os.truncate(weights, 8 + int.from_bytes(weights.read_bytes()[:8], "little"))
    line = [sys.executable, "-m", "fusee", "compile", folder, "-o", tmp_path / "out", "--target", "sm_90", *FLAGS]
    variables = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
    assert "5 a layer at batch 1" in result.stdout and "build ..." in result.stderr, result.stderr
    plan = open_artifact(tmp_path / "out", key_of(tiny_llama), Settings(str(tiny_llama))).program.plan
    assert plan.target == H100 and all(each.image.startswith(b"\x7fELF") for each in plan.binaries.values())
