import re
from types import SimpleNamespace

import pytest

from fusee import LLM, SamplingParams
from fusee.errors import CapacityError

pytestmark = pytest.mark.usefixtures("on_cpu")

PAGE_BYTES = 2 * 2 * 2 * 64 * 16 * 2  # layers, keys and values, heads, tokens, head size, bfloat16


def test_a_length_that_cannot_fit_is_refused_with_the_one_that_can(tiny_llama):
    with pytest.raises(CapacityError, match="max_model_len=192 would fit"):
        LLM(tiny_llama, max_model_len=193, kv_cache_memory_bytes=4 * PAGE_BYTES)


def test_the_default_length_shrinks_to_the_pool_with_a_warning(tiny_llama, caplog):
    with LLM(tiny_llama, kv_cache_memory_bytes=4 * PAGE_BYTES) as llm:
        (result,) = llm.generate([[5] * 180], SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 12
    assert "Using max_model_len=192" in caplog.text


def test_a_model_that_cannot_fit_is_refused_with_its_size(tiny_llama, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**18))
    with pytest.raises(CapacityError) as failure:
        LLM(tiny_llama)
    assert re.search(r"weights take 0\.\d+ MiB .* only 0\.25 MiB can be used", str(failure.value))
