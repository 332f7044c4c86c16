"""Run GPU plans on the CPU, in Triton's interpreter."""

import contextlib
import dataclasses
import pkgutil

import torch
import triton.language as tl
from triton.runtime import interpreter

from fusee.compiler.build import triton_constants
from fusee.compiler.plan import plan_program
from fusee.kernels.instructions import Target
from fusee.kernels.step_inputs import SAMPLE_ROWS
from fusee.kernels.values import Value
from fusee.program.binding import uncaptured
from fusee.program.plan_executor import PlanExecutor
from fusee.program.reference_executor import Outcome
from fusee.runtime.cpu_runner import CPU, CpuRunner

H100 = Target("cuda", 90, 132, 232448, dependent_launch=True)
SMALL_CARD = dataclasses.replace(H100, multiprocessors=4, dependent_launch=False)  # each program costs milliseconds


def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 removed."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _binary_op(builder, left, right, operation, compute=interpreter.InterpreterBuilder.binary_op):
    """Triton gives a comparison its operands' type, so a scalar one is broadcast as integers, which 3.9 refuses."""
    result = compute(builder, left, right, operation)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter._patch_lang_tensor = _patch_tensor
interpreter.InterpreterBuilder.binary_op = _binary_op


def interpret(launch, memory):
    def bind(argument):
        if isinstance(argument, Value):
            return memory[argument.name].view(argument.dtype)
        return tuple(map(bind, argument)) if isinstance(argument, tuple) else argument

    function = pkgutil.resolve_name(launch.kernel.function)
    return lambda: function[launch.grid](*bind(launch.arguments), **triton_constants(launch.kernel))


class InterpretedPlan:
    """Stands in for the reference executor."""

    def __init__(self, program, tensors):
        self.executor = PlanExecutor(program, plan_program(program, SMALL_CARD), interpret, CPU)
        self.executor.prepare(tensors, uncaptured)

    def run_body(self, inputs):
        self.executor.run_body(inputs, [torch.empty_like(self.executor.inputs) for _ in range(2)])
        return inputs[SAMPLE_ROWS.name].size

    def run_tail(self, samples):
        executor = self.executor
        executor.run_tail(samples)
        return Outcome(executor.sampled[:samples].clone(), executor.logits[:samples].clone(), executor.logits_of)


class InterpretedCard(contextlib.nullcontext):
    """Stands in for a testbed's card. Its clock counts calls."""

    target, device, launcher = SMALL_CARD, CPU, staticmethod(interpret)

    def microseconds(self, actions, repeats=1):
        return float(len(actions))


def interpreted_runner(program, checkpoint, settings, encoder):
    runner = CpuRunner(program, checkpoint, settings, 0, encoder)
    runner._executor = InterpretedPlan(program, runner.tensors)
    poison_cache(runner)
    return runner


def poison_cache(runner):
    for name, tensor in runner.tensors.items():
        if name.startswith("cache_"):
            poison(tensor)


def poison(tensor):
    tensor.fill_(torch.nan)
    if tensor.is_cuda:
        torch.cuda.synchronize()  # the engine's stream does not wait for this one
