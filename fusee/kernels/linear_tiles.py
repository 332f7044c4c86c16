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
        return _vector_tile(columns, depth, target)
    if rows > 128 or dtype.itemsize > 2:
        return None
    return _matrix_tile(rows, columns, depth, target)


def _vector_tile(columns: int, depth: int, target: Target) -> VectorTile:
    padded = power_of_two(depth)
    width = max(2, min(8192 // padded, 32))
    while width > 2 and columns // width < 1.5 * target.multiprocessors:
        width //= 2
    return VectorTile(width, padded, min(max(4, width * padded // 4096), 16))


def _matrix_tile(rows: int, columns: int, depth: int, target: Target) -> MatrixTile:
    height, width, step = max(16, power_of_two(rows)), 64, 128
    splits = 1
    while splits < 8 and blocks(columns, width) * splits * 2 <= target.multiprocessors and depth >= splits * 4 * step:
        splits *= 2
    stages = max(1, min(4, target.shared_bytes // ((height + width) * step * 2)))
    return MatrixTile(height, width, step, splits, stages, 4, True, 0)
