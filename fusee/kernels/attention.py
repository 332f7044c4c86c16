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
        return [*instructions, self.plan_decode(self.choice(output, bucket).tile(bucket), decodes, output, bucket)]

    def plan_prefill(self, tile: AttentionTile, tiles: int, output: Value, bucket: Bucket) -> Launch:
        form = self._form()
        grid = (form.heads * tiles * (TILE_ROWS // tile.lanes),)
        arguments = self._pointers(output), self.cache.tiles.prefill, self.cache.tiles.counts, self.cache.group
        constants = {"FORM": form, "TILE": tile, "TILE_ROWS": TILE_ROWS}
        return launch(prefill_attention, bucket, grid, arguments, tile.warps, tile.stages, **constants)

    def plan_decode(self, tile: AttentionTile, tiles: int, output: Value, bucket: Bucket) -> Launch:
        form = self._form()
        workers = max(tiles, min(2 * bucket.target.multiprocessors // form.page.heads, 64 * tiles))
        members = power_of_two(form.heads // form.page.heads)
        parts = scratch("parts", (form.page.heads, workers, members, form.channels), torch.float32)
        weights = scratch("part_weights", (form.page.heads, workers, members), torch.float32)
        merging = parts, weights, arrival_counters(form.page.heads * workers)
        arguments = self._pointers(output), self.cache.tiles.decode, self.cache.tiles.counts, self.cache.group, merging
        prefixes = prefix_results(form, bucket) if self._shares(bucket) else ()
        constants: dict[str, Any] = {"FORM": form, "TILE": tile, "MEMBERS": members}
        grid = workers, form.page.heads
        return launch(decode_attention, bucket, grid, (*arguments, prefixes), tile.warps, tile.stages, **constants)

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
        if long and is_deep:
            return AttentionTile(lanes, 64, 4, 5, shortest_split=256, prefetch=64, merged=32)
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
    start_next_launch(PDL)
    source, storage, tables, output = pointers
    PIECES: tl.constexpr = TILE_ROWS // TILE.lanes
    head = tl.program_id(0) % FORM.heads
    piece = tl.load(tile_counts + 1) * PIECES - 1 - tl.program_id(0) // FORM.heads  # late, long tiles go first
    tile, skipped = tiles + tl.maximum(piece, 0) // PIECES * 4, piece % PIECES * TILE.lanes
    row, count = tl.load(tile) + skipped, tl.minimum(tl.load(tile + 1) - skipped, TILE.lanes)
    position, table = tl.load(tile + 2) + (0 if FORM.cross else skipped), tables + tl.load(tile + 3) + group
    wait_for_inputs(PDL)
    if (piece >= 0) & (count > 0):
        lanes = tl.arange(0, TILE.lanes)
        cells, real = head_cells(row + lanes, head, lanes < count, FORM)
        queries, positions = tl.load(source + cells, real, 0.0), position + lanes
        key_head = head // (FORM.heads // FORM.page.heads)
        state, start = empty_softmax(TILE.lanes, FORM.channels), first_key(position, FORM, TILE.keys)
        end = position + 1 if FORM.cross else position + count
        if FORM.window == 0 and not FORM.cross:  # every lane sees all keys before the tile
            start = position // TILE.keys * TILE.keys
            state = sweep(state, queries, positions, storage, table, key_head, 0, start, FORM, TILE.keys, False)
        state = sweep(state, queries, positions, storage, table, key_head, start, end, FORM, TILE.keys, True)
        tl.store(output + cells, state[2] / state[1][:, None], real)


@triton.jit
def decode_attention(
    pointers, tiles, tile_counts, group, merging, prefixes,
    FORM: tl.constexpr, TILE: tl.constexpr, MEMBERS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The step's requests share the programs evenly, and each cuts its context among its share."""
    start_next_launch(PDL)
    source, storage, tables, output = pointers
    SHARING: tl.constexpr = FORM.heads // FORM.page.heads
    key_head, count = tl.program_id(1), tl.load(tile_counts)
    share = tl.num_programs(0) // tl.maximum(count, 1)
    index, split = tl.program_id(0) // share, tl.program_id(0) % share
    tile = tiles + tl.where(index < count, index, 0) * 4
    row, position, table = tl.load(tile), tl.load(tile + 2), tables + tl.load(tile + 3) + group
    begin = first_key(position, FORM, TILE.keys)
    if len(prefixes) > 0:  # an earlier launch has attended to the keys before this
        begin = tl.load(prefixes[0] + 2 * row)
    stretch = tl.cdiv(tl.maximum(tl.cdiv(position + 1 - begin, share), TILE.shortest_split), TILE.keys) * TILE.keys
    splits, start = tl.cdiv(position + 1 - begin, stretch), begin + split * stretch
    end, working = tl.minimum(start + stretch, position + 1), (index < count) & (split < splits)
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
            parts, part_weights, arrivals = merging
            first_part = key_head * tl.num_programs(0) + index * share
            members = (first_part + split) * MEMBERS + lanes
            tl.store(part_weights + members, top + tl.log2(total), lanes < SHARING)
            tl.store(parts + members[:, None] * FORM.channels + tl.arange(0, FORM.channels)[None, :], mixed, real)
            if arrives_last(arrivals + first_part, splits):
                merge_splits(parts, part_weights, first_part, splits, output, row, key_head, FORM, MEMBERS, TILE.merged)


@triton.jit
def merge_splits(
    parts, part_weights, first_part, splits, output, row, key_head,
    FORM: tl.constexpr, MEMBERS: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """A softmax over the splits' results, whose scores are the base-2 logarithms of their total weights."""
    SHARING: tl.constexpr = FORM.heads // FORM.page.heads
    members, channels = tl.arange(0, MEMBERS), tl.arange(0, FORM.channels)[None, None, :]
    top, total, mixed = empty_softmax(MEMBERS, FORM.channels)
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
