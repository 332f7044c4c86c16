"""Media beside the engine's other features."""

import numpy as np
import pytest
import torch
from PIL import Image

from fusee import LLM, SamplingParams
from fusee.accuracy import Run
from fusee.errors import RequestError, SettingsError
from fusee.models.encoder import FamilyEncoder
from fusee.sampling_params import BeamSearchParams
from tests.support.accuracy import greedy_run, open_for_logits
from tests.support.interpreter import poison_cache
from tests.support.media import FAMILIES, MARKERS, PLACEHOLDER, MediaReference, item, media_prompt

SMALL = dict(
    dtype="float32", max_model_len=1024, max_num_seqs=8, max_num_batched_tokens=128, kv_cache_memory_bytes=2**25
)
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)


@pytest.fixture
def encoded(monkeypatch):
    """The rows of each item that an encoder is given."""
    rows, encode = [], FamilyEncoder.encode
    monkeypatch.setattr(
        FamilyEncoder, "encode", lambda self, items: rows.extend(each.rows for each in items) or encode(self, items)
    )
    return rows


@pytest.fixture(scope="module")
def pixtral(checkpoint_of):
    with LLM(checkpoint_of("pixtral"), **SMALL, limit_mm_per_prompt={"image": 3}) as llm:
        yield llm


def score(llm, prompt):
    return llm.generate(prompt, GREEDY, use_tqdm=False)[0].outputs[0].cumulative_logprob


def limit_steps(llm, tokens):
    scheduler = llm.engine._scheduler
    scheduler.capacity = scheduler.media._capacity = scheduler.capacity._replace(max_tokens=tokens)
    return scheduler


@pytest.mark.parametrize("family", ["pixtral", "mllama"])
def test_three_images_at_many_chunk_sizes_and_a_length_of_65536(checkpoint_of, family):
    folder, prompts = checkpoint_of(family), [media_prompt(family, [0, 1, 3])]
    reference = MediaReference(folder, prompts)
    settings = dict(max_model_len=65536, max_num_batched_tokens=512, kv_cache_memory_bytes=2**27)
    with open_for_logits(folder, enable_prefix_caching=False, **SMALL | settings) as llm:
        poison_cache(llm.engine.runner)
        ((tokens, whole),) = runs = greedy_run(llm, prompts, 3)
        reference.check_fp32(runs)
        for size in (2, 3, 7, 9, 10, 11, 17, 31, 63, 64, 65, 100, 118, 119, 128, 129, 200):
            limit_steps(llm, size)
            ((again, logits),) = greedy_run(llm, prompts, 3)
            assert again == tokens and (logits - whole).abs().max() < 1e-3, size


@pytest.mark.gpu
def test_images_at_the_end_of_65536_tokens(checkpoint_of):
    prompt = media_prompt("pixtral", [0, 1, 3], ("Some words. " * 5420, " and ", "", "?"))
    with open_for_logits(checkpoint_of("pixtral"), max_num_seqs=2, kv_cache_memory_bytes=2**28) as llm:
        runs = greedy_run(llm, [prompt], 4)
    assert len(runs[0][0]) > 65300
    MediaReference(checkpoint_of("pixtral"), [prompt], torch.bfloat16).check_16_bits(runs)


@pytest.mark.parametrize("family", ["pixtral", "mllama"])
def test_a_prefix_hit_and_a_preemption_inside_an_image(checkpoint_of, family, encoded):
    folder, start = checkpoint_of(family), "Words before them. " * 2
    prompts = [media_prompt(family, [0, 1, 3], (start, " and " * 14, "", ending)) for ending in ("?", "!")]
    prompts.append(media_prompt(family, [0, 5, 3], (start, " and " * 14, "", ".")))
    reference = MediaReference(folder, prompts)
    with open_for_logits(folder, **SMALL) as llm:
        scheduler, (read,) = limit_steps(llm, 50), llm.reader.read(prompts[:1])
        schedule, inside = scheduler.schedule, [read.media[0].start + 20, read.media[2].start + 1]

        def preempting():
            for seat in list(scheduler.running):
                if inside and scheduler._computed[seat] >= inside[0]:
                    scheduler.waiting.appendleft(scheduler._unseat(seat))
                    del inside[0]
            return schedule()

        scheduler.schedule = preempting
        reference.check_fp32([run for prompt in prompts for run in greedy_run(llm, [prompt], 4)])
        assert not inside and len(encoded) == 4
        (result,) = llm.generate(media_prompt(family, [0, 6], (start, " and " * 14, "?")), GREEDY, use_tqdm=False)
        assert result.num_cached_tokens == read.media[1].start // 64 * 64 > 0
        assert scheduler.pages.pool.available == scheduler.capacity.pages - 1


@pytest.mark.parametrize("family", ["pixtral", "mllama"])
def test_a_pool_so_small_that_items_are_evicted(checkpoint_of, family, encoded):
    folder = checkpoint_of(family)
    prompts = [media_prompt(family, [seed], ("x" * (seed % 3), "y" * (40 + seed))) for seed in (0, 2, 4, 6, 8, 10)]
    pool = {"pixtral": 11 * 2**16, "mllama": 20 * 2**14}[family]
    with open_for_logits(folder, **SMALL | dict(max_model_len=256, kv_cache_memory_bytes=pool)) as llm:
        runs = greedy_run(llm, prompts, 75) + greedy_run(llm, prompts[:2], 2)
        assert llm.engine.load.preemptions and len(encoded) > len(prompts) and llm.engine.load.cache_usage == 0
        with pytest.raises(RequestError, match=r"too long|more KV cache"):
            llm.generate(media_prompt(family, [0, 4, 8]))
    MediaReference(folder, prompts).check_fp32(runs)


@pytest.mark.parametrize("family", FAMILIES)
def test_beams_with_0_1_and_2_items_equal_those_of_transformers(checkpoint_of, family, encoded):
    folder, prompts = checkpoint_of(family), [media_prompt(family, seeds) for seeds in ([], [0], [12], [1, 2])]
    with LLM(folder, **SMALL) as llm:
        llm.engine.token_limit = PLACEHOLDER
        results = llm.beam_search(prompts, BeamSearchParams(2, 6, ignore_eos=True))
    assert len(encoded) == 4  # once for each item, whatever the beams
    assert abs(results[1].sequences[0].cum_logprob - results[2].sequences[0].cum_logprob) > 0.01
    reference, unsampled = MediaReference(folder, prompts), list(range(PLACEHOLDER, 301 * (family != "mllama"))) or None
    reference.exact.generation_config.eos_token_id = None
    for beam in results.pop().sequences:  # transformers 5.17 gives its first beam the first of two items twice
        scores = reference.logits(reference.exact, Run(beam.tokens, [None] * 6)).log_softmax(-1)
        assert scores[range(6), beam.tokens[-6:]].sum().item() == pytest.approx(beam.cum_logprob, abs=1e-3)
    options = dict(num_beams=2, num_return_sequences=2, max_new_tokens=6, length_penalty=0.0, output_scores=True)
    for prompt, result in zip(prompts[:3], results, strict=True):
        given = reference.inputs(prompt)
        expected = reference.exact.generate(**given, return_dict_in_generate=True, suppress_tokens=unsampled, **options)
        assert [each.tokens for each in result.sequences] == expected.sequences.tolist()
        scores = [each.cum_logprob for each in result.sequences]
        assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", ["pixtral", "mllama"])
def test_the_same_text_with_a_red_and_then_a_blue_image(checkpoint_of, family, encoded):
    text = f"{MARKERS[family]} and enough words after it that whole pages are cached. " + "More. " * 20
    red, blue = (
        {"prompt": text, "multi_modal_data": {"image": Image.new("RGB", (24, 24), each)}} for each in ("red", "blue")
    )
    with LLM(checkpoint_of(family), **SMALL) as llm:
        alone = score(llm, blue)
    with LLM(checkpoint_of(family), **SMALL) as llm:
        assert abs(score(llm, red) - alone) > 0.01
        assert [score(llm, blue), score(llm, blue)] == pytest.approx([alone] * 2, abs=1e-4)
        score(llm, blue | {"prompt": f"Other text. {text}"})
        assert len(encoded) == 3
        score(llm, blue | {"cache_salt": "someone else"})
        assert len(encoded) == 4


def test_mllamas_image_token_has_no_logit_yet_may_be_scored_and_penalized(checkpoint_of):
    parameters = SamplingParams(n=2, seed=0, max_tokens=4, prompt_logprobs=1, repetition_penalty=1.3, ignore_eos=True)
    with LLM(checkpoint_of("mllama"), **SMALL) as llm:
        (result,) = llm.generate(media_prompt("mllama", [0]), parameters, use_tqdm=False)
        many = {"prompt": "<|image|>a" * 150, "multi_modal_data": {"image": [item("mllama", 2)] * 150}}
        limit_steps(llm, 128)
        chunked = score(llm, many)
        limit_steps(llm, 9)
        assert score(llm, many | {"cache_salt": "afresh"}) == pytest.approx(chunked, abs=1e-3)
    place = result.prompt_token_ids.index(PLACEHOLDER)
    assert result.prompt_logprobs[place][PLACEHOLDER].logprob == -np.inf
    assert [len(each.token_ids) for each in result.outputs] == [4, 4]


def test_token_ids_with_one_placeholder_or_already_expanded(pixtral):
    prompt = media_prompt("pixtral", [0, 1])
    (result,), expected = pixtral.generate(prompt, GREEDY, use_tqdm=False), score(pixtral, prompt)
    for tokens in (pixtral.get_tokenizer().encode(prompt["prompt"]), result.prompt_token_ids):
        given = {"prompt_token_ids": tokens, "multi_modal_data": prompt["multi_modal_data"]}
        assert score(pixtral, given) == pytest.approx(expected, abs=1e-4)


def test_a_call_with_more_media_than_may_be_held(pixtral, monkeypatch):
    prompts = [media_prompt("pixtral", [seed] * (seed % 3)) for seed in range(12)]
    expected, queued, add = [score(pixtral, each) for each in prompts], [], pixtral.engine.add
    monkeypatch.setattr("fusee.feeding.HELD_BYTES", 60000)
    monkeypatch.setattr(pixtral.engine, "add", lambda work: queued.append(len(work)) or add(work))
    results = pixtral.generate(prompts, GREEDY, use_tqdm=False)
    assert [each.outputs[0].cumulative_logprob for each in results] == pytest.approx(expected, abs=1e-3)
    assert sum(queued) == 12 and max(queued) <= 5 and len(queued) > 2


def test_processor_options_change_the_size(pixtral, checkpoint_of):
    prompt = media_prompt("pixtral", [3]) | {"mm_processor_kwargs": {"size": {"longest_edge": 16}}}
    (result,) = pixtral.generate(prompt, GREEDY, use_tqdm=False)
    assert (
        result.prompt_token_ids == MediaReference(checkpoint_of("pixtral"), []).inputs(prompt)["input_ids"][0].tolist()
    )
    assert result.prompt_token_ids.count(PLACEHOLDER) == 4 * 2


ONE = Image.new("RGB", (8, 8))


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        ("[IMG][IMG]", {"image": [ONE]}, "has 1 image items, but 2 placeholders '.IMG.'"),
        ("[IMG]", {"image": [ONE, ONE]}, "has 2 image items, but 1 placeholders"),
        ("[IMG]", {}, "has 0 image items, but 1 placeholders"),
        ("[IMG]" * 4, {"image": [ONE] * 4}, "has 4 image items, and limit_mm_per_prompt is 3"),
        ("[IMG]", {"audio": (np.zeros(9000), 16000)}, "'audio' input, and this model takes image"),
        ("[IMG]", {"image": "a.png"}, "image 0: An image must be"),
        ("[IMG]", {"image": b"not one"}, "not an image in one of the formats"),
        ("[IMG]", {"image": Image.new("RGB", (5000, 1))}, "processor refuses"),
        ("[IMG]" + "x" * 1018, {"image": ONE}, "has 1025 tokens with 1 of its items, and max_model_len is 1024"),
        ("[IMG]", {"image": ONE, "options": {"size": {"longest_edge": 10**5}}}, "from 1 to 64, not 100000"),
        ("[IMG]", {"image": ONE, "options": {"do_resize": False}}, "has 'do_resize'. For this model it may set size"),
    ],
    ids=range(11),
)
def test_refusals(pixtral, text, fields, message):
    data = {name: each for name, each in fields.items() if name != "options"}
    with pytest.raises(RequestError, match=message):
        pixtral.generate(
            ["fine", {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": fields.get("options")}]
        )
    assert pixtral.engine.load[:3] == (0, 0, 0)


def test_with_a_limit_of_0_the_encoder_is_left_out(checkpoint_of):
    folder, prompts = checkpoint_of("mllama"), [{"prompt": "Only text."}]
    with open_for_logits(folder, limit_mm_per_prompt={"image": 0}, **SMALL) as llm:
        assert not any("vision" in name or "cross" in name for name in llm.engine.runner.tensors)
        MediaReference(folder, prompts).check_fp32(greedy_run(llm, prompts, 4))
        with pytest.raises(RequestError, match="limit_mm_per_prompt is 0"):
            llm.generate(media_prompt("mllama", [0]))
    with pytest.raises(SettingsError, match="limit_mm_per_prompt"):
        LLM(folder, limit_mm_per_prompt={"image": -1})


def test_a_stack_of_images_and_a_limit_on_all_their_pixels(pixtral, monkeypatch):
    images = [item("pixtral", seed) for seed in (0, 4)]
    listed, stacked = (
        {"prompt": "[IMG][IMG]", "multi_modal_data": {"image": each}} for each in (images, np.stack(images))
    )
    assert score(pixtral, listed) == pytest.approx(score(pixtral, stacked), abs=1e-4)
    monkeypatch.setattr("fusee.inputs.media.MOST_DECODED", 3000)
    with pytest.raises(RequestError, match="has 3168 pixels in its items, and the limit is 3000"):
        score(pixtral, listed)
