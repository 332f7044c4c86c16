"""Run steps on an NVIDIA GPU: one copy in, the body's and the tail's graphs, one copy out."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fusee.config import Settings
from fusee.errors import CapacityError, gibibytes, summary
from fusee.kernels.step_inputs import SAMPLE_ROWS
from fusee.models.checkpoint import Checkpoint
from fusee.program.binding import uncaptured
from fusee.program.cubin_launcher import CubinLauncher
from fusee.program.plan_executor import PlanExecutor
from fusee.program.program import Plan, Program
from fusee.program.reference_executor import Outcome
from fusee.runtime.graphs import GraphSet, release_blas_workspaces
from fusee.runtime.media_pages import MediaWork
from fusee.runtime.media_store import Encoder, MediaStore
from fusee.runtime.memory import check_model_fits, size_pool, step_bytes
from fusee.runtime.page_tables import Copies
from fusee.runtime.runner import StepResult, allocate_state, apply_edits, copy_pages, score_step
from fusee.runtime.scores import Scoring
from fusee.runtime.shaping import Masks, RowEdit
from fusee.runtime.weights import allocate_weights, filling_weights


class GpuRunner:
    on_gpu = True

    def __init__(
        self,
        program: Program,
        plan: Plan,
        checkpoint: Checkpoint,
        settings: Settings,
        rank: int,
        encoder: Encoder | None,
        shared: Mapping[str, torch.Tensor] | None,
    ) -> None:
        """`shared` are the tensors through which this rank reaches the others."""
        self._stream = torch.cuda.Stream()
        self._launcher = CubinLauncher(self._stream, plan.target.dependent_launch)
        self.graphs = GraphSet()
        self.tensors: dict[str, torch.Tensor] = dict(shared or {})
        try:
            with torch.cuda.stream(self._stream):
                self._allocate(program, plan, settings)
                with filling_weights(program, checkpoint, self.tensors, rank):
                    self._media = encoder and MediaStore(program, self.tensors, encoder, rank)
                    self._prepare(graphs=not settings.enforce_eager)
            torch.cuda.empty_cache()
        except BaseException as error:
            self.close()
            if isinstance(error, torch.OutOfMemoryError):
                raise CapacityError(f"The GPU ran out of memory while the engine started: {summary(error)}") from None
            raise

    def run_body(self, inputs: Mapping[str, np.ndarray], page_copies: Copies, media: MediaWork | None) -> None:
        staging, *turn = next(self._turns)
        with torch.cuda.stream(self._stream):
            copy_pages(self.tensors, page_copies)
            if self._media and media:
                self._media.do(media)
            self._executor.run_body(inputs, staging)
        self._begun: tuple[Any, ...] = inputs[SAMPLE_ROWS.name].size, *turn

    def run_tail(
        self, edits: Sequence[RowEdit], masks: Masks | None, scoring: Scoring | None
    ) -> Callable[[], StepResult]:
        executor, (samples, host_tokens, done) = self._executor, self._begun
        with torch.cuda.stream(self._stream):
            apply_edits(self.tensors, edits, masks)
            executor.run_tail(samples)
            host_tokens.copy_(executor.sampled, non_blocking=True)
            scored: list[torch.Tensor | None] = []
            if scoring:
                outcome = Outcome(executor.sampled[:samples], executor.logits[:samples], executor.logits_of)
                on_card = score_step(scoring, outcome, self.capacity.max_sequences, executor.score)
                scored = [each if each is None else each.to("cpu", non_blocking=True) for each in on_card]
            done.record(self._stream)

        def wait() -> StepResult:
            done.synchronize()
            return StepResult.of(host_tokens[:samples], scored)

        return wait

    def drain(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        try:
            self.drain()
        finally:
            vars(self).pop("_executor", None)
            self.graphs.close()
            self._launcher.close()
            self.tensors.clear()
            self._media = None
            release_blas_workspaces()
            torch.cuda.empty_cache()

    def _allocate(self, program: Program, plan: Plan, settings: Settings) -> None:
        device, share = self._stream.device, settings.gpu_memory_utilization
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        usable = min(free, int(share * total))
        remedy = f"The GPU has {gibibytes(free)} free of {gibibytes(total)}, and gpu_memory_utilization is {share}. "
        remedy += "Raise gpu_memory_utilization." if usable < free else "Free some of its memory."
        reserve = step_bytes(program, plan) - plan.arena_bytes
        lower = " A lower max_num_batched_tokens or max_num_seqs makes a step smaller."
        check_model_fits(program, plan.arena_bytes + reserve, usable, remedy + lower)

        self.tensors |= allocate_weights(program, device)
        self._executor = PlanExecutor(program, plan, self._launcher, device)
        self._launcher.load(plan.binaries)
        held = program.weight_bytes + plan.arena_bytes
        self.capacity = size_pool(program, settings, min(usable - held, torch.cuda.mem_get_info()[0]) - reserve, remedy)
        self.tensors |= allocate_state(program, self.capacity.pages, device)

    def _prepare(self, graphs: bool) -> None:
        executor = self._executor
        torch.cuda.current_blas_handle()  # creating it is not allowed during a capture
        executor.prepare(self.tensors, self.graphs.capture if graphs else uncaptured)
        # The host fills one set of pinned buffers while the card works from the other.
        turns = [
            ([_pinned_like(executor.inputs) for _ in range(2)], _pinned_like(executor.sampled), torch.cuda.Event())
            for _ in range(2)
        ]
        self._turns = itertools.cycle(turns)
        self.drain()


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
