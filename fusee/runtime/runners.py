"""Choose the runner for one device."""

from collections.abc import Mapping

import torch

from fusee.config import Settings
from fusee.models.checkpoint import Checkpoint
from fusee.program.program import Program
from fusee.runtime.cpu_runner import CpuRunner
from fusee.runtime.media_store import Encoder
from fusee.runtime.runner import Runner


def make_runner(
    program: Program,
    checkpoint: Checkpoint,
    settings: Settings,
    encoder: Encoder | None,
    rank: int = 0,
    shared: Mapping[str, torch.Tensor] | None = None,
) -> Runner:
    if program.plan is None:
        return CpuRunner(program, checkpoint, settings, rank, encoder)
    from fusee.runtime.gpu_runner import GpuRunner

    return GpuRunner(program, program.plan, checkpoint, settings, rank, encoder, shared)
