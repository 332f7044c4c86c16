"""Attend to a prefix once for all the decoding rows that share it. Each row's own attention then starts from that."""

from typing import Any

import torch
import triton
import triton.language as tl

from fusee.kernels.attention_loop import AttentionForm, AttentionTile, empty_softmax, head_cells, sweep
from fusee.kernels.instructions import Bucket, Launch, blocks, launch, power_of_two, scratch
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.step_inputs import (
    MOST_PREFIX_SPLITS,
    PREFIX_ROWS,
    PREFIX_SPANS,
    PREFIX_TILE_ROWS,
    PREFIX_TILES,
    prefix_tile_bound,
)
from fusee.kernels.values import TOKENS, Value

SPLITS = tl.constexpr(MOST_PREFIX_SPLITS)


def prefix_results(form: AttentionForm, bucket: Bucket) -> tuple[Value, ...]:
    """For each row, head and split: the weighted mean of its values, and the base-2 logarithm of its total weight."""
    shape = bucket.sizes[TOKENS], form.heads, MOST_PREFIX_SPLITS
    means = scratch("prefix_means", (*shape, form.channels), torch.float32)
    return PREFIX_SPANS, means, scratch("prefix_weights", shape, torch.float32)


def plan_prefixes(
    pointers: tuple[Value, ...], group: int, form: AttentionForm, like: AttentionTile, bucket: Bucket
) -> Launch:
    """`like` is the tile for prefill. A program takes as many of the heads that share keys as fill its lanes."""
    sharing = form.heads // form.page.heads
    heads = min(power_of_two(sharing), like.lanes // PREFIX_TILE_ROWS)
    tile = AttentionTile(max(heads * PREFIX_TILE_ROWS, min(like.lanes, 64)), like.keys, 4, like.stages)
    grid = form.page.heads * blocks(sharing, tile.lanes // PREFIX_TILE_ROWS), prefix_tile_bound(bucket.sizes[TOKENS])
    arguments = pointers, PREFIX_TILES, PREFIX_ROWS, group, prefix_results(form, bucket)
    constants: dict[str, Any] = {"FORM": form, "TILE": tile, "ROWS": PREFIX_TILE_ROWS}
    return launch(prefix_attention, bucket, grid, arguments, 8 if tile.lanes == 128 else 4, tile.stages, **constants)


@triton.jit
def prefix_attention(
    pointers, tiles, listed_rows, group, results,
    FORM: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    source, storage, tables, _ = pointers
    SHARING: tl.constexpr = FORM.heads // FORM.page.heads
    AT_ONCE: tl.constexpr = TILE.lanes // ROWS
    tile, lanes = tiles + tl.program_id(1) * 8, tl.arange(0, TILE.lanes)
    key_head, members = (
        tl.program_id(0) % FORM.page.heads,
        tl.program_id(0) // FORM.page.heads * AT_ONCE + lanes % AT_ONCE,
    )
    count, start, end, table = (
        tl.load(tile + 1),
        tl.load(tile + 2),
        tl.load(tile + 3),
        tables + tl.load(tile + 4) + group,
    )
    present = (lanes // AT_ONCE < count) & (members < SHARING)
    rows, heads = tl.load(listed_rows + tl.load(tile) + lanes // AT_ONCE, present, 0), key_head * SHARING + members
    wait_for_inputs(PDL)
    if count > 0:
        cells, real = head_cells(rows, heads, present, FORM)
        queries, state = tl.load(source + cells, real, 0.0), empty_softmax(TILE.lanes, FORM.channels)
        top, total, mixed = sweep(state, queries, lanes, storage, table, key_head, start, end, FORM, TILE.keys, False)
        places = (rows * FORM.heads + heads) * SPLITS + tl.load(tile + 5)
        addresses = results[1] + places.to(tl.int64)[:, None] * FORM.channels + tl.arange(0, FORM.channels)[None, :]
        tl.store(addresses, mixed / total[:, None], present[:, None])
        tl.store(results[2] + places, top + tl.log2(total), present)


@triton.jit
def prefix_softmax(results, row, heads, present, state, FORM: tl.constexpr):
    """The running softmax of one row's heads after its prefix. Unrolled, so that all splits are loaded together."""
    spans, means, weights = results
    top, total, mixed = state
    splits, first = tl.load(spans + 2 * row + 1), (row * FORM.heads + heads).to(tl.int64) * SPLITS
    for split in tl.static_range(SPLITS):
        top = tl.maximum(top, tl.load(weights + first + split, present & (split < splits), float("-inf")))
    for split in tl.static_range(SPLITS):
        there = present & (split < splits)
        weight = tl.exp2(tl.load(weights + first + split, there, float("-inf")) - top)
        addresses = means + (first + split)[:, None] * FORM.channels + tl.arange(0, FORM.channels)[None, :]
        total, mixed = total + weight, mixed + weight[:, None] * tl.load(addresses, there[:, None], 0.0)
    return top, total, mixed
