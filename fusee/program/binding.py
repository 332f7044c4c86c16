"""Turn instructions into calls on given memory."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch

from fusee.kernels.instructions import Call, Instruction, Launch, Product
from fusee.kernels.values import Step, Value, values_in

type Action = Callable[[], object]
type Memory = Mapping[str, torch.Tensor]  # bytes, from where each value starts
type Launcher = Callable[[Launch, Memory], Action]


class Piece(NamedTuple):
    """A stretch of instructions that one CUDA graph can hold, or a stretch that none can."""

    actions: list[Action]
    capturable: bool


def bind(
    instructions: Iterable[Instruction], memory: Memory, sizes: Mapping[str, int], launcher: Launcher
) -> list[Piece]:
    def action(instruction: Instruction) -> Action:
        if isinstance(instruction, Launch):
            return launcher(instruction, memory)
        if isinstance(instruction, Product):
            source, weight, output = (shaped(memory, value, sizes).flatten(0, -2) for value in instruction)
            return functools.partial(torch.mm, source, weight.T, out=output)
        tensors = {value.name: shaped(memory, value, sizes) for value in values_in(instruction)}
        return lambda: tensors[instruction.output.name].copy_(instruction.operation.reference(Step(tensors, sizes)))

    return [Piece([action(each) for each in stretch], capturable) for capturable, stretch in stretches(instructions)]


def uncaptured(pieces: Iterable[Piece]) -> list[Action]:
    return [action for piece in pieces for action in piece.actions]


def stretches(instructions: Iterable[Instruction]) -> Iterable[tuple[bool, Iterable[Instruction]]]:
    """Cut where a CUDA graph must end or can begin. Each stretch comes with whether one can hold it."""
    return itertools.groupby(instructions, lambda each: not isinstance(each, Call) or each.capturable)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def shaped(memory: Memory, value: Value, sizes: Mapping[str, int]) -> torch.Tensor:
    return memory[value.name][: value.bytes(sizes)].view(value.dtype).view(value.sized(sizes))
