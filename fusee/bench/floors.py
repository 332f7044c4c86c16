"""The least time that an operation can take: its bytes and its arithmetic, at the card's measured ceilings."""

import math
from typing import Any, NamedTuple

import torch

from fusee.compiler.build import build_kernels
from fusee.kernels.attention import Attention
from fusee.kernels.experts import Experts
from fusee.kernels.instructions import Bucket
from fusee.kernels.linear import Linear
from fusee.kernels.rowwise import Rowwise
from fusee.kernels.sample import Sample
from fusee.kernels.shape_logits import ShapeLogits
from fusee.kernels.values import ANY, TOKENS, Value, values_in
from fusee.program.binding import as_bytes, bind
from fusee.program.program import Statement
from fusee.program.testbed import Card, Testbed

CEILING_SIDE = 8192


class Work(NamedTuple):
    bytes: float
    flops: float


class Ceilings(NamedTuple):
    """What the card can do in a microsecond."""

    bytes: float
    flops: float

    def floor(self, work: Work) -> float:
        return max(work.bytes / self.bytes, work.flops / self.flops)

    def __str__(self) -> str:
        return f"Measured ceilings: {self.bytes / 1e6:.2f} TB/s, {self.flops / 1e6:.0f} TFLOP/s in bfloat16."


def measure_ceilings(card: Card, side: int = CEILING_SIDE) -> Ceilings:
    """The faster of two ways to read a large matrix, and cuBLAS on a large product."""
    matrix = torch.randn(16 * side, side, dtype=torch.bfloat16, device=card.device)
    tensors = {"weight": matrix, "row": matrix[:1, None], "output": matrix.new_empty(1, 1, len(matrix))}
    weight, row, output = (Value(name, tuple(each.shape), each.dtype) for name, each in tensors.items())
    instructions = Linear(Rowwise(row), weight).plan(output, Bucket(card.target, {}, 1))
    card.load(build_kernels(instructions, card.target))
    (piece,) = bind(instructions, {name: as_bytes(each) for name, each in tensors.items()}, {}, card.launcher)
    reading = min(card.microseconds(piece.actions), card.microseconds([matrix.sum]))
    square = matrix[:side]
    return Ceilings(matrix.nbytes / reading, 2 * side**3 / card.microseconds([lambda: square @ square.T]))


def work_of(statement: Statement, testbed: Testbed) -> Work:
    """Each operand is read once and the output written once. Of a table, only the rows looked up count."""
    output, sizes = statement.output, testbed.bucket.sizes
    operation: Any = statement.operation
    if isinstance(operation, Sample | ShapeLogits):  # a testbed's requests are greedy, and ask for no shaping
        return Work(operation.logits.bytes(sizes) if isinstance(operation, Sample) else 0, 0)
    rowwise = operation.prologue if isinstance(operation, Linear) else operation
    angles = operation.epilogue.angles if isinstance(operation, Linear) else getattr(operation, "angles", None)
    tables = {rowwise.source if isinstance(rowwise, Rowwise) and rowwise.picks else None, angles and angles.table}
    moved = sum(
        output.rows(sizes) * value.width * value.dtype.itemsize if value in tables else value.bytes({**sizes, ANY: 0})
        for value in set(values_in(statement))
    )
    if isinstance(operation, Linear):
        return Work(moved, 2 * output.rows(sizes) * math.prod(operation.shape))
    if isinstance(operation, Experts):  # of which random routes leave some unread
        weights, choices = operation.first.bytes({}) + operation.second.bytes({}), operation.routes.width // 2
        unread = (1 - choices / operation.experts) ** sizes[TOKENS]
        flops = 2 * sizes[TOKENS] * choices * weights / operation.first.dtype.itemsize / operation.experts
        return Work(moved - unread * weights, flops)
    if isinstance(operation, Attention):
        cache, rows = operation.cache, sizes[TOKENS]
        keys = min(testbed.context, cache.window or testbed.context)
        pairs = rows * keys - (keys * (keys - 1) / 2 if testbed.prefill else 0)
        read = testbed.context if testbed.prefill else rows * keys
        return Work(moved + read * cache.storage.bytes({ANY: 1}) / cache.page.size, 4 * pairs * output.width)
    return Work(moved, 0)
