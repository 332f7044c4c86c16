"""How each of a program's fixed tensors is made from a checkpoint's."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fusee.kernels.splits import Split


@dataclass(frozen=True)
class Stored:
    name: str  # in the checkpoint
    interleaved: int = 0  # if not 0, the checkpoint holds it as `Paired` with this span
    transposed: bool = False
    rows: tuple[int, int] | None = None  # the first and the count, if not all. A stack counts through its matrices.


@dataclass(frozen=True)
class Quantized:
    """The weight of a linear layer that the checkpoint holds in 4 bits."""

    module: str
    layout: str  # a key of `quantized_layouts.LAYOUTS`
    shape: tuple[int, int]  # outputs, inputs
    group: int  # inputs that share a scale
    scattered: bool  # a group's inputs are not neighbours (act-order)
    rows: tuple[int, int] | None = None


@dataclass(frozen=True)
class Constant:
    name: str  # among the program's constants


@dataclass(frozen=True)
class Repeated:
    """A vector that holds one stored number throughout."""

    source: Stored


@dataclass(frozen=True)
class Share:
    """A rank's stretch of the rows (axis 0) or the columns, padded with zeros."""

    source: Stored | Quantized
    axis: int
    split: Split


@dataclass(frozen=True)
class Places:
    """For each row of a shared table: its place in this rank's share, or else that of a row of padding."""

    split: Split


@dataclass(frozen=True)
class Concatenated:
    parts: tuple["Recipe", ...]  # along the rows


@dataclass(frozen=True)
class Paired:
    """In every `span` rows, put row i of the second half right after row i of the first."""

    source: "Recipe"
    span: int


@dataclass(frozen=True)
class Packed:
    """One tensor of the layout in `kernels/packed.py`, with the inputs sorted by group."""

    source: "Recipe"
    part: str  # "words", "groups", or "order": the input that each sorted place takes
    group: int


type Recipe = Stored | Quantized | Constant | Repeated | Share | Places | Concatenated | Paired | Packed


class Block(NamedTuple):
    """A rectangle of a checkpoint's tensor, and the row of the result that each of its rows becomes."""

    source: Stored | Quantized
    first_row: int
    columns: slice
    places: np.ndarray


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns by which recipes see a tensor."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def leaves(recipe: Recipe) -> Iterator[Recipe]:
    """Shares count as leaves."""
    if isinstance(recipe, Concatenated):
        for part in recipe.parts:
            yield from leaves(part)
    elif isinstance(recipe, Paired | Packed):
        yield from leaves(recipe.source)
    else:
        yield recipe


def whole(leaf: Recipe) -> Recipe:
    return leaf.source if isinstance(leaf, Share) else leaf


def some_rows[Leaf: (Stored, Quantized)](leaf: Leaf, first: int, count: int) -> Leaf:
    return replace(leaf, rows=((leaf.rows or (0,))[0] + first, count))


def arrange(recipe: Recipe, rank: int, shape_of: Callable[[str], tuple[int, int]]) -> tuple[list[Block], int]:
    """The blocks that make up the result, and its number of rows."""
    if isinstance(recipe, Concatenated):
        blocks, count = [], 0
        for some, rows in (arrange(part, rank, shape_of) for part in recipe.parts):
            blocks += [each._replace(places=count + each.places) for each in some]
            count += rows
        return blocks, count
    if isinstance(recipe, Paired):
        (blocks, count), span, half = arrange(recipe.source, rank, shape_of), recipe.span, recipe.span // 2
        moved = [rows // span * span + rows % half * 2 + rows % span // half for *_, rows in blocks]
        return [each._replace(places=places) for each, places in zip(blocks, moved, strict=True)], count
    if isinstance(recipe, Share):
        ((block,), count), own = arrange(recipe.source, rank, shape_of), recipe.split.own(rank)
        if recipe.axis == 1:
            return [block._replace(columns=own)] if own.stop > own.start else [], count
        first_row, places = block.first_row + own.start, block.places[own] - own.start
        return [block._replace(first_row=first_row, places=places)], recipe.split.size
    if not isinstance(recipe, Stored | Quantized):
        raise TypeError(f"{recipe} is not made of a checkpoint's rows.")
    whole_count = shape_of(recipe.name)[recipe.transposed] if isinstance(recipe, Stored) else recipe.shape[0]
    first_row, count = recipe.rows or (0, whole_count)
    places = np.arange(count)
    if isinstance(recipe, Stored) and recipe.interleaved:
        places = places.reshape(-1, 2, recipe.interleaved // 2).transpose(0, 2, 1).ravel()
    return [Block(recipe, first_row, slice(None), places)], count
