"""One statement at one step's size, done by fusee and by its peers."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from fusee.bench.floors import work_of
from fusee.bench.naming import describe
from fusee.bench.programs import bucket_for
from fusee.errors import EngineError
from fusee.kernels.attention import Attention
from fusee.kernels.experts import Experts
from fusee.kernels.feed import Feed
from fusee.kernels.linear import Linear
from fusee.kernels.sample import Sample
from fusee.kernels.shape_logits import ShapeLogits
from fusee.kernels.values import Step
from fusee.program.binding import Action
from fusee.program.program import Program, Statement
from fusee.program.testbed import Card, Testbed

PEERS = ("eager", "inductor", "library")
ROTATED_BYTES = 2**28  # a case cycles through copies of its operands, so that they come from memory and not from L2
MOST_COPIES = 48
LARGEST_ERROR = 0.02  # relative L2 against the reference: a few roundings to bfloat16


class Case:
    def __init__(self, statement: Statement, testbed: Testbed) -> None:
        self.statement, self.testbed = statement, testbed
        self.instructions = statement.operation.plan(statement.output, testbed.bucket)
        self.name, self.work = describe(statement), work_of(statement, testbed)
        self.count = int(min(max(ROTATED_BYTES // self.work.bytes, 1), MOST_COPIES))

    @functools.cached_property
    def copies(self) -> list[dict[str, torch.Tensor]]:
        tensors = self.testbed.tensors([self.statement, self.instructions, self.testbed.step_inputs])
        small = {name for name, each in tensors.items() if each.nbytes <= 4 * self.work.bytes}  # not a whole table
        return [tensors] + [tensors | {name: tensors[name].clone() for name in small} for _ in range(self.count - 1)]

    def check(self) -> float:
        """The kernels' error against the reference. A wrong kernel is not timed."""
        (output, operation), tensors = self.statement, self.copies[0]
        with self.testbed.card.device:
            expected = operation.reference(self._step(tensors)).double()
        tensors[output.name].fill_(-1)
        for action in self.testbed.actions(self.instructions, tensors):
            action()
        error = float((tensors[output.name] - expected).norm() / expected.norm().clamp(min=1e-30))
        if not error <= (LARGEST_ERROR if output.dtype.is_floating_point else 0):
            raise EngineError(f"{self.name} differs from its reference by {error:.2g}.")
        return error

    def actions(self, implementation: str) -> list[Action]:
        """`count` runs by "fusee" or one of PEERS. Empty if that peer has no such operation."""
        if implementation == "fusee":
            return [action for tensors in self.copies for action in self.testbed.actions(self.instructions, tensors)]
        function, arguments = self._library() if implementation == "library" else self._eager()
        if function and implementation == "inductor":
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False)
        return [functools.partial(function, *each) for each in arguments] if function else []

    def _eager(self) -> tuple[Any, list[tuple[Any, ...]]]:
        output, operation = self.statement
        if isinstance(operation, Attention):
            return _plain_attention, self._heads(operation)
        if isinstance(operation, Experts):  # its reference reads the routes on the host, which no graph can
            return None, []
        if isinstance(operation, Sample):
            return (lambda logits: logits.argmax(-1)), [(each[operation.logits.name],) for each in self.copies]
        return (lambda each: operation.reference(self._step(each)).to(output.dtype)), [(each,) for each in self.copies]

    def _library(self) -> tuple[Any, list[tuple[Any, ...]]]:
        """cuBLAS's bare product, with none of the work fused around it; or SDPA."""
        operation = self.statement.operation
        if isinstance(operation, Attention):
            causal = self.testbed.prefill
            attend = functools.partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
            return attend, self._heads(operation)
        if isinstance(operation, Linear) and not operation.packing:
            weights = [each[operation.weight.name] for each in self.copies]
            rows = weights[0].new_empty(self.statement.output.rows(self.testbed.bucket.sizes), weights[0].shape[1])
            return functional.linear, [(rows.normal_(), weight) for weight in weights]
        return None, []

    def _heads(self, attention: Attention) -> list[tuple[Any, ...]]:
        """Peers get contiguous keys and values, which spares them the paging."""
        testbed, page = self.testbed, attention.cache.page
        queries = self.copies[0][attention.queries.name]
        queries = queries.view(testbed.requests, -1, attention.queries.width // page.head_size, page.head_size)
        length = testbed.context if testbed.prefill else min(testbed.context, attention.cache.window or testbed.context)
        shape = 2, testbed.requests, page.heads, length, page.head_size
        return [(queries.transpose(1, 2), *queries.new_empty(shape).normal_()) for _ in range(self.count)]

    def _step(self, tensors: Mapping[str, torch.Tensor]) -> Step:
        return Step(dict(tensors), self.testbed.bucket.sizes)


def cases(program: Program, card: Card, rows: int, context: int, prefill: bool) -> Iterator[Case]:
    """One for each distinct operation, in the bucket that holds `rows`."""
    bucket, seen = bucket_for(program, rows, prefill), set()
    testbed = Testbed(program, card, bucket.tokens, context, prefill)
    for statement in program.body + program.tail:
        if describe(statement) not in seen and not isinstance(statement.operation, Feed | ShapeLogits):
            seen.add(describe(statement))
            yield Case(statement, testbed)


def _plain_attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    grouped = queries.unflatten(1, (keys.shape[1], -1))  # [requests, key heads, heads that share them, rows, size]
    scores = (grouped.flatten(2, 3) @ keys.mT).unflatten(2, grouped.shape[2:4]) * keys.shape[-1] ** -0.5
    if queries.shape[2] > 1:
        scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
    return scores.softmax(-1).flatten(2, 3) @ values
