"""A fused product as a PyTorch operator, for graphs that Inductor runs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusee.cache.codec import TABLE, decode, encode
from fusee.compiler.build import build_kernels
from fusee.kernels.instructions import SCRATCH, Bucket, Instruction, Kernel, Launch, Target
from fusee.kernels.linear import Linear
from fusee.kernels.values import Step, Value, values_in
from fusee.program.binding import as_bytes, bind
from fusee.program.program import Binary
from fusee.program.targets import find_target


def fused_product(
    linear: Linear, operands: list[Value], output: Value, tensors: Sequence[torch.Tensor]
) -> torch.Tensor:
    """The operation travels as text, so that Inductor's caches tell one product from another."""
    description = encode((linear, tuple(operands), output))[TABLE].decode()
    result: torch.Tensor = product(list(tensors), description)
    return result


@torch.library.custom_op("fusee::product", mutates_args=())
def product(tensors: list[torch.Tensor], description: str) -> torch.Tensor:
    linear, operands, output = _parsed(description)
    result = _result_like(tensors, description)
    if result.numel() == 0:
        return result
    named = {
        value.name: tensor.reshape(1, -1, value.width) if len(value.shape) == 3 else tensor
        for value, tensor in zip(operands, tensors, strict=True)
    }
    target = find_target(result.device) if result.is_cuda else None
    if target is None:
        return result.copy_(linear.reference(Step(named, {})).view(result.shape))
    rows = result.numel() // output.width
    instructions, sizes = _planned(description, rows, target)
    memory = {name: as_bytes(_aligned(tensor)) for name, tensor in {**named, output.name: result}.items()}
    for value in (each for each in values_in(instructions) if each.name.startswith(SCRATCH)):
        make = torch.zeros if value.dtype == torch.int32 else torch.empty  # arrival counters start at zero
        memory.setdefault(value.name, make(value.bytes({}), dtype=torch.uint8, device=result.device))
    with torch.cuda.device(result.device):
        launcher = _launcher(torch.cuda.current_stream())
        launcher.load({each.kernel: _binary(each.kernel, target) for each in instructions if isinstance(each, Launch)})
        for action in bind(instructions, memory, sizes, launcher)[0].actions:
            action()
    return result


@product.register_fake
def _result_like(tensors: list[torch.Tensor], description: str) -> torch.Tensor:
    linear, operands, output = _parsed(description)
    source = tensors[operands.index(linear.prologue.source)]
    return source.new_empty((*source.shape[:-1], output.width), dtype=output.dtype)


@functools.cache
def _parsed(description: str) -> Any:
    return decode(encode(None) | {TABLE: description.encode()})


@functools.lru_cache(maxsize=4096)
def _planned(description: str, rows: int, target: Target) -> tuple[list[Instruction], dict[str, int]]:
    linear, operands, output = _parsed(description)
    sizes = {size: rows for value in (*operands, output) for size in value.shape if isinstance(size, str)}
    return linear.plan(output, Bucket(_in_turn(target), sizes, rows)), sizes


@functools.cache
def _binary(kernel: Kernel, target: Target) -> Binary:
    return build_kernels([Launch(kernel, (), ())], target)[kernel]


@functools.cache
def _launcher(stream: torch.cuda.Stream) -> Any:
    from fusee.program.cubin_launcher import CubinLauncher

    return CubinLauncher(stream, dependent_launch=False)


def _in_turn(target: Target) -> Target:
    """Dependent launch reads weights early, which is wrong here: the kernel before may have just written them."""
    return dataclasses.replace(target, dependent_launch=False)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
