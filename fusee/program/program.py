"""What the compiler hands to the runtime.

A step has a body, which runs on all its rows, and a tail, which turns some of those rows into tokens.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusee.inputs.media_items import MediaForm
from fusee.kernels.instructions import Bucket, Instruction, Kernel, Operation, Target
from fusee.kernels.kv_cache import LayerCache
from fusee.kernels.values import ANY, Value
from fusee.program.recipes import Recipe


class Statement(NamedTuple):
    output: Value
    operation: Operation


def plan_statements(statements: Iterable[Statement], bucket: Bucket) -> tuple[Instruction, ...]:
    return tuple(each for output, operation in statements for each in operation.plan(output, bucket))


class BodyBucket(NamedTuple):
    tokens: int
    decode_only: bool
    contexts: str = ""  # as in `Bucket`


class Binary(NamedTuple):
    """A built kernel."""

    name: str
    image: bytes  # a cubin
    threads: int
    shared_bytes: int


class Ending(NamedTuple):
    """A body from its last attention on. It writes no cache, so it can leave out the rows that nobody reads."""

    lengths: Mapping[BodyBucket, int]  # in instructions
    carried: tuple[Value, ...]  # the rows that it and the tail take over


@dataclass(frozen=True)
class Plan:
    """The statements as instructions for one GPU. Buckets are in ascending order."""

    target: Target
    bodies: Mapping[BodyBucket, tuple[Instruction, ...]]
    tails: Mapping[int, tuple[Instruction, ...]]  # by sampled rows
    ending: Ending | None
    scoring: tuple[Instruction, ...]  # for the most rows. A step that asks plans its own, with the same kernel.
    offsets: Mapping[str, int]  # of every activation and scratch buffer, in the arena
    arena_bytes: int
    binaries: Mapping[Kernel, Binary]
    tuned: Mapping[Hashable, Any]  # the measured tiles that it was planned with

    @property
    def instructions(self) -> Iterator[Instruction]:
        return itertools.chain(*self.bodies.values(), *self.tails.values(), self.scoring)


@dataclass(frozen=True)
class Program:
    body: tuple[Statement, ...]
    tail: tuple[Statement, ...]
    logits: Value  # fp32 [1, samples, vocabulary]
    weights: Mapping[Value, Recipe]
    constants: Mapping[str, torch.Tensor]
    caches: tuple[LayerCache, ...]  # one a layer
    max_model_len: int
    max_sequences: int
    max_tokens: int
    ranks: int  # each runs this same program, on its own share of the weights
    media: MediaForm | None = None  # the encoder's weights are among the others
    plan: Plan | None = None  # None for the CPU

    @property
    def storages(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(cache.storage for cache in self.caches))

    @property
    def windows(self) -> tuple[int | None, ...]:
        """What each KV group keeps: that many tokens, or all."""
        by_group = {cache.group: cache.window for cache in self.caches if not cache.cross}
        return tuple(by_group[group] for group in range(len(by_group)))

    @property
    def cross_groups(self) -> int:
        return max((cache.groups for cache in self.caches if cache.cross), default=0)

    @property
    def page_size(self) -> int:
        return self.caches[0].page.size

    @property
    def page_bytes(self) -> int:
        """A page number stands for one page in every storage."""
        return sum(storage.bytes({ANY: 1}) for storage in self.storages)

    @property
    def weight_holders(self) -> dict[Value, Value]:
        """For each weight, the one whose memory it uses. Tied weights are held once."""
        holders = {(recipe, weight.dtype): weight for weight, recipe in self.weights.items()}
        return {weight: holders[recipe, weight.dtype] for weight, recipe in self.weights.items()}

    @property
    def weight_bytes(self) -> int:
        return sum(weight.bytes({}) for weight in set(self.weight_holders.values()))
