"""Named tensors with symbolic shapes, and the step that binds them to real tensors."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

# The sizes that a program leaves open.
TOKENS = "tokens"  # rows computed in a step, over all its requests
SAMPLES = "samples"  # the rows among those that yield a token
ANY = "any"  # whatever the runtime allocates

type Operand = Any  # an FX node while passes run, a Value afterwards


@dataclass(frozen=True)
class Value:
    """A contiguous tensor of the program. Kernels see it as [rows, width]."""

    name: str
    shape: tuple[int | str, ...]
    dtype: torch.dtype

    @property
    def width(self) -> int:
        return int(self.shape[-1])

    def sized(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def rows(self, sizes: Mapping[str, int]) -> int:
        return math.prod(self.sized(sizes)[:-1])

    def bytes(self, sizes: Mapping[str, int]) -> int:
        return math.prod(self.sized(sizes)) * self.dtype.itemsize


@dataclass
class Step:
    """What a reference sees: the tensors by name, and a memo for work that all layers share."""

    tensors: dict[str, torch.Tensor]
    sizes: Mapping[str, int]
    memo: dict[Hashable, Any] = field(default_factory=dict)

    def __getitem__(self, value: Value) -> torch.Tensor:
        return self.tensors[value.name]

    def once[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self.memo:
            self.memo[key] = compute()
        result: Result = self.memo[key]
        return result


def values_in(tree: object) -> Iterator[Value]:
    """Every Value in nested tuples and lists, in order."""
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, tuple | list):
        for branch in tree:
            yield from values_in(branch)
