"""Each family against transformers: on the GPU with CUDA graphs if there is one, and else on the CPU."""

import pytest
import torch

from tests.support.accuracy import greedy_run, on_ranks, open_for_logits
from tests.support.interpreter import interpreted_runner, poison_cache
from tests.support.media import FAMILIES, MediaReference, media_prompt

SMALL = dict(max_model_len=1024, max_num_seqs=8, max_num_batched_tokens=128, kv_cache_memory_bytes=2**25)


def prompts_of(family):
    """With 0, 1, 2 and 3 items, and more text alone."""
    return [media_prompt(family, seeds) for seeds in ([], [0], [4, 3], [1, 2, 3])] + [{"prompt": "Only text. " * 9}]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_number_of_items_alone_and_mixed_with_text_in_either_order(checkpoint_of, family, dtype, record_property):
    folder, prompts = checkpoint_of(family), prompts_of(family)
    reference = MediaReference(folder, prompts, dtype)
    with open_for_logits(folder, dtype=dtype, enable_prefix_caching=False, **SMALL) as llm:
        poison_cache(llm.engine.runner)
        runs = [greedy_run(llm, each, 6) for each in (prompts, prompts[::-1])]
        runs.append([run for prompt in prompts for run in greedy_run(llm, [prompt], 6)])
    for each in runs:
        record_property(
            "errors", reference.check_fp32(each) if dtype == torch.float32 else reference.check_16_bits(each)
        )


@pytest.mark.parametrize("family", ["pixtral", "mllama"])
def test_the_kernels_in_the_interpreter(checkpoint_of, family, monkeypatch, on_cpu):
    if torch.cuda.is_available():
        pytest.skip("the other tests run the kernels themselves")
    monkeypatch.setattr("fusee.startup.make_runner", interpreted_runner)
    prompts = [media_prompt(family, [2, 2, 2], ("a", "b", "", "c")), {"prompt": "d"}]
    prompts[0]["mm_processor_kwargs"] = {"size": {"longest_edge": 8}} if family == "pixtral" else {}
    with open_for_logits(checkpoint_of(family), dtype="float32", **SMALL | dict(max_num_seqs=2)) as llm:
        MediaReference(checkpoint_of(family), prompts).check_fp32(greedy_run(llm, prompts, 2))


@pytest.mark.parametrize(("family", "ranks"), [("mllama", 2), ("mllama", 3)])
def test_several_ranks(checkpoint_of, family, ranks):
    folder, prompts = checkpoint_of(family), prompts_of(family)
    reference = MediaReference(folder, prompts)
    assert all(each.abs() > 0.3 for name, each in reference.exact.named_parameters() if name.endswith("_gate"))
    with open_for_logits(folder, dtype="float32", **SMALL | on_ranks(ranks)) as llm:
        reference.check_fp32(greedy_run(llm, prompts, 6))


def test_transformers_own_mllama_differs_from_metas_in_both_ways(checkpoint_of):
    """Text before an image must not see it. With no such text, the tower's features still differ."""
    folder, before = checkpoint_of("mllama"), "Some text first. "
    prompts = [media_prompt("mllama", [seed], (before, "?")) for seed in (0, 4)]
    for like_meta in (True, False):
        reference = MediaReference(folder, [], like_meta=like_meta)
        with torch.no_grad():
            first, second = (reference.exact(**reference.inputs(each)).logits[0, : len(before)] for each in prompts)
        assert torch.allclose(first, second, atol=1e-4) == like_meta
    inputs = {name: each for name, each in reference.inputs(prompts[0]).items() if "pixel" in name or "aspect" in name}
    towers = (each.exact.model.vision_model for each in (reference, MediaReference(folder, [])))
    theirs, metas = (tower(**inputs).last_hidden_state for tower in towers)
    assert torch.equal(theirs[..., :32], metas[..., :32]) and not torch.allclose(theirs, metas, atol=1e-2)
