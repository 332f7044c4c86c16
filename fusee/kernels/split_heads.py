"""Split a q/k/v product into heads, normalise and turn them, and write the keys and values to the cache.

A product's epilogue sees only a few columns. So a model with a norm on its queries and keys takes this launch too.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.expression import VALUE, Expression, load_each
from fusee.kernels.instructions import Bucket, Instruction, launch, power_of_two
from fusee.kernels.kv_cache import LayerCache, store_in_cache
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.rotary import Angles
from fusee.kernels.rowwise import normalized
from fusee.kernels.values import TOKENS, Operand, Step, Value


class HeadNorm(NamedTuple):
    width: int  # one head's, or that of all
    epsilon: float
    expression: Expression  # of the normalised value and of vectors of that width


@dataclass(frozen=True)
class HeadsForm:
    """Of the queries, the keys or the values."""

    first: int  # column of the product
    heads: int
    size: int
    padded_heads: int
    padded_size: int
    norm_width: int  # 0 for none
    epsilon: float
    rotated: int  # channels


class SplitHeads(NamedTuple):
    """Gives the queries."""

    source: Operand  # [1, tokens, queries + keys + values]
    cache: LayerCache
    norms: tuple[HeadNorm | None, HeadNorm | None]  # of the queries and of the keys
    angles: Angles | None

    def reference(self, step: Step) -> torch.Tensor:
        *parts, values = step[self.source].float().split(self._widths, -1)
        for index, norm in enumerate(self.norms):
            if norm:
                rows = normalized(parts[index].unflatten(-1, (-1, norm.width)), norm.epsilon)
                parts[index] = norm.expression.evaluate(step, (rows,)).flatten(2)
            if self.angles:
                heads = parts[index].unflatten(-1, (-1, self.cache.page.head_size))
                parts[index] = self.angles.turn(step, heads).flatten(2)
        self.cache.write(step, torch.cat((parts[1], values), -1))
        return parts[0].contiguous()

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        size, rotated = self.cache.page.head_size, self.angles.table.width if self.angles else 0
        forms, gains = [], [each.expression if each else VALUE for each in self.norms]
        for index, (width, norm) in enumerate(zip(self._widths, (*self.norms, None), strict=True)):
            shape = width // size, size, power_of_two(width // size), power_of_two(size)
            forms.append(HeadsForm(sum(self._widths[:index]), *shape, *(norm or (0, 0.0))[:2], rotated * (index < 2)))
        inputs = self.source, *(self.angles or (self.source, self.source))
        arguments = inputs, *(each.operands("vector") for each in gains), self.cache.storage, self.cache.slots, output
        constants: dict[str, Any] = dict(zip(("QUERIES", "KEYS", "VALUES"), forms, strict=True))
        constants |= {"QUERY_GAIN": gains[0].numbered(), "KEY_GAIN": gains[1].numbered(), "PAGE": self.cache.page}
        warps = min(max(power_of_two(output.width) // 512, 1), 8)
        return [launch(split_heads, bucket, (bucket.sizes[TOKENS], 3), arguments, warps, **constants)]

    @property
    def _widths(self) -> list[int]:
        keys = self.cache.page.heads * self.cache.page.head_size
        return [self.source.width - 2 * keys, keys, keys]


@triton.jit
def finished_heads(inputs, vectors, FORM: tl.constexpr, GAIN: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr):
    """Wait for earlier launches. Gives this row's tile [heads, channels], its columns, and their mask."""
    source, table, positions = inputs
    row, channels = tl.program_id(0).to(tl.int64), tl.arange(0, FORM.padded_size)[None, :]
    starts = tl.arange(0, FORM.padded_heads)[:, None] * FORM.size
    inside = (starts < FORM.heads * FORM.size) & (channels < FORM.size)
    HALF: tl.constexpr = FORM.rotated // 2
    partners = tl.where(channels < HALF, channels + HALF, tl.where(channels < FORM.rotated, channels - HALF, channels))
    if FORM.norm_width > 0:
        gains = load_each(vectors, (starts + channels) % FORM.norm_width, inside)
        partner_gains = load_each(vectors, (starts + partners) % FORM.norm_width, inside)
    if FORM.rotated > 0:
        angles = table + tl.load(positions + row) * FORM.rotated + channels % HALF
        cosines = tl.load(angles, channels < FORM.rotated, 1.0)
        sines = tl.load(angles + HALF, channels < FORM.rotated, 0.0) * tl.where(channels < HALF, -1.0, 1.0)
    wait_for_inputs(PDL)
    heads = source + row * WIDTH + FORM.first + starts
    tile = tl.load(heads + channels, inside, 0.0).to(tl.float32)
    partner = tl.load(heads + partners, inside, 0.0).to(tl.float32)
    if FORM.norm_width > 0:
        squares = tl.sum(tile * tile, 1, keep_dims=True)
        if FORM.norm_width > FORM.size:
            squares = tl.sum(squares, 0, keep_dims=True)
        scale = tl.rsqrt(squares / FORM.norm_width + FORM.epsilon)
        tile, partner = GAIN((tile * scale,), (), gains), GAIN((partner * scale,), (), partner_gains)
    if FORM.rotated > 0:
        tile = tile * cosines + partner * sines
    return tile, starts + channels, inside


@triton.jit
def split_heads(
    inputs, query_vectors, key_vectors, storage, slots, output,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, QUERY_GAIN: tl.constexpr, KEY_GAIN: tl.constexpr,
    PAGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    WIDTH: tl.constexpr = VALUES.first + VALUES.heads * VALUES.size
    row = tl.program_id(0)
    slot = tl.load(slots + row + tl.zeros((1, 1), tl.int32))
    if tl.program_id(1) == 0:
        queries, query_columns, real_queries = finished_heads(inputs, query_vectors, QUERIES, QUERY_GAIN, WIDTH, PDL)
        tl.store(output + row.to(tl.int64) * KEYS.first + query_columns, queries, real_queries)
    elif tl.program_id(1) == 1:
        keys, columns, inside = finished_heads(inputs, key_vectors, KEYS, KEY_GAIN, WIDTH, PDL)
        store_in_cache(storage, slot, columns, keys, inside, PAGE)
    else:
        values, columns, inside = finished_heads(inputs, key_vectors, VALUES, KEY_GAIN, WIDTH, PDL)
        store_in_cache(storage, slot, VALUES.first - KEYS.first + columns, values, inside, PAGE)
