"""Run a program on its operations' PyTorch references. This is the CPU path, and the oracle for the kernels."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from fusee.kernels.step_inputs import POSITIONS, SAMPLE_ROWS, SAMPLED
from fusee.kernels.values import SAMPLES, TOKENS, Step, values_in
from fusee.program.program import Program, Statement


class Outcome(NamedTuple):
    tokens: torch.Tensor  # [samples]
    logits: torch.Tensor  # [samples, vocabulary]
    logits_of: Callable[[torch.Tensor], torch.Tensor]  # of any other rows of the step


class ReferenceExecutor:
    def __init__(self, program: Program, tensors: Mapping[str, torch.Tensor]) -> None:
        """`tensors` are those that outlive a step: the weights, the KV cache and the last sampled tokens."""
        self._program, self._tensors = program, tensors
        last_use = {value.name: index for index, each in enumerate(program.body) for value in values_in(each)}
        kept = set(values_in(program.tail))
        self._dead_after: list[list[str]] = [[] for _ in program.body]
        for output, _ in program.body:
            if output not in kept:
                self._dead_after[last_use[output.name]].append(output.name)

    @torch.inference_mode()
    def run_body(self, inputs: Mapping[str, np.ndarray]) -> Step:
        sizes = {TOKENS: inputs[POSITIONS.name].size, SAMPLES: inputs[SAMPLE_ROWS.name].size}
        step = Step({**self._tensors, **{name: torch.from_numpy(array) for name, array in inputs.items()}}, sizes)
        for statement, dead in zip(self._program.body, self._dead_after, strict=True):
            _execute(statement, step)
            for name in dead:
                del step.tensors[name]
        return step

    @torch.inference_mode()
    def run_tail(self, step: Step) -> Outcome:
        logits, logits_of = self._program.logits, functools.partial(self._logits_of, step)
        if not step.sizes[SAMPLES]:
            return Outcome(torch.empty(0, dtype=torch.int32), torch.empty(0, logits.width), logits_of)
        for statement in self._program.tail:
            _execute(statement, step)
        return Outcome(step[SAMPLED], step[logits][0], logits_of)

    @torch.inference_mode()
    def _logits_of(self, body: Step, rows: torch.Tensor) -> torch.Tensor:
        step = Step({**body.tensors, SAMPLE_ROWS.name: rows}, {**body.sizes, SAMPLES: len(rows)})
        for statement in self._program.tail:
            _execute(statement, step)
            if statement.output == self._program.logits:
                break
        return step[self._program.logits][0]


def _execute(statement: Statement, step: Step) -> None:
    step.tensors[statement.output.name] = statement.operation.reference(step).to(statement.output.dtype)
