"""Attention over the paged cache: causal, or over images. One loop serves decode tiles and prefill tiles."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.attention_loop import AttentionForm, AttentionTile, empty_softmax, first_key, head_cells, sweep
from fusee.kernels.attention_reference import attend_tiles
from fusee.kernels.instructions import (
    LONG,
    SHARED,
    Bucket,
    Choice,
    Instruction,
    Launch,
    Target,
    launch,
    power_of_two,
    scratch,
)
from fusee.kernels.kv_cache import LayerCache, head_offset
from fusee.kernels.ordering import arrival_counters, arrives_last, prefetch, start_next_launch, wait_for_inputs
from fusee.kernels.shared_prefix import plan_prefixes, prefix_results, prefix_softmax
from fusee.kernels.step_inputs import PAGE_TABLES, TILE_ROWS, tile_bounds
from fusee.kernels.values import TOKENS, Operand, Step, Value


class Attention(NamedTuple):
    """[1, tokens, heads * head size] in and out."""

    queries: Operand
    cache: LayerCache
    scale: float
    keys: Operand | None = None  # with `values`: what is still to be written to the cache
    values: Operand | None = None
    cap: float | None = None  # scores become cap * tanh(score / cap)

    def reference(self, step: Step) -> torch.Tensor:
        if self.keys is not None and self.values is not None:
            self.cache.write(step, torch.cat((step[self.keys], step[self.values]), -1))
        return attend_tiles(step, step[self.queries], self.cache, self.scale, self.cap)

    def choice(self, output: Value, bucket: Bucket) -> Choice:
        """Of the decode tile."""
        decodes = min(bucket.sizes[TOKENS], bucket.max_sequences)
        if bucket.contexts == LONG:
            return Choice((decodes, self.cache.window, LONG), (self._tile(bucket.target, decodes, self._is_whole),))
        tiles = (self._tile(bucket.target, count) for count in (decodes, 1, 16, 2**16))
        return Choice((decodes, self.cache.window), tuple(dict.fromkeys(tiles)))

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        sizes = bucket.sizes[TOKENS], bucket.max_sequences
        decodes, prefills = tile_bounds(*sizes, bucket.decode_only, self.cache.cross)
        instructions: list[Instruction] = []
        if self.keys is not None and self.values is not None:
            instructions.append(self.cache.plan_write(self.keys, self.values, bucket))
        if prefills:
            instructions.append(self.plan_prefill(self._tile(bucket.target, 0), prefills, output, bucket))
        if self._shares(bucket):
            tile = self._tile(bucket.target, 0)
            instructions.append(plan_prefixes(self._pointers(output), self.cache.group, self._form(), tile, bucket))
        return instructions + self.plan_decode(self.choice(output, bucket).tile(bucket), decodes, output, bucket)

    def plan_prefill(self, tile: AttentionTile, tiles: int, output: Value, bucket: Bucket) -> Launch:
        form = self._form()
        grid = (form.heads * tiles * (TILE_ROWS // tile.lanes),)
        arguments = self._pointers(output), self.cache.tiles.prefill, self.cache.tiles.counts, self.cache.group
        constants = {"FORM": form, "TILE": tile, "TILE_ROWS": TILE_ROWS}
        return launch(prefill_attention, bucket, grid, arguments, tile.warps, tile.stages, **constants)

    def plan_decode(self, tile: AttentionTile, tiles: int, output: Value, bucket: Bucket) -> list[Instruction]:
        form, places = self._form(), bucket.target.multiprocessors
        key_heads, members = form.page.heads, power_of_two(form.heads // form.page.heads)
        workers = max(tiles, tile.crowd * places // key_heads or min(2 * places // key_heads, 64 * tiles))
        parts = scratch("parts", (key_heads, workers, members, form.channels), torch.float32)
        merging = parts, scratch("part_weights", (key_heads, workers, members), torch.float32), workers
        listed = self.cache.tiles.decode, self.cache.tiles.counts, prefix_results(form, bucket) * self._shares(bucket)
        arguments = self._pointers(output), listed, merging, self.cache.group, arrival_counters(key_heads * workers)
        constants: dict[str, Any] = {"FORM": form, "TILE": tile, "MEMBERS": members}
        own = launch(decode_attention, bucket, (key_heads, workers), arguments, tile.warps, tile.stages, **constants)
        merge = launch(merge_attention, bucket, (form.heads, tiles), (output, listed, merging), **constants)
        return [own, merge] if tile.crowd else [own]

    @property
    def _is_whole(self) -> bool:
        """Whether a row sees all of its request's tokens."""
        return not (self.cache.window or self.cache.cross)

    def _shares(self, bucket: Bucket) -> bool:
        return bucket.contexts == SHARED and self._is_whole

    def _pointers(self, output: Value) -> tuple[Value, ...]:
        return self.queries, self.cache.storage, PAGE_TABLES, output

    def _form(self) -> AttentionForm:
        cache, size = self.cache, self.cache.page.head_size
        channels, scale = max(16, power_of_two(size)), self.scale * math.log2(math.e)
        heads, window = self.queries.width // size, cache.window or 0
        cap = (self.cap or 0) * math.log2(math.e)
        return AttentionForm(heads, cache.page, channels, scale, window, cache.groups, cache.cross, cap)

    def _tile(self, target: Target, decodes: int, long: bool = False) -> AttentionTile:
        """For that many decode tiles, or with none, for prefill."""
        form = self._form()
        head_bytes = form.channels * self.cache.dtype.itemsize
        lanes = max(16, power_of_two(form.heads // form.page.heads)) if decodes else 128 if head_bytes <= 256 else 32
        # Looking a page up takes stages of its own, so five keep three tiles of keys and values in flight.
        is_deep = target.backend == "cuda" and head_bytes <= 256 and self.cache.dtype.itemsize == 2
        is_deep &= (2 * 3 * 64 + lanes) * head_bytes < 0.9 * target.shared_bytes
        if long and is_deep and head_bytes <= 128:
            return AttentionTile(lanes, 64, 1, 2, shortest_split=64, prefetch=64, crowd=8)
        if long and is_deep:
            return AttentionTile(lanes, 64, 2, 3, shortest_split=64, prefetch=128, crowd=4)
        if not decodes and is_deep:
            return AttentionTile(lanes, 64, 8, 5)
        if 0 < decodes * form.page.heads <= target.multiprocessors // 8 and head_bytes <= 256:
            return AttentionTile(lanes, 32, 2, 2, shortest_split=64, prefetch=64)  # bound by latency: spread thin
        if decodes * form.page.heads >= 3 * target.multiprocessors and head_bytes <= 256:
            return AttentionTile(lanes, 64, 2, 2, shortest_split=512)  # bound by bandwidth: many programs at once
        keys, stages = 64, 3
        while (2 * stages * keys + lanes) * head_bytes > 0.9 * target.shared_bytes and keys > 16:
            keys, stages = (keys, 2) if stages > 2 else (keys // 2, stages)
        crowded = 2 * decodes * form.page.heads > target.multiprocessors
        return AttentionTile(lanes, keys, 8 if lanes == 128 else 4, stages, shortest_split=512 if crowded else 128)


@triton.jit
def prefill_attention(
    pointers, tiles, tile_counts, group,
    FORM: tl.constexpr, TILE: tl.constexpr, TILE_ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Lanes go through a tile's rows, and in each through the heads that share keys. So short tiles fill them too."""
    start_next_launch(PDL)
    source, storage, tables, output = pointers
    SHARING: tl.constexpr = FORM.heads // FORM.page.heads
    PIECES: tl.constexpr = SHARING * TILE_ROWS // TILE.lanes
    key_head = tl.program_id(0) % FORM.page.heads
    piece = tl.load(tile_counts + 1) * PIECES - 1 - tl.program_id(0) // FORM.page.heads  # late, long tiles go first
    tile, first_lane = tiles + tl.maximum(piece, 0) // PIECES * 4, piece % PIECES * TILE.lanes
    row, count, position, table = (
        tl.load(tile),
        tl.load(tile + 1),
        tl.load(tile + 2),
        tables + tl.load(tile + 3) + group,
    )
    wait_for_inputs(PDL)
    if (piece >= 0) & (first_lane < count * SHARING):
        lanes = first_lane + tl.arange(0, TILE.lanes)
        rows, earliest = lanes // SHARING, position + first_lane // SHARING
        cells, real = head_cells(row + rows, key_head * SHARING + lanes % SHARING, rows < count, FORM)
        queries, positions = tl.load(source + cells, real, 0.0), position + rows
        state, start = empty_softmax(TILE.lanes, FORM.channels), first_key(earliest, FORM, TILE.keys)
        end = position + (1 if FORM.cross else tl.minimum(tl.cdiv(first_lane + TILE.lanes, SHARING), count))
        if FORM.window == 0 and not FORM.cross:  # every lane sees all keys before the first one's row
            start = earliest // TILE.keys * TILE.keys
            state = sweep(state, queries, positions, storage, table, key_head, 0, start, FORM, TILE.keys, False)
        state = sweep(state, queries, positions, storage, table, key_head, start, end, FORM, TILE.keys, True)
        tl.store(output + cells, state[2] / state[1][:, None], real)


@triton.jit
def cut_context(listed, index, share, FORM: tl.constexpr, TILE: tl.constexpr):
    """Of a decode tile with `share` programs: its entry, its first key, the keys of a split, and how many there are."""
    tiles, tile_counts, prefixes = listed
    tile = tiles + tl.where(index < tl.load(tile_counts), index, 0) * 4
    end = tl.load(tile + 2) + 1
    begin = first_key(end - 1, FORM, TILE.keys)
    if len(prefixes) > 0:  # an earlier launch has attended to the keys before this
        begin = tl.load(prefixes[0] + 2 * tl.load(tile))
    stretch = tl.cdiv(tl.maximum(tl.cdiv(end - begin, share), TILE.shortest_split), TILE.keys) * TILE.keys
    return tile, begin, stretch, tl.where(index < tl.load(tile_counts), tl.cdiv(end - begin, stretch), 0)


@triton.jit
def decode_attention(
    pointers, listed, merging, group, arrivals,
    FORM: tl.constexpr, TILE: tl.constexpr, MEMBERS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The step's requests share the programs evenly, and each cuts its context among its share."""
    start_next_launch(PDL)
    source, storage, tables, output = pointers
    parts, part_weights, workers = merging
    SHARING: tl.constexpr = FORM.heads // FORM.page.heads
    key_head, prefixes, share = tl.program_id(0), listed[2], workers // tl.maximum(tl.load(listed[1]), 1)
    index, split = tl.program_id(1) // share, tl.program_id(1) % share
    tile, begin, stretch, splits = cut_context(listed, index, share, FORM, TILE)
    row, position, table = tl.load(tile), tl.load(tile + 2), tables + tl.load(tile + 3) + group
    start, working = begin + split * stretch, split < splits
    end = tl.minimum(start + stretch, position + 1)
    if TILE.prefetch > 0 and not FORM.cross:
        if working:
            PAGE: tl.constexpr = FORM.page
            at = tl.minimum(start + tl.arange(0, TILE.prefetch), end - 1)
            heads = storage + head_offset(
                tl.load(table + at // PAGE.size * FORM.groups), key_head, at % PAGE.size, PAGE
            )
            SIZE: tl.constexpr = PAGE.head_size
            for channel in tl.static_range(0, SIZE, 64):
                prefetch(heads + channel, PDL)
                prefetch(heads + channel + PAGE.heads * PAGE.size * PAGE.head_size, PDL)
    wait_for_inputs(PDL)
    if working:
        lanes = tl.arange(0, TILE.lanes)
        cells, real = head_cells(row, key_head * SHARING + lanes, lanes < SHARING, FORM)
        queries, positions = tl.load(source + cells, real, 0.0), position + lanes * 0
        state = empty_softmax(TILE.lanes, FORM.channels)
        if len(prefixes) > 0:
            if (split == 0) & (begin > 0):
                state = prefix_softmax(prefixes, row, key_head * SHARING + lanes, lanes < SHARING, state, FORM)
        top, total, mixed = sweep(
            state, queries, positions, storage, table, key_head, start, end, FORM, TILE.keys, True
        )
        mixed /= total[:, None]
        if splits == 1:
            tl.store(output + cells, mixed, real)
        else:
            first_part = key_head * workers + index * share
            members = (first_part + split) * MEMBERS + lanes
            tl.store(part_weights + members, top + tl.log2(total), lanes < SHARING)
            tl.store(parts + members[:, None] * FORM.channels + tl.arange(0, FORM.channels)[None, :], mixed, real)
            if TILE.crowd == 0:
                if arrives_last(arrivals + first_part, splits):
                    every = tl.arange(0, MEMBERS)
                    merge_splits(merging, first_part, splits, output, row, key_head, every, FORM, MEMBERS, 8)


@triton.jit
def merge_attention(
    output, listed, merging, FORM: tl.constexpr, TILE: tl.constexpr, MEMBERS: tl.constexpr, PDL: tl.constexpr
):
    """For so many splits that one program would take too long to merge all heads."""
    start_next_launch(PDL)
    SHARING: tl.constexpr = FORM.heads // FORM.page.heads
    key_head, member = tl.program_id(0) // SHARING, tl.program_id(0) % SHARING + tl.arange(0, 1)
    index, share = tl.program_id(1), merging[2] // tl.maximum(tl.load(listed[1]), 1)
    tile, _, _, splits = cut_context(listed, index, share, FORM, TILE)
    row, first_part = tl.load(tile), key_head * merging[2] + index * share
    wait_for_inputs(PDL)
    if splits > 1:
        merge_splits(merging, first_part, splits, output, row, key_head, member, FORM, MEMBERS, 128)


@triton.jit
def merge_splits(
    merging, first_part, splits, output, row, key_head, members,
    FORM: tl.constexpr, MEMBERS: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """A softmax over the splits' results, whose scores are the base-2 logarithms of their total weights."""
    SHARING: tl.constexpr = FORM.heads // FORM.page.heads
    parts, part_weights, _ = merging
    channels = tl.arange(0, FORM.channels)[None, None, :]
    top, total, mixed = empty_softmax(members.shape[0], FORM.channels)
    for first in range(0, splits, AT_ONCE):
        some = first + tl.arange(0, AT_ONCE)[:, None]
        at, present = (first_part + some) * MEMBERS + members[None, :], (some < splits) & (members[None, :] < SHARING)
        scores = tl.load(part_weights + at, present, float("-inf"), cache_modifier=".cg")
        readable = present[:, :, None] & (channels < FORM.page.head_size)
        results = tl.load(parts + at[:, :, None] * FORM.channels + channels, readable, 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - new_top[None, :]), tl.exp2(top - new_top)
        mixed = mixed * decay[:, None] + tl.sum(results * weights[:, :, None], 0)
        top, total = new_top, total * decay + tl.sum(weights, 0)
    cells, real = head_cells(row, key_head * SHARING + members, members < SHARING, FORM)
    tl.store(output + cells, mixed / total[:, None], real)
