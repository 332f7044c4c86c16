"""Gather a row, normalise it, apply an expression: a launch of its own, or the prologue of a product."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.expression import VALUE, Expression, keeps_zero, load_each
from fusee.kernels.instructions import Bucket, Instruction, blocks, launch, power_of_two
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.values import Operand, Step, Value


@dataclass(frozen=True)
class RowForm:
    """The compile-time facts of a Rowwise."""

    width: int
    gathers: bool
    normalizes: bool
    centers: bool
    epsilon: float
    reorders: bool
    keeps_zero: bool  # then the columns past the width need no clearing


class Rowwise(NamedTuple):
    """`expression(normalize(source[picks]))[order]`, where each of the four stages is optional."""

    source: Operand
    picks: Operand | None = None  # the row of `source` that each output row reads
    epsilon: float | None = None  # if set, divide the row by its root mean square
    expression: Expression = VALUE
    order: Operand | None = None  # a permutation: the column that each output column takes
    centers: bool = False  # with `epsilon`: first subtract the row's mean

    @property
    def is_pointwise(self) -> bool:
        return self.picks is None and self.epsilon is None and self.order is None

    @property
    def is_copy(self) -> bool:
        return self.is_pointwise and self.expression == VALUE

    @property
    def is_plain_norm(self) -> bool:
        """A root-mean-square norm, and perhaps arithmetic with weights."""
        others = self.picks, self.order, self.centers, self.expression.operands("matrix")
        return self.epsilon is not None and not any(others)

    def reference(self, step: Step) -> torch.Tensor:
        rows = step[self.source]
        if self.is_copy:
            return rows
        if self.picks is not None:
            rows = rows.flatten(0, -2).index_select(0, step[self.picks].flatten())[None]
        rows = rows.float()
        if self.epsilon is not None:
            rows = normalized(rows - rows.mean(-1, keepdim=True) if self.centers else rows, self.epsilon)
        result: torch.Tensor = self.expression.evaluate(step, (rows,))
        return result if self.order is None else result.index_select(-1, step[self.order])

    def pointers(self) -> tuple[Any, ...]:
        """The `row` argument of `read_row`. An absent operand is stood in for by one that is present."""
        operands = self.expression.operands
        return self.source, self.picks or self.source, self.order or self.source, operands("matrix"), operands("vector")

    def constants(self) -> dict[str, Any]:
        gathers, normalizes, reorders = (each is not None for each in (self.picks, self.epsilon, self.order))
        numbered = self.expression.numbered()
        norm = normalizes, self.centers, self.epsilon or 0.0
        form = RowForm(self.source.width, gathers, *norm, reorders, keeps_zero(numbered))
        return {"ROW": form, "PROLOGUE": numbered}

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        block = power_of_two(output.width)
        if self.epsilon is None:  # only a norm needs the whole row in one program
            block = min(block, 2048)
        grid = output.rows(bucket.sizes), blocks(output.width, block)
        warps = min(max(block // 512, 1), 16)
        return [launch(rowwise, bucket, grid, (self.pointers(), output), warps, **self.constants(), BLOCK=block)]


def normalized(rows: torch.Tensor, epsilon: float) -> torch.Tensor:
    return rows * (rows * rows).mean(-1, keepdim=True).add_(epsilon).rsqrt_()


@triton.jit
def read_row(pointers, row, columns, ROW: tl.constexpr, PROLOGUE: tl.constexpr, PDL: tl.constexpr):
    """Wait for earlier launches, then give one row's `columns` [1, ..., block] in fp32, zero past the width."""
    source, picks, order, matrices, vectors = pointers
    inside = columns < ROW.width
    if ROW.reorders:
        columns = tl.load(order + columns, inside, 0)
    vector_tiles = load_each(vectors, columns, inside)
    wait_for_inputs(PDL)
    source_row = row
    if ROW.gathers:
        source_row = tl.load(picks + row).to(tl.int64)
    tile = tl.load(source + source_row * ROW.width + columns, inside, 0.0).to(tl.float32)
    matrix_tiles = load_each(matrices, row * ROW.width + columns, inside)
    if ROW.centers:
        tile = tl.where(inside, tile - row_mean(tile, ROW), 0.0)
    if ROW.normalizes:
        tile = normalize(tile, ROW)
    tile = PROLOGUE((tile,), matrix_tiles, vector_tiles)
    return tile if ROW.keeps_zero else tl.where(inside, tile, 0.0)


@triton.jit
def row_mean(tile, ROW: tl.constexpr):
    total = tl.sum(tile, 1, keep_dims=True)
    if len(tile.shape) == 3:
        total = tl.sum(total, 2, keep_dims=True)
    return total / ROW.width


@triton.jit
def normalize(tile, ROW: tl.constexpr):
    return tile * tl.rsqrt(row_mean(tile * tile, ROW) + ROW.epsilon)


@triton.jit
def rowwise(pointers, output, ROW: tl.constexpr, PROLOGUE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    start_next_launch(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tile = read_row(pointers, row, columns, ROW, PROLOGUE, PDL)
    tl.store(output + row * ROW.width + columns, tile, columns < ROW.width)
