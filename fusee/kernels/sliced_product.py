"""The product for a few rows. Like the vector kernel, it has its weights in registers before the inputs are ready.

A program takes few columns, and its warps each a slice of the depth, so no other program's sums are waited for.
"""

import triton
import triton.language as tl

from fusee.kernels.epilogue import fetch_fixed, fetch_matrices, finish
from fusee.kernels.ordering import start_next_launch
from fusee.kernels.rowwise import read_row


@triton.jit
def in_slices(tile, WARPS: tl.constexpr):
    """From [n, depth] to [warps, n, depth / warps], in the order in which tensor cores take 8 neighbours of a thread.

    Both operands are reordered alike, which leaves the product as it is.
    """
    SLICE: tl.constexpr = tile.shape[1] // WARPS
    tile = tl.permute(tl.reshape(tile, (tile.shape[0], WARPS, SLICE // 32, 4, 4, 2)), (1, 0, 2, 4, 3, 5))
    return tl.reshape(tile, (WARPS, tile.shape[1], SLICE))


@triton.jit
def load_weights(weight, block, first, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TILE: tl.constexpr):
    """[columns, stretch]. In this shape Triton gives each thread the weights that its tensor core needs from it."""
    SLICE: tl.constexpr = TILE.depth // TILE.warps
    columns = (
        tl.arange(0, 8)[:, None, None, None, None] + 8 * tl.arange(0, TILE.columns // 8)[None, None, :, None, None]
    )
    depths = SLICE * tl.arange(0, TILE.warps)[None, :, None, None, None] + tl.arange(0, 32)[None, None, None, None, :]
    depths += first + 32 * tl.arange(0, SLICE // 32)[None, None, None, :, None]
    addresses = weight + tl.minimum(block * TILE.columns + columns, COLUMNS - 1).to(tl.int64) * DEPTH + depths
    tile = tl.load(addresses, depths < DEPTH, 0.0, eviction_policy="evict_first")
    return tl.reshape(tl.permute(tile, (2, 0, 1, 3, 4)), (TILE.columns, TILE.depth))


@triton.jit
def multiply(weights, inputs, total):
    WARPS: tl.constexpr = total.shape[0]
    return tl.dot(in_slices(weights, WARPS), tl.trans(in_slices(inputs.to(weights.dtype), WARPS), (0, 2, 1)), total)


@triton.jit
def sliced_product(
    prologue, weight, epilogue, row_count,
    FORM: tl.constexpr, EPILOGUE: tl.constexpr, ROW: tl.constexpr, PROLOGUE: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Deeper rows than the tile's are taken in stretches, each fetched while the one before is multiplied."""
    start_next_launch(PDL)
    WIDTH: tl.constexpr = ROW.width
    STRETCH: tl.constexpr = TILE.depth
    block, rows, depths = tl.program_id(0), tl.arange(0, TILE.rows)[:, None], tl.arange(0, STRETCH)[None, :]
    real, sources = rows < row_count, tl.minimum(rows, row_count - 1)
    weights = load_weights(weight, block, 0, FORM.columns, WIDTH, TILE)
    fixed = fetch_fixed(epilogue, rows, real, block, FORM, TILE.columns)
    inputs = read_row(prologue, sources, depths, ROW, PROLOGUE, PDL)
    matrices = fetch_matrices(epilogue, rows, real, block, FORM, TILE.columns)
    total = tl.full((TILE.warps, TILE.columns, TILE.rows), 0.0, tl.float32)
    for first in tl.static_range(STRETCH, WIDTH, STRETCH):
        later = load_weights(weight, block, first, FORM.columns, WIDTH, TILE)
        total = multiply(weights, inputs, total)
        weights, inputs = later, read_row(prologue, sources, first + depths, ROW, PROLOGUE, False)
    tile = tl.trans(tl.sum(multiply(weights, inputs, total), 0))
    finish(tile, epilogue, fixed, matrices, rows, real, block, FORM, EPILOGUE)
