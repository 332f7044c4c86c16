"""The matrix product, composed with a prologue and an epilogue. It has four forms, by the number of rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.cpu_product import chunked_product, cpu_product
from fusee.kernels.epilogue import Epilogue, fetch_and_finish, fetch_fixed, fetch_matrices, finish
from fusee.kernels.instructions import Bucket, Choice, Instruction, Product, blocks, launch, scratch
from fusee.kernels.linear_tiles import SlicedTile, Tile, VectorTile, candidate_tiles, packed_tiles
from fusee.kernels.ordering import arrival_counters, arrives_last, prefetch, start_next_launch, wait_for_inputs
from fusee.kernels.packed import (
    Packing,
    depths_of_nibbles,
    fetch_words,
    load_unpacked,
    multiply_words,
    unpack,
    unpack_weight,
)
from fusee.kernels.rowwise import Rowwise, read_row
from fusee.kernels.sliced_product import sliced_product
from fusee.kernels.values import Operand, Step, Value


class Linear(NamedTuple):
    """`epilogue(prologue @ weight.T)` on [1, rows, depth]."""

    prologue: Rowwise
    weight: Operand  # [columns, depth], or with `packing` the words that hold that
    epilogue: Epilogue = Epilogue()
    packing: Packing | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """Columns and depth."""
        return self.weight.shape[0], self.prologue.source.width

    @property
    def dtype(self) -> torch.dtype:
        return (self.packing or self.weight).dtype

    def reference(self, step: Step) -> torch.Tensor:
        rows, weight = self.prologue.reference(step), step[self.weight]
        if self.packing is None:
            return self.epilogue.reference(step, cpu_product(rows, weight))
        groups = step[self.packing.groups]
        product = chunked_product(rows, len(weight), lambda some: unpack(weight[some], groups[some]))
        return self.epilogue.reference(step, product)

    def choice(self, output: Value, bucket: Bucket) -> Choice:
        rows, (columns, depth), whole_row = output.rows(bucket.sizes), self.shape, self.prologue.epsilon is not None
        if self.packing:
            tiles = packed_tiles(rows, columns, depth, whole_row, self.dtype, bucket.target)
            return Choice((rows, columns, depth, self.epilogue.paired, whole_row), tiles)
        tiles = candidate_tiles(rows, columns, depth, self.epilogue.paired, self.dtype, bucket.target)
        return Choice((rows, columns, depth, self.epilogue.paired), tiles)

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        return self.plan_with(self.choice(output, bucket).tile(bucket), output, bucket)

    def plan_with(self, tile: Tile, output: Value, bucket: Bucket) -> list[Instruction]:
        """Plan with a given tile. None leaves the product itself to the vendor's BLAS."""
        rows, (columns, depth), dtype = output.rows(bucket.sizes), self.shape, self.dtype
        epilogue, constants = self.epilogue.pointers(output), self.epilogue.constants(columns, output)
        weight = self.weight, self.packing.groups if self.packing else self.weight
        group = {"GROUP": depth // self.packing.groups.width if self.packing else 0}
        if isinstance(tile, VectorTile):
            constants |= group | self.prologue.constants() | {"COLUMNS": tile.columns, "DEPTH": tile.depth}
            grid = (rows * blocks(columns, tile.columns),)
            pointers = self.prologue.pointers(), weight, epilogue
            return [launch(vector_product, bucket, grid, pointers, tile.warps, **constants, ROWS=rows)]

        # Tensor cores read straight from memory, so a prologue runs first, once, and not in every program.
        prologue, before, fused = self.prologue, [], isinstance(tile, SlicedTile) and tile.fused
        if not (fused or (prologue.is_copy and prologue.source.dtype == dtype)):
            prologue = Rowwise(scratch("prologue", (rows, depth), dtype))
            before = self.prologue.plan(prologue.source, bucket)
        if isinstance(tile, SlicedTile):
            constants |= prologue.constants() | {"TILE": tile}
            operands, grid = (prologue.pointers(), self.weight, epilogue, rows), (blocks(columns, tile.columns),)
            return [*before, launch(sliced_product, bucket, grid, operands, tile.warps, **constants)]
        source = prologue.source
        if tile is None:
            product = scratch("product", (rows, columns), dtype)
            grid_2d = blocks(columns, 512), blocks(rows, 4)
            after = launch(finish_product, bucket, grid_2d, (product, epilogue, rows), **constants, ROWS=4, COLUMNS=512)
            if self.packing is None:
                return [*before, Product(source, self.weight, product), after]
            dense, shape = scratch("unpacked", (columns, depth), dtype), {"COUNT": columns, "DEPTH": depth}
            grid_2d = blocks(columns, 8), blocks(depth, 512)
            before.append(
                launch(unpack_weight, bucket, grid_2d, (weight, dense), **shape | group, COLUMNS=8, STRETCH=512)
            )
            return [*before, Product(source, dense, product), after]

        tiles = blocks(rows, tile.rows) * blocks(columns, tile.columns)
        parts = scratch(
            "parts", (tiles * tile.splits if tile.splits > 1 else 1, tile.rows, tile.columns), torch.float32
        )
        arguments = source, weight, epilogue, parts, arrival_counters(tiles), rows
        constants |= group | {"DEPTH": depth, "TILE": tile}
        grid_3d = blocks(rows, tile.rows), tile.splits, blocks(columns, tile.columns)
        return [*before, launch(matrix_product, bucket, grid_3d, arguments, tile.warps, tile.stages, **constants)]


@triton.jit
def vector_product(
    prologue, weight, epilogue,
    FORM: tl.constexpr, EPILOGUE: tl.constexpr, GROUP: tl.constexpr, ROW: tl.constexpr, PROLOGUE: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One row against a few whole weight rows, which are in registers before the inputs are ready.

    Packed rows that are deeper than DEPTH are taken in stretches, each fetched while the one before is multiplied.
    """
    start_next_launch(PDL)
    row, block = (tl.program_id(0) % ROWS).to(tl.int64), tl.program_id(0) // ROWS
    columns = tl.minimum(block * COLUMNS + tl.arange(0, COLUMNS), FORM.columns - 1)[:, None]
    if GROUP > 0:
        depths, weights = depths_of_nibbles(0, DEPTH, GROUP), fetch_words(weight, columns, 0, ROW.width, DEPTH, GROUP)
    else:
        depths = tl.arange(0, DEPTH)[None, :]
        addresses = weight[0] + columns.to(tl.int64) * ROW.width + depths
        weights = tl.load(addresses, depths < ROW.width, 0.0, eviction_policy="evict_first")
    rows = row + tl.zeros((1, 1), tl.int64)
    fixed = fetch_fixed(epilogue, rows, rows < ROWS, block, FORM, COLUMNS)
    inputs = read_row(prologue, row, depths, ROW, PROLOGUE, PDL)
    matrices = fetch_matrices(epilogue, rows, rows < ROWS, block, FORM, COLUMNS)
    if GROUP > 0:
        WIDTH: tl.constexpr = ROW.width
        sums = tl.zeros((COLUMNS, DEPTH // 32), tl.float32)
        for first in tl.static_range(DEPTH, WIDTH, DEPTH):  # as a loop, this spills registers
            later = fetch_words(weight, columns, first, ROW.width, DEPTH, GROUP)
            sums += multiply_words(weights, inputs)
            weights, inputs = (
                later,
                read_row(prologue, row, depths_of_nibbles(first, DEPTH, GROUP), ROW, PROLOGUE, False),
            )
        sums += multiply_words(weights, inputs)
    else:
        sums = weights.to(tl.float32) * inputs
    finish(tl.sum(sums, 1)[None, :], epilogue, fixed, matrices, rows, rows < ROWS, block, FORM, EPILOGUE)


@triton.jit
def matrix_product(
    source, weight, epilogue, parts, arrivals, row_count,
    FORM: tl.constexpr, EPILOGUE: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A tensor-core product. Where there are too few tiles to fill the card, programs split the depth."""
    start_next_launch(PDL)
    split, block = tl.program_id(1), tl.program_id(2)
    rows = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    columns = tl.minimum(block * TILE.columns + tl.arange(0, TILE.columns), FORM.columns - 1)[:, None]
    STEPS: tl.constexpr = (DEPTH + TILE.depth * TILE.splits - 1) // (TILE.depth * TILE.splits)
    first = split * (STEPS * TILE.depth)
    depths = first + tl.arange(0, TILE.depth)[None, :]
    EACH: tl.constexpr = 8 if GROUP > 0 else 1  # weights in an element
    weight_rows = weight[0] + columns.to(tl.int64) * (DEPTH // EACH)
    if TILE.prefetch > 0:
        LINE: tl.constexpr = 256 if GROUP > 0 else 64  # weights in 128 bytes
        last = tl.minimum(first + STEPS * TILE.depth, DEPTH) - 1
        prefetch(
            weight_rows + tl.minimum(first + LINE * tl.arange(0, TILE.prefetch // LINE), last)[None, :] // EACH, PDL
        )
    input_rows, real = source + rows * DEPTH, rows < row_count
    if TILE.early:
        fixed = fetch_fixed(epilogue, rows, real, block, FORM, TILE.columns)
    wait_for_inputs(PDL)
    if TILE.early:
        matrices = fetch_matrices(epilogue, rows, real, block, FORM, TILE.columns)

    # The tensor cores' tall side is 64 long, so with few rows it is the weights that go there.
    TALL: tl.constexpr = TILE.columns if TILE.transposed else TILE.rows
    total = tl.full((TALL, TILE.rows * TILE.columns // TALL), 0.0, tl.float32)
    EVEN: tl.constexpr = STEPS * TILE.depth * TILE.splits == DEPTH
    for step in range(STEPS):
        at = depths + step * TILE.depth
        inputs = tl.load(input_rows + at, real if EVEN else real & (at < DEPTH), 0.0)
        if GROUP > 0:
            weights = load_unpacked(
                weight, columns, first + step * TILE.depth, inputs.dtype, DEPTH, TILE.depth, GROUP, EVEN, PDL
            )
        elif EVEN:
            weights = tl.load(weight_rows + at)
        else:
            weights = tl.load(weight_rows + at, at < DEPTH, 0.0)
        if TILE.transposed:
            total = tl.dot(weights, tl.trans(inputs), total)
        else:
            total = tl.dot(inputs, tl.trans(weights), total)
    tile, finishes = tl.trans(total) if TILE.transposed else total, True

    if TILE.splits > 1:
        AREA: tl.constexpr = TILE.rows * TILE.columns
        index = block * tl.num_programs(0) + tl.program_id(0)
        cells = tl.arange(0, TILE.rows)[:, None] * TILE.columns + tl.arange(0, TILE.columns)[None, :]
        first_part = parts + index * (TILE.splits * AREA) + cells
        tl.store(first_part + split * AREA, tile, real)
        finishes = arrives_last(arrivals + index, TILE.splits)
    if finishes:
        if TILE.splits > 1:
            tile = tl.load(first_part, real, 0.0, cache_modifier=".cg")
            SPLITS: tl.constexpr = TILE.splits
            for part in tl.static_range(1, SPLITS):
                tile += tl.load(first_part + part * AREA, real, 0.0, cache_modifier=".cg")
        if TILE.early:
            finish(tile, epilogue, fixed, matrices, rows, real, block, FORM, EPILOGUE)
        else:
            fetch_and_finish(tile, epilogue, rows, real, block, FORM, EPILOGUE)


@triton.jit
def finish_product(
    product, epilogue, row_count,
    FORM: tl.constexpr, EPILOGUE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The epilogue alone, after a BLAS product."""
    start_next_launch(PDL)
    block = tl.program_id(0)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real = rows < row_count
    wait_for_inputs(PDL)
    tile = tl.load(product + rows.to(tl.int64) * FORM.columns + columns, real & (columns < FORM.columns), 0.0)
    fetch_and_finish(tile.to(tl.float32), epilogue, rows, real, block, FORM, EPILOGUE)
