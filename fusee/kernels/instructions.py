"""What an operation's `plan` is given, and the instructions that it returns."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from fusee.kernels.values import Step, Value

SCRATCH = "scratch_"
# Decode buckets come in up to three kinds, by their requests' contexts: ordinary, long, or with prefixes in common.
LONG, SHARED = "long", "shared"


@dataclass(frozen=True)
class Target:
    """The GPU that kernels are built for."""

    backend: str  # "cuda" or "hip"
    architecture: int | str  # 90, "gfx942"
    multiprocessors: int
    shared_bytes: int  # the most that one block may use
    dependent_launch: bool  # programmatic dependent launch (PDL), from sm_90 on

    @property
    def warp_size(self) -> int:
        return 64 if self.backend == "hip" else 32


@dataclass(frozen=True)
class Bucket:
    """One padded batch size on one target."""

    target: Target
    sizes: Mapping[str, int]
    max_sequences: int
    decode_only: bool = False  # every request has one row
    tuned: Mapping[Hashable, Any] = field(default_factory=dict)  # measured tiles, which replace the rule's
    contexts: str = ""


class Choice(NamedTuple):
    """The tiles among which an operation picks in a bucket. The rule's choice comes first."""

    key: Hashable  # equal wherever the same tile should be best
    tiles: tuple[Any, ...]

    def tile(self, bucket: Bucket) -> Any:
        return bucket.tuned.get(self.key, self.tiles[0])


class Kernel(NamedTuple):
    """All that decides a binary. Launches with equal kernels share one, over layers and buckets."""

    function: str  # "module:name"
    types: tuple[Any, ...]  # of the run-time arguments, nested like them: a pointer's dtype, or None for an int
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # Values, ints, and tuples of those


class Product(NamedTuple):
    """`output = source @ weight.T` through the vendor's BLAS."""

    source: Value
    weight: Value
    output: Value


class Call(NamedTuple):
    """An operation with no kernel: its reference runs on the device, and the result is copied to `output`."""

    operation: "Operation"
    output: Value
    capturable: bool = True


type Instruction = Launch | Product | Call


class Operation(Protocol):
    def reference(self, step: Step) -> torch.Tensor:
        """The result in plain PyTorch. The caller casts it to the output's dtype."""

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        """The instructions that write the same result to `output`."""


def launch(
    function: Any,
    bucket: Bucket,
    grid: tuple[int, ...],
    arguments: tuple[Any, ...],
    warps: int = 4,
    stages: int = 1,
    **constants: Any,
) -> Launch:
    """Describe a launch of a Triton function, whose last parameter is the constant `PDL`."""
    constants["PDL"] = bucket.target.dependent_launch
    name = f"{function.fn.__module__}:{function.fn.__name__}"
    return Launch(Kernel(name, _types(arguments), tuple(constants.items()), warps, stages), grid, arguments)


def scratch(role: str, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    """Memory that lives within one operation. Each role has one buffer, as large as its largest use."""
    return Value(SCRATCH + role, shape, dtype)


def power_of_two(size: int) -> int:
    """The least power of two that holds `size`."""
    return 1 << (size - 1).bit_length()


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def _types(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(_types, argument))
    return argument.dtype if isinstance(argument, Value) else None
