"""How each of a program's fixed tensors is made from a checkpoint's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch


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


def make_tensor(recipe: Recipe, read: Callable[[Stored | Constant], torch.Tensor]) -> torch.Tensor:
    if isinstance(recipe, Concatenated):
        return torch.cat([make_tensor(part, read) for part in recipe.parts])
    if isinstance(recipe, Paired):
        rows = make_tensor(recipe.source, read)
        return rows.unflatten(0, (-1, 2, recipe.span // 2)).transpose(1, 2).reshape(rows.shape)
    return read(recipe)
