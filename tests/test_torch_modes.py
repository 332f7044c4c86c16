import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusee import LLM, SamplingParams
from tests.support.checkpoints import write_checkpoint
from tests.support.media import FAMILIES, media_prompt, write_media_checkpoint

SMALL = dict(dtype="float32", max_model_len=512, max_num_seqs=2, max_num_batched_tokens=32, enable_prefix_caching=False)
SCORED = SamplingParams(seed=1, top_p=0.9, frequency_penalty=0.5, max_tokens=4, logprobs=2, prompt_logprobs=1)


@contextlib.contextmanager
def a_scripts_modes(dtype, precision):
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            yield
            assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
            assert (torch.empty(1).is_meta, torch.get_default_dtype()) == (True, dtype)
            assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def results(llm, prompt):
    (result,) = llm.generate([prompt], SCORED, use_tqdm=False)
    return result.prompt_logprobs, result.outputs, "".join(llm.stream(prompt, SCORED))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2", *FAMILIES])
def test_the_modes_of_a_users_script_change_neither_results_nor_the_cache(family, tmp_path, monkeypatch, on_cpu):
    write = write_media_checkpoint if family in FAMILIES else write_checkpoint
    folder, prompt = write(tmp_path / "model", family), media_prompt(family, [0]) if family in FAMILIES else "hi" * 40
    with LLM(folder, **SMALL) as llm:
        expected = results(llm, prompt)
    monkeypatch.setenv("FUSEE_CACHE_DIR", str(tmp_path / "cache"))
    with a_scripts_modes(torch.bfloat16, "medium"):
        llm = LLM(folder, **SMALL)
    with llm:
        assert results(llm, prompt) == expected
        for dtype in (torch.bfloat16, torch.float64):
            with a_scripts_modes(dtype, "highest"):
                assert results(llm, prompt) == expected


def test_engines_compile_in_several_threads_while_another_encodes(tmp_path, on_cpu, empty_cache):
    def alone(folder):
        with LLM(folder, **SMALL) as llm:
            return results(llm, "hi")

    folders = [write_checkpoint(tmp_path / family, family) for family in ("llama", "gemma2")]
    with LLM(write_media_checkpoint(tmp_path / "media", "pixtral"), **SMALL) as llm, ThreadPoolExecutor(2) as threads:
        expected = results(llm, prompt := media_prompt("pixtral", [0]))
        started, salts = [threads.submit(alone, folder) for folder in folders], map(str, itertools.count())
        while not all(each.done() for each in started):
            assert results(llm, prompt | {"cache_salt": next(salts)}) == expected  # so that it is encoded again
    empty_cache.rename(empty_cache.with_name("earlier"))
    assert [each.result() for each in started] == [*map(alone, folders)]
