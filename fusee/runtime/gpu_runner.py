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
from fusee.program.cubin_launcher import CubinLauncher
from fusee.program.plan_executor import Action, PlanExecutor
from fusee.program.program import BodyBucket, Plan, Program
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
        self._actions: dict[BodyBucket | int, list[Action]] = {}
        try:
            with torch.cuda.stream(self._stream):
                self._allocate(program, plan, settings)
                with filling_weights(program, checkpoint, self.tensors, rank):
                    self._media = encoder and MediaStore(program, self.tensors, encoder, rank)
                    self._executor.attach(self.tensors)
                    self._prepare(plan, graphs=not settings.enforce_eager)
            torch.cuda.empty_cache()
        except BaseException as error:
            self.close()
            if isinstance(error, torch.OutOfMemoryError):
                raise CapacityError(f"The GPU ran out of memory while the engine started: {summary(error)}") from None
            raise

    def run_body(self, inputs: Mapping[str, np.ndarray], page_copies: Copies, media: MediaWork | None) -> None:
        host_inputs, *turn = next(self._turns)
        (body, *tails), length = self._executor.pack(inputs, host_inputs.numpy())
        with torch.cuda.stream(self._stream):
            copy_pages(self.tensors, page_copies)
            if self._media and media:
                self._media.do(media)
            self._executor.inputs[:length].copy_(host_inputs[:length], non_blocking=True)
            self._run(body)
        self._begun: tuple[Any, ...] = tails, inputs[SAMPLE_ROWS.name].size, *turn

    def run_tail(
        self, edits: Sequence[RowEdit], masks: Masks | None, scoring: Scoring | None
    ) -> Callable[[], StepResult]:
        executor, (tails, samples, host_tokens, done) = self._executor, self._begun
        with torch.cuda.stream(self._stream):
            apply_edits(self.tensors, edits, masks)
            for tail in tails:
                self._run(tail)
            host_tokens.copy_(executor.sampled, non_blocking=True)
            scored: Sequence[Sequence[torch.Tensor]] = ()
            if scoring:
                given = executor.sampled[:samples], executor.logits[:samples], self._logits_of
                scored = score_step(scoring, *given, self.capacity.max_sequences)
                scored = [[each.to("cpu", non_blocking=True) for each in part] for part in scored]
            done.record(self._stream)

        def wait() -> StepResult:
            done.synchronize()
            return StepResult(host_tokens.numpy()[:samples], *([each.numpy() for each in part] for part in scored))

        return wait

    def drain(self) -> None:
        self._stream.synchronize()

    def close(self) -> None:
        try:
            self.drain()
        finally:
            self._actions.clear()
            self.graphs.close()
            self._launcher.close()
            self.tensors.clear()
            self._media = None
            vars(self).pop("_executor", None)
            release_blas_workspaces()
            torch.cuda.empty_cache()

    def _run(self, bucket: BodyBucket | int) -> None:
        for action in self._actions[bucket]:
            action()

    def _logits_of(self, rows: torch.Tensor) -> torch.Tensor:
        self._run(self._executor.aim_tail(rows))
        return self._executor.logits[: len(rows)]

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

    def _prepare(self, plan: Plan, graphs: bool) -> None:
        executor = self._executor
        torch.cuda.current_blas_handle()  # creating it is not allowed during a capture
        buckets: list[BodyBucket | int] = [*plan.bodies, *plan.tails]
        for bucket in reversed(buckets):  # large first, so that the small reuse their pool memory
            pieces = executor.pieces(bucket)
            eager = [action for piece in pieces for action in piece.actions]
            self._actions[bucket] = self.graphs.capture(pieces) if graphs else eager
        # The host fills one set of pinned buffers while the card works from the other.
        turns = [(_pinned_like(executor.inputs), _pinned_like(executor.sampled), torch.cuda.Event()) for _ in range(2)]
        self._turns = itertools.cycle(turns)
        self.drain()


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
