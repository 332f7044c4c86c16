"""The buckets for long contexts, prefixes in common and short endings: on the GPU, or else in the interpreter."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as some

from fusee import SamplingParams
from fusee.kernels import step_inputs as fields
from fusee.kernels.instructions import LONG, SHARED
from fusee.program.plan_executor import ENDING, START, WHOLE, PlanExecutor
from fusee.program.prefixes import PrefixFinder
from fusee.program.program import BodyBucket
from tests.support.accuracy import Reference, greedy_run, open_for_logits, random_prompts
from tests.support.checkpoints import write_checkpoint
from tests.support.interpreter import interpreted_runner, poison_cache
from tests.support.programs import optimized

GPU = torch.cuda.is_available()


@pytest.fixture
def sections(monkeypatch):
    """That steps have run, as their part and their bucket."""
    seen, run = [], PlanExecutor._run

    def noting(executor, *section):
        seen.append(section)
        run(executor, *section)

    monkeypatch.setattr(PlanExecutor, "_run", noting)
    monkeypatch.setattr("fusee.program.prefixes.FEWEST_BYTES", 1)
    if not GPU:
        monkeypatch.setattr("fusee.startup.make_runner", interpreted_runner)
    return seen


def test_two_prefixes_and_rows_with_none_beside_a_window(tmp_path, sections, monkeypatch):
    monkeypatch.setattr("fusee.program.plan_executor.LONG_CONTEXT", 256)
    window = dict(use_sliding_window=True, sliding_window=40, max_window_layers=1)
    write_checkpoint(tmp_path, "qwen2", hidden_size=48, intermediate_size=32, num_key_value_heads=1, **window)
    first, second, *ends = random_prompts([260, 130, 1, 3, 9, 2, 5, 7, 4])
    prompts = [first + ends[0], second + ends[1], ends[2], first + ends[3], second + ends[4], first + ends[5]]
    with open_for_logits(tmp_path, dtype="float32", max_num_seqs=8, max_num_batched_tokens=512) as llm:
        poison_cache(llm.engine.runner)
        Reference(tmp_path).check_fp32(greedy_run(llm, prompts, 2) + greedy_run(llm, prompts[:1], 2))
    assert {bucket.contexts for part, bucket in sections if part == WHOLE} == {"", LONG, SHARED}


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_moe", marks=pytest.mark.gpu)])
def test_the_last_layer_runs_only_the_rows_that_are_read(tmp_path, sections, monkeypatch, family):
    monkeypatch.setattr("fusee.program.plan_executor.FEWEST_CUT_ROWS", 2)
    write_checkpoint(tmp_path, family, hidden_size=48, intermediate_size=32, num_key_value_heads=1)
    reference, prompts = Reference(tmp_path), random_prompts([5, 9, 60])
    with open_for_logits(tmp_path, dtype="float32", max_num_seqs=4, max_num_batched_tokens=32) as llm:
        poison_cache(llm.engine.runner)
        reference.check_fp32(greedy_run(llm, prompts, 2))
        cut = [(part, bucket.tokens) for part, bucket in sections if part in (START, ENDING)]
        assert cut == [(START, 32), (ENDING, 2), (START, 32), (ENDING, 2), (START, 16), (ENDING, 1)]
        (result,) = llm.generate(prompts[1], SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    with torch.no_grad():
        tokens = torch.tensor(prompts[1], device=reference.exact.device)
        expected = reference.exact(tokens[None]).logits[0, :-1].gather(1, tokens[1:, None]).flatten().tolist()
    actual = [scores[token].logprob for scores, token in zip(result.prompt_logprobs[1:], prompts[1][1:], strict=True)]
    assert actual == pytest.approx(expected, abs=1e-3)


def test_a_short_chunk_after_a_long_context_shares_it_like_decoding_rows(tmp_path, sections, monkeypatch):
    monkeypatch.setattr("fusee.program.plan_executor.LONG_CONTEXT", 128)
    shapes = dict(hidden_size=48, intermediate_size=32, num_key_value_heads=1)
    write_checkpoint(tmp_path, "llama", **shapes)
    history, other = random_prompts([196, 2])
    with open_for_logits(tmp_path, dtype="float32", max_num_seqs=12, max_num_batched_tokens=188) as llm:
        poison_cache(llm.engine.runner)
        Reference(tmp_path).check_fp32(greedy_run(llm, [history, other], 1))  # its last 8 rows cross a page's end
    assert [bucket for part, bucket in sections if part == WHOLE] == [(188, False, ""), (12, True, SHARED)]


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "key_heads", "head_size"), [(14, 2, 64), (28, 4, 128), (8, 8, 64), (4, 1, 256)])
def test_many_rows_on_long_prefixes(tmp_path, sections, heads, key_heads, head_size):
    shapes = dict(num_attention_heads=heads, num_key_value_heads=key_heads, head_dim=head_size, hidden_size=448)
    write_checkpoint(tmp_path, "qwen2", **shapes, max_position_embeddings=16384)
    prefixes, ends = random_prompts([9000, 700, 130, 0], seed=1), random_prompts([5] * 100)
    prompts = [prefixes[min(index % 7 - 3, 3) if index % 7 > 3 else 0] + end for index, end in enumerate(ends)]
    with open_for_logits(tmp_path, max_num_seqs=128, kv_cache_memory_bytes=2**29) as llm:
        poison_cache(llm.engine.runner)
        runs = greedy_run(llm, prompts, 6)[-21:] + greedy_run(llm, prompts[:1], 6) + greedy_run(llm, prompts[:8], 6)
    assert {bucket.contexts for _, bucket in sections if isinstance(bucket, BodyBucket)} == {"", LONG, SHARED}
    Reference(tmp_path, torch.bfloat16).check_16_bits(runs)


@pytest.fixture(scope="module")
def finder(tmp_path_factory):
    finder = PrefixFinder(optimized(tmp_path_factory.mktemp("llama"), "llama"))
    finder._fewest_saved = 1
    return finder


@given(
    some.lists(
        some.lists(some.integers(0, 1), max_size=24).map(lambda each: [0] * (len(each) % 5 * 3) + each),
        min_size=2,
        max_size=90,
    )
)
def test_tiles_cover_each_rows_prefix_once_with_its_own_pages(finder, paths):
    numbers, width = {}, max(map(len, paths)) + 1
    tables = np.zeros((len(paths), width), np.int32)
    for row, path in enumerate(paths):  # the last page is a row's own
        for index, key in enumerate([*(tuple(path[: end + 1]) for end in range(len(path))), row]):
            tables[row, index] = numbers.setdefault(key, len(numbers) + 1)
    tiles = np.array([(row, 1, 64 * len(path) + 5, row * width) for row, path in enumerate(paths)], np.int32)
    found = finder.find({fields.DECODE_TILES.name: tiles, fields.PAGE_TABLES.name: tables.ravel()}, len(paths))
    assert (found is not None) == (
        len({tuple(each[:2]) for each in paths if len(each) > 1}) < sum(len(each) > 1 for each in paths)
    )
    if found is None:
        return
    assert len(found[fields.PREFIX_TILES.name]) <= fields.prefix_tile_bound(len(paths))
    covered = [[] for _ in paths]
    for first, count, start, end, table, split, *_ in found[fields.PREFIX_TILES.name].tolist():
        for row in found[fields.PREFIX_ROWS.name][first : first + count]:
            assert split == len(covered[row]) < fields.MOST_PREFIX_SPLITS and count <= fields.PREFIX_TILE_ROWS
            covered[row].append(tables.ravel()[table + start // 64 : table + end // 64].tolist())
    for row, (keys, splits) in enumerate(found[fields.PREFIX_SPANS.name].tolist()):
        assert [page for each in covered[row] for page in each] == tables[row, : keys // 64].tolist()
        assert splits == len(covered[row]) and keys // 64 <= len(paths[row])
