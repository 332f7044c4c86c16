"""Run a program on its operations' PyTorch references. This is the CPU path, and the oracle for the kernels."""

from collections.abc import Mapping

import numpy as np
import torch

from fusee.kernels.step_inputs import POSITIONS, SAMPLE_ROWS, SAMPLED
from fusee.kernels.values import SAMPLES, TOKENS, Step, values_in
from fusee.program.program import Program


class ReferenceExecutor:
    def __init__(self, program: Program, tensors: Mapping[str, torch.Tensor]) -> None:
        """`tensors` are those that outlive a step: the weights, the KV cache and the last sampled tokens."""
        self._program, self._tensors = program, tensors
        self._statements = program.body + program.tail
        last_use = {value.name: index for index, each in enumerate(self._statements) for value in values_in(each)}
        self._dead_after: list[list[str]] = [[] for _ in self._statements]
        for output, _ in self._statements:
            if output not in (program.logits, SAMPLED):
                self._dead_after[last_use[output.name]].append(output.name)

    @torch.inference_mode()
    def run(self, inputs: Mapping[str, np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
        """The sampled tokens [samples] and their logits [samples, vocabulary]."""
        sizes = {TOKENS: inputs[POSITIONS.name].size, SAMPLES: inputs[SAMPLE_ROWS.name].size}
        tensors = {**self._tensors, **{name: torch.from_numpy(array) for name, array in inputs.items()}}
        step = Step(tensors, sizes)
        statements = self._statements if sizes[SAMPLES] else self._program.body
        for (output, operation), dead in zip(statements, self._dead_after, strict=False):
            tensors[output.name] = operation.reference(step).to(output.dtype)
            for name in dead:
                del tensors[name]
        if not sizes[SAMPLES]:
            return torch.empty(0, dtype=torch.int32), torch.empty(0, self._program.logits.width)
        return step[SAMPLED], step[self._program.logits][0]
