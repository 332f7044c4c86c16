"""The rule that picks a product's kernel and tile from its shape."""

import functools
import itertools
from dataclasses import dataclass, replace

import torch

from fusee.kernels.instructions import Target, blocks, power_of_two
from fusee.kernels.packed import SHORTEST_STRETCH


@dataclass(frozen=True)
class VectorTile:
    columns: int
    depth: int  # holds a whole weight row, or a stretch of a packed one
    warps: int


@dataclass(frozen=True)
class SlicedTile:
    rows: int
    columns: int
    depth: int  # holds a whole weight row, or a stretch of one
    warps: int
    fused: bool  # every program repeats the prologue. A norm then needs the whole row.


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
    early: bool = False  # fetch the epilogue's operands before the product, which takes registers


type Tile = VectorTile | SlicedTile | MatrixTile | None  # None leaves the product to the vendor's BLAS


@functools.lru_cache(maxsize=1024)
def candidate_tiles(
    rows: int, columns: int, depth: int, paired: bool, dtype: torch.dtype, target: Target
) -> tuple[Tile, ...]:
    """The rule's tile, then its neighbours and the other kernels, for tuning. `paired` is as in the epilogue."""
    tiles = [_choose_tile(rows, columns, depth, paired, dtype, target)]
    if rows <= 4 and depth <= 32768:
        vector = _vector_tile(columns, depth)
        shapes = itertools.product((2, 4, 8), (vector.warps, 2 * vector.warps))
        tiles += [
            VectorTile(width, vector.depth, warps) for width, warps in shapes if width * vector.depth <= 4096 * warps
        ]
    if 1 < rows <= 16 and depth <= 16384 and dtype.itemsize == 2:
        tiles.append(_sliced_tile(rows, columns, depth, target))
    if 1 < rows <= 512 and dtype.itemsize == 2:
        near = _narrow_tile(rows, columns, depth, target)
        tiles += [near, None, replace(near, splits=2 * near.splits), replace(near, stages=8 - near.stages)]
        tiles += [replace(near, columns=2 * near.columns, splits=splits) for splits in (near.splits, 2 * near.splits)]
        tiles += [_wide_tile(width, target) for width in (128, 256) if rows > 64]
    return tuple(dict.fromkeys(tiles))


@functools.lru_cache(maxsize=1024)
def packed_tiles(
    rows: int, columns: int, depth: int, whole_row: bool, dtype: torch.dtype, target: Target
) -> tuple[Tile, ...]:
    """The same for 4-bit weights. With `whole_row`, the prologue is a norm, and cannot be taken in stretches."""
    if rows == 1 and not (whole_row and depth > 16384):
        stretch = max(power_of_two(depth) if whole_row else min(power_of_two(depth), 4096), SHORTEST_STRETCH.value)
        # Every program repeats the prologue, so a norm wants more columns, if there are enough to fill the card.
        best = 4 if not whole_row else 16 if columns >= 128 * target.multiprocessors and stretch <= 8192 else 8
        return tuple(
            VectorTile(width, stretch, stretch // SHORTEST_STRETCH.value) for width in dict.fromkeys((best, 4, 8, 16))
        )
    if rows > 512 or dtype.itemsize > 2:
        return (None,)
    if rows > 256:  # each weight is unpacked twice at most, which for a large one beats a dense copy's trip to memory
        if columns * depth <= 2**25 or _stages_that_fit(256, 32, 128, target) < 3:
            return (None,)
        splits = max(min(target.multiprocessors // (2 * blocks(columns, 128)), 4), 1)
        return MatrixTile(256, 128, 128, splits, 3, 8, True, 1024), None
    # Unpacking keeps a program busy, so it takes several on each multiprocessor to keep up with the memory.
    height = min(max(power_of_two(rows), 8 if target.backend == "cuda" else 16), 128)
    programs = target.multiprocessors * (5 if height <= 32 else 128 // height)
    splits = max(min(blocks(programs, blocks(rows, height) * blocks(columns, 64)), depth // 512), 1)
    stages = min(3, _stages_that_fit(height, 32, 128, target))
    tile = MatrixTile(height, 64, 128, splits, stages, 4, True, 1024, early=height <= 32)
    deeper = replace(tile, depth=256, splits=blocks(2 * splits, 3) * (2 if height == 8 and columns <= depth else 1))
    neighbours = replace(tile, splits=2 * splits), replace(tile, splits=blocks(splits, 2)), replace(tile, stages=5)
    chosen = deeper if height <= 16 and depth >= 1024 else tile
    if rows > 128 and splits == 1 and _stages_that_fit(128, 64, 128, target) >= 4:
        chosen = replace(tile, columns=128, stages=4, warps=8)
    return tuple(dict.fromkeys((chosen, tile, deeper, *neighbours)))


def expert_vector_tile(depth: int, is_second: bool) -> VectorTile:
    """The second product reads all of a token's experts in one program, so that needs more threads."""
    padded = power_of_two(depth)
    return VectorTile(2, padded, min(max(padded // (256 if is_second else 512), 1), 16))


def grouped_tile(rows: int, columns: int, dtype: torch.dtype, target: Target) -> MatrixTile:
    """For experts that get this many rows on average. A tile holds twice that, so that most are read only once."""
    if dtype.itemsize > 2:
        return MatrixTile(16, 64, 32, 1, 2, 4, False, 0)
    if rows > 32:
        return _wide_tile(256 if rows > 128 and columns % 256 == 0 else 128, target)
    height = max(power_of_two(2 * rows), 16)
    return MatrixTile(height, 64, 128, 1, min(4, _stages_that_fit(height, 64, 128, target)), 4, height <= 32, 0)


def _choose_tile(rows: int, columns: int, depth: int, paired: bool, dtype: torch.dtype, target: Target) -> Tile:
    """BLAS wins with many rows. It also takes fp32, which tensor cores would round."""
    is_small = columns * depth <= 2**25
    if depth <= 32768 and (rows == 1 or (rows == 2 and is_small)):
        return _vector_tile(columns, depth)
    if dtype.itemsize > 2:
        return None
    if rows <= 8 and is_small and min(columns, depth) <= 2048 and depth <= 16384:
        return _sliced_tile(rows, columns, depth, target)
    if rows > (256 if depth <= 2048 else 128):
        # A shallow gated product would spend longer writing both halves and reading them back than BLAS saves.
        return _wide_tile(256, target) if paired and depth <= 2048 and columns >= 8192 else None
    if rows > 64 and blocks(rows, 64) * blocks(columns, 64) > target.multiprocessors:
        return _wide_tile(power_of_two(rows), target) if columns >= 8192 else None
    return _narrow_tile(rows, columns, depth, target)


def _vector_tile(columns: int, depth: int) -> VectorTile:
    """Small programs, so that many are resident and waiting. A thread holds 64 or 128 weights."""
    padded = power_of_two(depth)
    return VectorTile(4 if padded < columns and padded <= 4096 else 2, padded, min(max(padded // 1024, 1), 16))


def _sliced_tile(rows: int, columns: int, depth: int, target: Target) -> SlicedTile:
    """A warp takes 256 of the depth. The prologue is repeated only where there are few programs to repeat it."""
    stretch = min(max(power_of_two(depth), 32), 2048)
    width = 8 if depth > stretch and blocks(columns, 8) <= target.multiprocessors else 16
    fused = depth <= stretch and blocks(columns, width) <= 2 * target.multiprocessors
    return SlicedTile(max(power_of_two(rows), 4), width, stretch, max(stretch // 256, 1), fused)


def _narrow_tile(rows: int, columns: int, depth: int, target: Target) -> MatrixTile:
    """The narrowest tile that gives at most one program a multiprocessor. Deep products split to use the rest.

    One side is always 64, which Hopper's fast product needs: the weights' if there are few rows and enough columns.
    """
    places = target.multiprocessors
    transposed = rows <= 32 and 5 * blocks(columns, 64) >= places
    height = max(16, power_of_two(rows)) if transposed else 64
    width = 64 if transposed or depth > 8192 else 32 if depth > 1024 else 16  # narrow tiles read the inputs more often
    while width < 64 and blocks(rows, height) * blocks(columns, width) > places:
        width *= 2
    tiles = blocks(rows, height) * blocks(columns, width)
    splits = max(1, min(places // tiles, depth // (512 if transposed else 1024), 4))
    stages = min(5 if tiles <= places else 3, _stages_that_fit(height, width, 128, target))
    prefetch = 512 if tiles <= 2 * places else 256
    return MatrixTile(height, width, 128, splits, stages, 4, transposed, prefetch, early=True)


def _wide_tile(width: int, target: Target) -> MatrixTile:
    return MatrixTile(128, width, 64, 1, min(4, _stages_that_fit(128, width, 64, target)), 8, False, 256)


def _stages_that_fit(height: int, width: int, depth: int, target: Target) -> int:
    return target.shared_bytes // ((height + width) * depth * 2)
