"""Tensor parallelism. With one GPU, all ranks share it."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from fusee import LLM, SamplingParams
from fusee.errors import ArtifactError, CapacityError, EngineError
from fusee.sampling_params import BeamSearchParams, StructuredOutputsParams
from tests.support.accuracy import Reference, greedy_run, on_ranks, open_for_logits, random_prompts
from tests.support.checkpoints import GROUPED, write_checkpoint
from tests.support.processes import are_gone
from tests.support.quantized import write_quantized
from tests.support.serving import wait_for

SMALL = dict(dtype="float32", max_num_seqs=4, max_num_batched_tokens=48, max_model_len=512)
THREE_KEY_HEADS = dict(num_attention_heads=9, num_key_value_heads=3, head_dim=8, hidden_size=72)
WINDOWED = dict(use_sliding_window=True, sliding_window=40, max_window_layers=1)
ENDLESS = SamplingParams(max_tokens=500, ignore_eos=True, n=64)


def ranks_of(llm):
    return [psutil.Process(each.pid) for each in llm.engine.runner._processes]


@pytest.mark.parametrize(
    ("ranks", "family", "changes", "settings"),
    [
        (2, "llama", dict(attention_bias=True, mlp_bias=True, **THREE_KEY_HEADS), {}),
        (4, "qwen2", dict(tie_word_embeddings=True, **WINDOWED), dict(disable_pass=["fuse_all_reduce"])),
        (4, "qwen3", dict(hidden_act="mish", **THREE_KEY_HEADS), dict(disable_custom_all_reduce=True)),
    ],
    ids=["padded key heads", "copied key heads", "an idle rank, and unfused operators"],
)
def test_dense_ranks_equal_transformers(tmp_path, ranks, family, changes, settings):
    write_checkpoint(tmp_path, family, **changes)
    with open_for_logits(tmp_path, **SMALL | settings | on_ranks(ranks)) as llm:
        Reference(tmp_path).check_fp32(greedy_run(llm, random_prompts([100, 1, 30], 301), 5))


@pytest.mark.parametrize(("ranks", "name"), [(2, "gptq act-order"), (4, "awq")])
def test_packed_ranks_equal_transformers_in_16_bits(tmp_path, ranks, name):
    folder, dense = write_quantized(write_checkpoint(tmp_path / "source", "qwen2", **GROUPED), tmp_path, name, 32)
    with open_for_logits(folder, **SMALL | dict(dtype="float16") | on_ranks(ranks)) as llm:
        runs = greedy_run(llm, random_prompts([70, 9]), 6) + greedy_run(llm, random_prompts([4]), 4)
    Reference(dense, torch.float16).check_16_bits(runs)


def test_every_kind_of_request_equals_one_rank_also_after_ctrl_c(tiny_llama, monkeypatch):
    structure = StructuredOutputsParams(regex="[a-f]{6}")
    asked = [
        SamplingParams(seed=1, top_p=0.9, frequency_penalty=1, logit_bias={5: 3}, n=2),
        SamplingParams(seed=2, structured_outputs=structure, prompt_logprobs=1),
    ]

    def results(llm):
        outputs = llm.generate(["hi", "x" * 70], asked, use_tqdm=False)
        beams = llm.beam_search(["hi"], BeamSearchParams(3, 5))[0].sequences
        tokens = [each.token_ids for result in outputs for each in result.outputs] + [each.tokens for each in beams]
        return tokens, [each.logprob for position in outputs[1].prompt_logprobs[1:] for each in position.values()]

    def interrupt(*_):
        raise KeyboardInterrupt

    with LLM(tiny_llama, **SMALL) as one, LLM(tiny_llama, **SMALL | on_ranks(2)) as two:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(two.engine.runner._receiver, "submit", interrupt)
            two.generate("hi", use_tqdm=False)
        (tokens, scores), (expected_tokens, expected_scores) = results(two), results(one)
        listening = [each for rank in ranks_of(two) for each in rank.net_connections() if each.status == "LISTEN"]
    assert tokens == expected_tokens and scores == pytest.approx(expected_scores, abs=1e-3)
    assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("number", "seconds", "message"),
    [(signal.SIGKILL, 10**9, "[Rr]ank"), (signal.SIGSTOP, 5, "did not answer within 5 s")],
)
def test_a_rank_that_dies_or_hangs_fails_every_request(tiny_llama, number, seconds, message):
    with LLM(tiny_llama, **SMALL | on_ranks(2), step_timeout=seconds) as llm, ThreadPoolExecutor(2) as threads:
        ranks = ranks_of(llm)
        calls = [threads.submit(llm.generate, "hi", ENDLESS, use_tqdm=False) for _ in range(2)]
        wait_for(lambda: len(llm.engine._unfinished) > 64 and llm.engine.runner._number > 3)
        ranks[1].send_signal(number)
        for call in calls:
            assert call.exception(10) or {each.finish_reason for each in call.result()[0].outputs} >= {"error"}
        with pytest.raises(EngineError, match=message):
            llm.generate("hi", use_tqdm=False)
        wait_for(lambda: are_gone(ranks))


def test_engines_in_turn_leave_no_process_thread_or_file(tiny_llama, tmp_path):
    def use(**settings):
        with LLM(tiny_llama, **SMALL | on_ranks(2) | settings) as llm:
            return llm, llm.generate("hi", SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].token_ids

    def held():
        return psutil.Process().children(), psutil.Process().num_fds(), threading.active_count()

    line = [sys.executable, "-m", "fusee", "compile", tiny_llama, "-o", tmp_path, "-tp", "2"]
    line += [f"--{name}={value}" for name, value in SMALL.items()]
    assert "2; the figures below are for each" in subprocess.check_output(line, text=True)
    with pytest.raises(ArtifactError, match=r"tensor_parallel_size \(2 -> 1\)"):
        LLM(tiny_llama, artifact=tmp_path)
    children, files, threads = held()
    gc.disable()
    try:
        first = use()
        with pytest.raises(CapacityError, match="Rank"):
            use(kv_cache_memory_bytes=1000)
        assert use(artifact=tmp_path)[1] == first[1] and not torch.distributed.is_initialized()
        wait_for(lambda: held()[0] == children and held()[1] <= files and held()[2] <= threads, 10)
    finally:
        gc.enable()


def test_a_script_needs_no_guard_and_its_ranks_end_when_it_is_killed(tiny_llama, tmp_path):
    start = f"llm = fusee.LLM({str(tiny_llama)!r}, **{SMALL | on_ranks(2)})"
    (tmp_path / "script.py").write_text(f"import fusee\n{start}\nprint('once', flush=True)\ninput()")
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    options = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | variables)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **options) as process:
        assert process.stdout.readline() == b"once\n"
        ranks = psutil.Process(process.pid).children()
        (meeting_place,) = tmp_path.glob("fusee-*")
        process.kill()
        wait_for(lambda: are_gone(ranks), 10)
        assert len(ranks) == 2 and process.stdout.read() == b"" and not meeting_place.exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_forked_child_is_refused_and_its_exit_leaves_the_engine_whole(tiny_llama, ranks):
    script = f"""
import os, sys, fusee
llm = fusee.LLM({str(tiny_llama)!r}, **{SMALL | on_ranks(ranks)})
answer = lambda: llm.generate("hi", fusee.SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].token_ids
before = answer()
if not os.fork():
    try:
        answer()
    except fusee.errors.EngineError as error:
        print(error)
    sys.exit()
os.wait()
print(answer() == before)
"""
    refusal, same = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).splitlines()
    assert "forked" in refusal and same == "True"
