"""The rule that picks a product's kernel and tile from its shape."""

from dataclasses import dataclass

import torch

from fusee.kernels.instructions import Target, blocks, power_of_two


@dataclass(frozen=True)
class VectorTile:
    columns: int
    depth: int  # holds a whole weight row
    warps: int


@dataclass(frozen=True)
class MatrixTile:
    rows: int
    columns: int
    depth: int
    splits: int  # programs that share one tile, each with a stretch of the depth
    stages: int
    warps: int
    transposed: bool
    prefetch: int  # weights of each row to pull into L2 before the inputs are ready


def choose_tile(
    rows: int, columns: int, depth: int, dtype: torch.dtype, target: Target
) -> VectorTile | MatrixTile | None:
    """None where the vendor's BLAS is faster, and for fp32, which tensor cores would round."""
    if rows == 1 and depth <= 32768:
        return _vector_tile(columns, depth)
    if rows > 128 or dtype.itemsize > 2:
        return None
    return _matrix_tile(rows, columns, depth, target)


def _vector_tile(columns: int, depth: int) -> VectorTile:
    """Small programs, so that many are resident and waiting. A thread holds 64 or 128 weights."""
    padded = power_of_two(depth)
    return VectorTile(4 if padded < columns and padded <= 4096 else 2, padded, min(max(padded // 1024, 1), 16))


def _matrix_tile(rows: int, columns: int, depth: int, target: Target) -> MatrixTile:
    """The narrowest tile that gives at most one program a multiprocessor. Deep products split to use the rest."""
    height, step, places = min(max(16, power_of_two(rows)), 64), 128, target.multiprocessors
    width = 16 if depth <= 1024 else 32 if depth <= 8192 else 64  # a narrow tile reads the inputs more often
    while width < 64 and blocks(rows, height) * blocks(columns, width) > places:
        width *= 2
    tiles = blocks(rows, height) * blocks(columns, width)
    splits = max(1, min(places // tiles, depth // 1024, 4))
    stages = min(5 if tiles <= places else 3, target.shared_bytes // ((height + width) * step * 2))
    transposed = height < 64 and width == 64
    return MatrixTile(height, width, step, splits, stages, 4, transposed, 512 if tiles <= 2 * places else 256)
