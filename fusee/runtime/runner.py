"""What the engine asks of a device, and the parts that all devices share."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from fusee.kernels.step_inputs import LAST_SAMPLED
from fusee.kernels.values import ANY
from fusee.program.program import Program
from fusee.runtime.page_tables import Capacity

Scorer: TypeAlias = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]  # of (tokens, logits)


class StepResult(NamedTuple):
    tokens: np.ndarray  # [samples]
    scores: tuple[np.ndarray, ...]  # what the scorer gave


class Runner(Protocol):
    capacity: Capacity

    def launch(self, inputs: Mapping[str, np.ndarray], scorer: Scorer | None) -> Callable[[], StepResult]:
        """Start a step, and return a call that waits for it. At most two steps may be unwaited."""

    def drain(self) -> None:
        """Wait for whatever was launched."""

    def close(self) -> None:
        """Free everything. Safe to repeat."""


def allocate_state(program: Program, pages: int, device: torch.device) -> dict[str, torch.Tensor]:
    """The tensors that steps hand to each other. The cache is not cleared: no kernel reads an unwritten slot."""
    state = {
        storage.name: torch.empty(storage.sized({ANY: pages}), dtype=storage.dtype, device=device)
        for storage in program.storages
    }
    return state | {LAST_SAMPLED.name: torch.zeros(program.max_sequences, dtype=torch.int32, device=device)}
