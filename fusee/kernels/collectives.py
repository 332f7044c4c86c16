"""Sum or gather rows over the ranks. Small messages go straight to the peers' memory, in a launch that a graph holds.

Every rank adds the same numbers in the same order, so all get the same bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import distributed

from fusee.kernels.expression import VALUE, Expression, load_each
from fusee.kernels.instructions import Bucket, Call, Instruction, blocks, launch, power_of_two
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.peers import MAILBOXES, PEER_STATE, PROGRAMS, RANK, SLOT_BYTES, meet, next_exchange, slot
from fusee.kernels.rowwise import Rowwise, normalize
from fusee.kernels.splits import Split
from fusee.kernels.values import Operand, Step, Value

ONE_SHOT_BYTES = 2**20  # that a rank sends in all. Two shots send less, but wait twice.
DIRECT_BYTES, DIRECT_GATHER_BYTES = 2**23, 2**26  # past these, NCCL
PEERS = MAILBOXES, PEER_STATE


class AllReduce(NamedTuple):
    """`expression(normalize(sum over ranks + residual))`. With a norm, `source` is overwritten by what it was given."""

    source: Operand
    ranks: int
    residual: Operand | None = None
    epsilon: float | None = None
    expression: Expression = VALUE
    direct: bool = False

    def reference(self, step: Step) -> torch.Tensor:
        part = step[self.source]
        total = part if part.is_cuda else part.float()
        distributed.all_reduce(total)
        total = total.to(part.dtype)
        if self.residual is not None:
            total = total + step[self.residual]
        if self.epsilon is None:
            return total
        part.copy_(total)
        return self._norm.reference(step)

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        size, fits = self.source.bytes(bucket.sizes), self.source.width * self.source.dtype.itemsize <= SLOT_BYTES.value
        if not (self.direct and fits and size <= DIRECT_BYTES):
            return self.plan_with(0, output, bucket)
        return self.plan_with(1 if self.ranks == 2 or size * self.ranks <= ONE_SHOT_BYTES else 2, output, bucket)

    def plan_with(self, shots: int, output: Value, bucket: Bucket) -> list[Instruction]:
        """With no shots, the process group sums in place, outside any graph."""
        rows, block, norm = output.rows(bucket.sizes), power_of_two(output.width), self._norm
        operands = self.source, self.residual or self.source, norm.expression.operands("vector"), output
        constants = norm.constants() | {"ADDS": self.residual is not None, "RANKS": self.ranks, "SHOTS": shots}
        grid, warps = (_programs(rows, bucket) if shots else rows,), min(max(block // 512, 1), 16)
        arguments = operands, PEERS if shots else (self.source, self.source), rows
        own = launch(all_reduce, bucket, grid, arguments, warps, **constants, BLOCK=block)
        return [own] if shots else [Call(AllReduce(self.source, self.ranks), self.source, capturable=False), own]

    @property
    def _norm(self) -> Rowwise:
        return Rowwise(self.source, epsilon=self.epsilon, expression=self.expression)


class AllGather(NamedTuple):
    """Put the ranks' shares of the last axis side by side, without their padding."""

    source: Operand
    split: Split
    direct: bool = False

    def reference(self, step: Step) -> torch.Tensor:
        shares = [torch.empty_like(step[self.source]) for _ in self.split.counts]
        distributed.all_gather(shares, step[self.source].contiguous())
        return torch.cat([share[..., :count] for share, count in zip(shares, self.split.counts, strict=True)], -1)

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        if not self.direct or self.source.bytes(bucket.sizes) > DIRECT_GATHER_BYTES:
            return [Call(self, output, capturable=False)]
        block = min(power_of_two(self.split.size), 4096)
        pieces = output.rows(bucket.sizes) * blocks(self.split.size, block)
        constants: dict[str, Any] = {
            "WIDTH": output.width,
            "SIZE": self.split.size,
            "STARTS": self.split.starts,
            "COUNTS": self.split.counts,
        }
        arguments = self.source, output, PEERS, pieces
        return [launch(all_gather, bucket, (_programs(pieces, bucket),), arguments, 8, **constants, BLOCK=block)]


def _programs(pieces: int, bucket: Bucket) -> int:
    """All must run at once, since each waits for its twins on the other ranks."""
    return int(min(pieces, PROGRAMS.value, bucket.target.multiprocessors))


@triton.jit
def sum_over_ranks(tile, peers, columns, like, WIDTH: tl.constexpr, RANKS: tl.constexpr, SHOTS: tl.constexpr):
    """In one shot every rank sums the whole row. In two, each sums a stretch of it, and hands that round."""
    STRETCH: tl.constexpr = WIDTH if SHOTS == 1 else (WIDTH + 16 * RANKS - 1) // (16 * RANKS) * 16
    rank, number = tl.load(peers[1] + RANK).to(tl.int32), next_exchange(peers)
    for owner in tl.static_range(RANKS):
        theirs = columns < WIDTH if SHOTS == 1 else (columns < WIDTH) & (columns // STRETCH == owner)
        tl.store(slot(peers, owner, rank, number, like, RANKS) + columns, tile, theirs)
    meet(peers, number, RANKS)
    own = columns < WIDTH if SHOTS == 1 else (columns < WIDTH) & (columns // STRETCH == rank)
    total = tl.zeros(tile.shape, tl.float32)
    for sender in tl.static_range(RANKS):
        total += tl.load(slot(peers, rank, sender, number, like, RANKS) + columns, own, 0.0, volatile=True)
    tile = total.to(tile.dtype)
    if SHOTS == 2:
        for owner in tl.static_range(RANKS):
            tl.store(slot(peers, owner, 0, number + 1, like, RANKS) + columns, tile, own)
        meet(peers, number + 1, RANKS)
        tile = tl.load(slot(peers, rank, 0, number + 1, like, RANKS) + columns, columns < WIDTH, 0.0, volatile=True)
    return tile


@triton.jit
def all_reduce(
    operands, peers, row_count,
    ROW: tl.constexpr, PROLOGUE: tl.constexpr, ADDS: tl.constexpr, RANKS: tl.constexpr, SHOTS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    source, residual, vectors, output = operands
    columns = tl.arange(0, BLOCK)[None, :]
    inside = columns < ROW.width
    vector_tiles = load_each(vectors, columns, inside)
    wait_for_inputs(PDL)
    for row in range(tl.program_id(0), row_count, tl.num_programs(0)):
        cells = tl.cast(row, tl.int64) * ROW.width + columns
        tile = tl.load(source + cells, inside, 0.0)
        if SHOTS > 0:
            tile = sum_over_ranks(tile, peers, columns, source, ROW.width, RANKS, SHOTS)
        if ADDS:
            tile = (tile.to(tl.float32) + tl.load(residual + cells, inside, 0.0).to(tl.float32)).to(tile.dtype)
        if ROW.normalizes:
            tl.store(source + cells, tile, inside)
            tl.store(output + cells, PROLOGUE((normalize(tile.to(tl.float32), ROW),), (), vector_tiles), inside)
        else:
            tl.store(output + cells, tile, inside)


@triton.jit
def all_gather(
    source, output, peers, piece_count,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, STARTS: tl.constexpr, COUNTS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    RANKS: tl.constexpr = len(STARTS)
    PIECES: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    cells = tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    rank = tl.load(peers[1] + RANK)
    for piece in range(tl.program_id(0), piece_count, tl.num_programs(0)):
        row, columns, number = tl.cast(piece // PIECES, tl.int64), piece % PIECES * BLOCK + cells, next_exchange(peers)
        tile = tl.load(source + row * SIZE + columns, columns < SIZE, 0.0)
        for owner in tl.static_range(RANKS):
            tl.store(slot(peers, owner, rank, number, source, RANKS) + cells, tile)
        meet(peers, number, RANKS)
        for sender in tl.static_range(RANKS):
            share = tl.load(slot(peers, rank, sender, number, source, RANKS) + cells, volatile=True)
            tl.store(output + row * WIDTH + STARTS[sender] + columns, share, columns < COUNTS[sender])
