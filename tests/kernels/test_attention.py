import dataclasses

import numpy as np
import pytest
import torch

from fusee.kernels import step_inputs as fields
from fusee.kernels.attention import Attention
from fusee.kernels.instructions import LONG
from fusee.kernels.kv_cache import PAGE_SIZE, LayerCache, PageForm
from fusee.kernels.values import TOKENS, Value
from tests.support.operations import DTYPES, TOLERANCES, Case, assert_close


def paged_case(spans, heads, key_heads, head_size, window, dtype):
    """`spans` are (cached tokens, new rows). Returns the case, the operation, and the result of dense attention."""
    rows = sum(count for _, count in spans)
    case = Case({TOKENS: rows})
    cache = LayerCache(0, 1, 2, window, PageForm(key_heads, PAGE_SIZE, head_size), dtype)
    width = -(-max(map(sum, spans)) // PAGE_SIZE)
    tables = torch.randperm(len(spans) * width * 2).view(len(spans), width, 2)
    storage = torch.full((tables.numel(), 2, key_heads, PAGE_SIZE, head_size), torch.nan)
    queries = case.random("queries", (1, TOKENS, heads * head_size), dtype, scale=2)
    tiles, slots, new, dense, row = {True: [], False: []}, [], [], [], 0
    for index, (start, count) in enumerate(spans):
        context, positions = torch.randn(start + count, 2, key_heads, head_size).to(dtype), torch.arange(start + count)
        pages = tables[index, positions // PAGE_SIZE, 1]
        held = positions[max(start - window + 1, 0) if window else 0 : start]
        storage[pages[held], :, :, held % PAGE_SIZE] = context[held].float()
        slots.append((pages * PAGE_SIZE + positions % PAGE_SIZE)[start:])
        new.append(context[start:].flatten(2))
        for skipped in range(0, count, fields.TILE_ROWS):
            size = min(count - skipped, fields.TILE_ROWS)
            tiles[count == 1].append([row + skipped, size, start + skipped, index * width * 2])
        own = case.tensors["queries"][0, row : row + count].view(count, heads, head_size)
        dense.append(dense_attention(own, context, window))
        row += count
    case.given(cache.storage, storage)
    case.given(cache.slots, torch.cat(slots))
    case.given(fields.PAGE_TABLES, tables.flatten())
    case.given(fields.TILE_COUNTS, [len(tiles[True]), len(tiles[False])])
    for value, listed in ((fields.DECODE_TILES, tiles[True]), (fields.PREFILL_TILES, tiles[False])):
        case.given(value, np.array(listed, np.int32).reshape(-1, 4))
    keys, values = (
        case.given(Value(name, (1, TOKENS, key_heads * head_size), dtype), torch.cat(new)[None, :, part])
        for part, name in enumerate(("keys", "values"))
    )
    return case, Attention(queries, cache, head_size**-0.5, keys, values), torch.cat(dense)[None]


def cross_case(spans, heads, key_heads, head_size, dtype):
    """`spans` are (the keys of each image that some rows see, their count). A partly filled page ends in NaN."""
    case = Case({TOKENS: sum(count for _, count in spans)})
    cache = LayerCache(0, 1, 2, None, PageForm(key_heads, PAGE_SIZE, head_size), dtype, cross=True)
    storage, free = torch.full((64, 2, key_heads, PAGE_SIZE, head_size), torch.nan), torch.randperm(64).tolist()
    queries = case.random("queries", (1, TOKENS, heads * head_size), dtype, scale=2)
    tiles, table, dense, row = {True: [], False: []}, [], [], 0
    for images, count in spans:
        first, pieces = len(table), [torch.randn(keys, 2, key_heads, head_size).to(dtype) for keys in images]
        for piece in (piece for image in pieces for piece in image.split(PAGE_SIZE)):
            storage[page := free.pop(), :, :, : len(piece)] = piece.permute(1, 2, 0, 3)
            table += [-7, page * PAGE_SIZE + len(piece) - 1]
        last_key = (len(table) - first) // 2 * PAGE_SIZE - 1 - -images[-1] % PAGE_SIZE if images else 0
        table += [] if images else [-1, -1]
        for skipped in range(0, count, fields.TILE_ROWS):
            tiles[count == 1].append([row + skipped, min(count - skipped, fields.TILE_ROWS), last_key, first])
        own = case.tensors["queries"][0, row : row + count].view(count, 1, heads, head_size)
        dense += [dense_attention(each, torch.cat(pieces), None) if images else 0 * each.flatten(1) for each in own]
        row += count
    case.given(cache.storage, storage)
    case.given(fields.PAGE_TABLES, table)
    case.given(cache.tiles.counts, [len(tiles[True]), len(tiles[False])])
    case.given(cache.tiles.decode, tiles[True])
    case.given(cache.tiles.prefill, tiles[False])
    return case, Attention(queries, cache, head_size**-0.5), torch.cat(dense)[None]


def dense_attention(queries, context, window):
    keys, values = context.double().repeat_interleave(queries.shape[1] // context.shape[2], 2).unbind(1)
    distance = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * queries.shape[-1] ** -0.5
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(keys))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("spans", "heads", "key_heads", "head_size", "window"),
    [
        ([(0, 1)], 2, 2, 8, None),
        ([(1400, 1)], 7, 1, 24, None),
        ([(63, 1), (64, 1), (700, 1)], 6, 2, 16, None),
        ([(70, 1), (0, 131), (129, 2), (5, 1), (100, 65)], 3, 1, 20, None),
        ([(500, 1), (0, 150), (301, 40), (3, 1)], 4, 2, 16, 70),
        ([(900, 1)], 17, 1, 80, 333),
        ([(200, 1), (90, 50)], 2, 1, 256, None),
    ],
)
def test_kernels_and_reference_equal_dense_attention(spans, heads, key_heads, head_size, window, dtype):
    case, operation, dense = paged_case(spans, heads, key_heads, head_size, window, dtype)
    output = Value("output", operation.queries.shape, dtype)
    assert_close(case.by_reference(operation, output)["output"], dense, TOLERANCES[dtype])
    for value in (fields.DECODE_TILES, fields.PREFILL_TILES):  # a kernel reads one tile even where there is none
        if not len(case.tensors[value.name]):
            case.given(value, np.zeros((1, 4)))
    actual = case.by_kernels(operation.plan(output, case.bucket), output)
    assert_close(actual["output"], dense, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("spans", [[(2100, 1)], [(5, 1), (700, 1), (130, 1)]])
def test_the_tiles_for_long_contexts_are_merged_by_a_further_launch(spans, dtype):
    case, operation, dense = paged_case(spans, 6, 2, 24, None, dtype)
    output = Value("output", operation.queries.shape, dtype)
    instructions = operation.plan(output, dataclasses.replace(case.bucket, decode_only=True, contexts=LONG))
    assert instructions[-1].kernel.function.endswith("merge_attention")
    assert_close(case.by_kernels(instructions, output)["output"], dense, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("spans", "heads", "key_heads", "head_size"),
    [
        ([([65, 1, 129, 700], 1), ([], 2)], 4, 1, 16),
        ([([], 1), ([64], 1), ([50, 100], 131), ([], 3), ([1], 2), ([97, 33], 1)], 4, 2, 128),
    ],
)
def test_cross_attention_equals_dense_attention_over_the_images_seen(spans, heads, key_heads, head_size, dtype):
    case, operation, dense = cross_case(spans, heads, key_heads, head_size, dtype)
    output = Value("output", operation.queries.shape, dtype)
    for result in (case.by_reference(operation, output), case.by_kernels(operation.plan(output, case.bucket), output)):
        assert_close(result["output"], dense, TOLERANCES[dtype])
