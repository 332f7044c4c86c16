"""SmolLM2-135M-Instruct, downloaded on first use. FUSEE_TEST_MODEL may name a folder that holds it."""

import shutil

import pytest
import torch

from fusee import LLM, SamplingParams
from fusee.config import Settings
from fusee.models.checkpoint import open_checkpoint
from tests.support.accuracy import Reference, greedy_run, on_ranks, open_for_logits
from tests.support.quantized import write_quantized
from tests.support.serving import REAL_MODEL as MODEL

STORY = "A fusee is a cone that evens out the pull of a clock's spring as it runs down. " * 3
PROMPTS = ["The capital of France is", STORY + "In other words,", "def fibonacci(n):", STORY + "Its inventor"]


@pytest.fixture(scope="module")
def reference():
    return Reference(MODEL)


def encoded(llm):
    return llm.reader.tokenizer.encode(PROMPTS, add_special_tokens=True)


def test_fp32_alone_in_a_batch_and_after_prefix_hits(reference, on_cpu):
    with open_for_logits(MODEL, dtype="float32") as llm:
        prompts = encoded(llm)
        reference.check_fp32(greedy_run(llm, prompts[:1], 12) + greedy_run(llm, prompts, 12))
        (again,) = llm.generate(PROMPTS[1], SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
    given = torch.tensor([prompts[1]], device=reference.exact.device)
    assert again.num_cached_tokens == 64
    assert prompts[1] + again.outputs[0].token_ids == reference.exact.generate(given, max_new_tokens=12)[0].tolist()


@pytest.mark.parametrize("chunk", [1, 7, 65])
def test_fp32_in_chunks(reference, chunk, on_cpu):
    with open_for_logits(MODEL, dtype="float32", max_num_batched_tokens=chunk) as llm:
        reference.check_fp32(greedy_run(llm, encoded(llm)[:2], 4))


def test_fp32_after_preemption(reference, on_cpu, monkeypatch):
    page_bytes = 30 * 2 * 3 * 64 * 64 * 4
    with open_for_logits(MODEL, dtype="float32", max_model_len=128, kv_cache_memory_bytes=4 * page_bytes) as llm:
        seated, seat = [], llm.engine._scheduler._seat
        monkeypatch.setattr(llm.engine._scheduler, "_seat", lambda *given: (seated.append(given), seat(*given)))
        long = encoded(llm)[1]
        reference.check_fp32(greedy_run(llm, [long[:58], long[1:61], long[2:64]], 10))
    assert len(seated) > 3


def test_a_chat_on_default_settings():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(MODEL, logprobs_mode="raw_logits") as llm:
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=40), use_tqdm=False)
        runs = greedy_run(llm, [result.prompt_token_ids], 16) + greedy_run(llm, encoded(llm), 16)
    assert "Paris" in result.outputs[0].text
    print(repr(result.outputs[0].text), Reference(MODEL, torch.bfloat16).check_16_bits(runs))


@pytest.mark.parametrize("ranks", [2, 3])
def test_nine_heads_with_three_key_heads_on_several_ranks(reference, ranks):
    with open_for_logits(MODEL, dtype="float32", max_model_len=256, **on_ranks(ranks)) as llm:
        reference.check_fp32(greedy_run(llm, encoded(llm)[:2], 4))


@pytest.mark.parametrize(("name", "group"), [("awq", 64), ("gptq act-order", 128), ("compressed symmetric", 64)])
def test_packed_in_each_4_bit_format(name, group, tmp_path):
    source = open_checkpoint(Settings(MODEL)).folder
    folder, dense = write_quantized(source, tmp_path, name, group)
    with open_for_logits(folder, dtype="float32", max_model_len=256) as llm:
        runs = greedy_run(llm, encoded(llm)[:2], 4)
    Reference(dense).check_fp32(runs)
    shutil.rmtree(tmp_path)
