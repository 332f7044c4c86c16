import os
import shutil
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from fusee import LLM, SamplingParams

ROOT = Path(__file__).parents[1]
SMALL = ["--max-num-seqs", "1", "--max-num-batched-tokens", "16"]


def command(*arguments, **variables):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8", **variables}
    line = [sys.executable, "-m", "fusee", *map(str, arguments)]
    return subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def refusal(*arguments):
    output, error = (process := command("generate", *arguments)).communicate()
    lines = [line for line in error.decode().splitlines() if not line.startswith("fusee: Compiling.")]
    assert (process.returncode, output, len(lines)) == (1, b"", 1), error
    return lines[0]


def test_a_built_wheel_streams_the_answer_from_outside_the_checkout(tiny_llama, tmp_path, monkeypatch):
    if not any(metadata.distributions(name="pip")):  # importing it would break a later import of setuptools
        pytest.skip("needs pip")
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fusee", source / "fusee")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", tmp_path / "site"]
    options.append("--ignore-requires-python")  # the suite also runs beside a GPU, on Python 3.12
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    monkeypatch.chdir(tmp_path)
    line = [tmp_path / "site/bin/fusee", "generate", tiny_llama, "hi", "--max-tokens", "20", *SMALL]
    variables = {"PYTHONPATH": str(tmp_path / "site"), "PYTHONIOENCODING": "utf-8"}
    result = subprocess.run(line, env=os.environ | variables, capture_output=True)
    with LLM(tiny_llama, max_num_seqs=1, max_num_batched_tokens=16) as llm:
        (expected,) = llm.chat([{"role": "user", "content": "hi"}], SamplingParams(temperature=0, max_tokens=20), False)
    assert (result.returncode, result.stdout.decode()) == (0, expected.outputs[0].text + "\n"), result.stderr
    assert (tmp_path / "site/fusee/compiler/dump/page.html").exists()
    assert "fusee.compiler.backend:backend" in next(tmp_path.glob("site/*/entry_points.txt")).read_text()


def test_a_wrong_name():
    assert "'no/such/model' is neither a folder nor a model on the hub" in refusal("no/such/model", "hi")


def test_truncated_and_pickled_weights(tiny_llama, tmp_path):
    weights = shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True) / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - 1)
    assert "model.safetensors is truncated or damaged" in refusal(tmp_path, "hi")
    weights.rename(tmp_path / "pytorch_model.bin")
    assert "only pickled weights" in refusal(tmp_path, "hi")


def test_empty_and_overlong_prompts(tiny_llama):
    assert refusal(tiny_llama, "") == "fusee: The prompt is empty."
    assert "65 tokens, and max_model_len is 64" in refusal(tiny_llama, "x" * 64, "--raw", "--max-model-len", 64, *SMALL)


def test_ctrl_c_stops_cleanly(tiny_llama, tmp_path):
    config = shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True) / "config.json"
    config.write_text(config.read_text().replace("1024", "100000"))  # far more tokens than can come in time
    process = command("generate", tmp_path, "hi", "--max-tokens", 99000, "--ignore-eos", "--temperature", 9, *SMALL)
    process.stdout.read(1)
    process.send_signal(signal.SIGINT)
    error = process.communicate()[1]
    assert process.returncode == 130 and error.endswith(b"\nfusee: interrupted\n") and b"Traceback" not in error
