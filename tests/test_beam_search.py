import json
import shutil

import pytest
import torch

from fusee import LLM
from fusee.errors import RequestError
from fusee.sampling_params import BeamSearchParams
from tests.support.accuracy import DEVICE, Reference, random_prompts
from tests.support.checkpoints import write_checkpoint
from tests.support.interpreter import poison_cache

PAGE_BYTES = 2 * 2 * 2 * 64 * 16 * 4
SMALL = dict(dtype="float32", max_model_len=192, max_num_seqs=8, max_num_batched_tokens=64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("beams"), "llama", vocab_size=258)


@pytest.mark.parametrize(
    "settings",
    [{}, dict(enable_prefix_caching=False), dict(kv_cache_memory_bytes=4 * PAGE_BYTES, max_num_seqs=3)],
    ids=["default", "no prefix cache", "cramped"],
)
def test_beams_equal_those_of_transformers_across_a_page_boundary(folder, settings):
    prompts, model = random_prompts([58, 3, 125]), Reference(folder).exact
    with LLM(folder, **SMALL | settings) as llm:
        poison_cache(llm.engine.runner)
        results = llm.beam_search([{"prompt_token_ids": each} for each in prompts], BeamSearchParams(4, 10, True))
    model.generation_config.eos_token_id = None
    options = dict(num_beams=4, num_return_sequences=4, max_new_tokens=10, length_penalty=0.0, output_scores=True)
    for prompt, result in zip(prompts, results, strict=True):
        expected = model.generate(torch.tensor([prompt], device=DEVICE), return_dict_in_generate=True, **options)
        assert [each.tokens for each in result.sequences] == expected.sequences.tolist()
        assert [each.cum_logprob for each in result.sequences] == pytest.approx(
            expected.sequences_scores.tolist(), abs=1e-3
        )
        for beam in result.sequences:
            steps = zip(beam.tokens[len(prompt) :], beam.logprobs, strict=True)
            assert sum(scores[token].logprob for token, scores in steps) == pytest.approx(beam.cum_logprob)


def test_a_beam_that_ends_competes_with_longer_ones(folder, tmp_path):
    with LLM(folder, **SMALL) as llm:
        best = llm.beam_search(["hi"], BeamSearchParams(3, 2))[0].sequences[0]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": best.tokens[3]}))
    with LLM(tmp_path, **SMALL) as llm:
        first, *others = llm.beam_search(["hi"], BeamSearchParams(3, 12, length_penalty=0))[0].sequences
    assert (first.text, first.finish_reason, first.stop_reason, len(others)) == ("<s>hi", "stop", best.tokens[3], 2)
    assert first.cum_logprob == pytest.approx(best.logprobs[0][best.tokens[3]].logprob, abs=1e-4)


def test_ids_in_the_padding_take_no_beams_place(tmp_path):
    with LLM(write_checkpoint(tmp_path, "llama", vocab_size=3000), **SMALL) as llm:
        (beam,) = llm.beam_search(["hi"], BeamSearchParams(1, 20, ignore_eos=True))[0].sequences
    assert len(beam.tokens) == 23 and max(beam.tokens) < 258


def test_bad_parameters_are_refused():
    with pytest.raises(RequestError, match="beam_width"):
        BeamSearchParams(0, 5)
