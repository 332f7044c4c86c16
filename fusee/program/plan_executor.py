"""Give a plan its memory, and turn its instructions into calls."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from fusee.kernels.instructions import LONG, SHARED, Call, Instruction, Launch, Product
from fusee.kernels.step_inputs import POSITIONS, PREFILL_TILES, SAMPLE_ROWS, SAMPLE_SEATS, SAMPLED
from fusee.kernels.values import SAMPLES, TOKENS, Step, Value, values_in
from fusee.program.prefixes import PrefixFinder
from fusee.program.program import BodyBucket, Plan, Program
from fusee.program.step_layout import StepLayout

Action: TypeAlias = Callable[[], object]
Memory: TypeAlias = Mapping[str, torch.Tensor]  # bytes, from where each value starts
Launcher: TypeAlias = Callable[[Launch, Memory], Action]

LONG_CONTEXT = 2048


class Piece(NamedTuple):
    """A stretch of instructions that one CUDA graph can hold, or a stretch that none can."""

    actions: list[Action]
    capturable: bool


class PlanExecutor:
    def __init__(self, program: Program, plan: Plan, launcher: Launcher, device: torch.device) -> None:
        self._program, self._plan, self._launcher = program, plan, launcher
        self._layouts = {bucket: StepLayout(program, bucket) for bucket in plan.bodies}
        self._bodies = {only: [size for size, *kind in plan.bodies if kind == [only, ""]] for only in (True, False)}
        self._prefixes = PrefixFinder(program)
        self._tails = list(plan.tails)
        capacity = max(layout.capacity for layout in self._layouts.values())
        self.inputs = torch.zeros(capacity, dtype=torch.int32, device=device)
        arena = torch.zeros(plan.arena_bytes, dtype=torch.uint8, device=device)
        self._memory = {name: arena[offset:] for name, offset in plan.offsets.items()}
        most = {SAMPLES: program.max_sequences}
        self.sampled = _shaped(self._memory, SAMPLED, most)
        self.logits = _shaped(self._memory, program.logits, most)[0]

    def attach(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Add the tensors that outlive a step: the weights, the KV cache and the last sampled tokens."""
        self._memory |= {name: as_bytes(tensor) for name, tensor in tensors.items()}

    def pack(self, inputs: Mapping[str, np.ndarray], buffer: np.ndarray) -> tuple[list[BodyBucket | int], int]:
        """Lay a step out in a host buffer. Returns its body and, if it samples, its tail; and the length to copy."""
        decode_only, samples = inputs[PREFILL_TILES.name].size == 0, inputs[SAMPLE_ROWS.name].size
        sizes = self._bodies[decode_only]
        body = BodyBucket(sizes[bisect.bisect_left(sizes, inputs[POSITIONS.name].size)], decode_only)
        shared, long = (body._replace(contexts=each) for each in (SHARED, LONG))
        if shared in self._layouts and (prefixes := self._prefixes.find(inputs, body.tokens)):
            body, inputs = shared, {**inputs, **prefixes}
        elif long in self._layouts and inputs[POSITIONS.name].max() >= LONG_CONTEXT:
            body = long
        return [body, *([self._tail_for(samples)] if samples else [])], self._layouts[body].pack(inputs, buffer)

    def aim_tail(self, rows: torch.Tensor) -> int:
        """After a step, make the tail give the logits of other rows, and sample nothing. Returns the tail to run."""
        offsets, most = next(iter(self._layouts.values())).offsets, self._program.max_sequences
        self.inputs[offsets[SAMPLE_ROWS.name] :][: len(rows)].copy_(rows)
        self.inputs[offsets[SAMPLE_SEATS.name] :][:most].fill_(-1)
        return self._tail_for(len(rows))

    def _tail_for(self, samples: int) -> int:
        return self._tails[bisect.bisect_left(self._tails, samples)]

    def pieces(self, bucket: BodyBucket | int) -> list[Piece]:
        """The calls of a body, or of the tail for a number of samples."""
        if isinstance(bucket, BodyBucket):
            instructions, layout, sizes = self._plan.bodies[bucket], self._layouts[bucket], {TOKENS: bucket.tokens}
        else:  # a tail picks its rows from the body's result, which may be as long as a step can be
            instructions, layout = self._plan.tails[bucket], next(iter(self._layouts.values()))
            sizes = {TOKENS: self._program.max_tokens, SAMPLES: bucket}
        inputs = {name: as_bytes(self.inputs[start:]) for name, start in layout.offsets.items()}
        return bind(instructions, self._memory | inputs, sizes, self._launcher)


def bind(
    instructions: Iterable[Instruction], memory: Memory, sizes: Mapping[str, int], launcher: Launcher
) -> list[Piece]:
    def action(instruction: Instruction) -> Action:
        if isinstance(instruction, Launch):
            return launcher(instruction, memory)
        if isinstance(instruction, Product):
            source, weight, output = (_shaped(memory, value, sizes).flatten(0, -2) for value in instruction)
            return functools.partial(torch.mm, source, weight.T, out=output)
        tensors = {value.name: _shaped(memory, value, sizes) for value in values_in(instruction)}
        return lambda: tensors[instruction.output.name].copy_(instruction.operation.reference(Step(tensors, sizes)))

    return [Piece([action(each) for each in stretch], capturable) for capturable, stretch in stretches(instructions)]


def stretches(instructions: Iterable[Instruction]) -> Iterable[tuple[bool, Iterable[Instruction]]]:
    """Cut where a CUDA graph must end or can begin. Each stretch comes with whether one can hold it."""
    return itertools.groupby(instructions, lambda each: not isinstance(each, Call) or each.capturable)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _shaped(memory: Memory, value: Value, sizes: Mapping[str, int]) -> torch.Tensor:
    return memory[value.name][: value.bytes(sizes)].view(value.dtype).view(value.sized(sizes))
