"""How each of a program's fixed tensors is made from a checkpoint's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np


@dataclass(frozen=True)
class Stored:
    name: str  # in the checkpoint


@dataclass(frozen=True)
class Constant:
    name: str  # among the program's constants


@dataclass(frozen=True)
class Concatenated:
    parts: tuple["Recipe", ...]  # along the rows


@dataclass(frozen=True)
class Paired:
    """In every `span` rows, put row i of the second half right after row i of the first."""

    source: "Recipe"
    span: int


Recipe: TypeAlias = Stored | Constant | Concatenated | Paired


def arrange_rows(recipe: Recipe, count_rows: Callable[[str], int]) -> dict[str, np.ndarray]:
    """For each stored tensor in the recipe, the row of the result that each of its rows becomes."""
    if isinstance(recipe, Concatenated):
        places: dict[str, np.ndarray] = {}
        for part in recipe.parts:
            before = sum(map(len, places.values()))
            places |= {name: before + rows for name, rows in arrange_rows(part, count_rows).items()}
        return places
    if isinstance(recipe, Paired):
        span, half = recipe.span, recipe.span // 2
        source = arrange_rows(recipe.source, count_rows)
        return {name: rows // span * span + rows % half * 2 + rows % span // half for name, rows in source.items()}
    return {recipe.name: np.arange(count_rows(recipe.name))}
