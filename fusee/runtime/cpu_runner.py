"""Run steps on the CPU, on the operations' references."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import psutil
import torch

from fusee.config import Settings
from fusee.kernels.score import Score
from fusee.kernels.values import SAMPLES, TOKENS
from fusee.models.checkpoint import Checkpoint
from fusee.program.program import Program
from fusee.program.reference_executor import ReferenceExecutor
from fusee.runtime.media_pages import MediaWork
from fusee.runtime.media_store import Encoder, MediaStore, media_bytes
from fusee.runtime.memory import check_model_fits, size_pool
from fusee.runtime.page_tables import Copies
from fusee.runtime.runner import StepResult, allocate_state, apply_edits, copy_pages, score_step, seat_bytes
from fusee.runtime.scores import Scoring
from fusee.runtime.shaping import Masks, RowEdit
from fusee.runtime.weights import allocate_weights, filling_weights

CPU = torch.device("cpu")
PREFERRED_POOL_BYTES = 4 * 2**30  # unlike a GPU's, this memory is shared with everything else on the machine
REMEDY = "Free some memory, use a 16-bit dtype, or lower max_num_batched_tokens."


class CpuRunner:
    on_gpu = False

    def __init__(
        self, program: Program, checkpoint: Checkpoint, settings: Settings, rank: int, encoder: Encoder | None
    ) -> None:
        sizes = {TOKENS: program.max_tokens, SAMPLES: program.max_sequences}
        working = 8 * max(output.bytes(sizes) for output, _ in program.body)  # references hold fp32 temporaries
        working += seat_bytes(program) + media_bytes(program)
        available = psutil.virtual_memory().available
        check_model_fits(program, working, available, REMEDY)
        usable = available - program.weight_bytes - working
        self.capacity = size_pool(program, settings, usable * 3 // 4, REMEDY, PREFERRED_POOL_BYTES)
        self.tensors = allocate_weights(program, CPU)
        with filling_weights(program, checkpoint, self.tensors, rank):
            self.tensors |= allocate_state(program, self.capacity.pages, CPU)
            self._media = encoder and MediaStore(program, self.tensors, encoder, rank)
        self._executor = ReferenceExecutor(program, self.tensors)

    def run_body(self, inputs: Mapping[str, np.ndarray], page_copies: Copies, media: MediaWork | None) -> None:
        copy_pages(self.tensors, page_copies)
        if self._media and media:
            self._media.do(media)
        self._begun = [self._executor.run_body(inputs)]

    def run_tail(
        self, edits: Sequence[RowEdit], masks: Masks | None, scoring: Scoring | None
    ) -> Callable[[], StepResult]:
        apply_edits(self.tensors, edits, masks)
        outcome = self._executor.run_tail(self._begun.pop())
        scored = score_step(scoring, outcome, self.capacity.max_sequences, Score.reference) if scoring else ()
        result = StepResult.of(outcome.tokens, scored)
        return lambda: result

    def drain(self) -> None:
        """A step has ended by the time `run_tail` returns."""

    def close(self) -> None:
        self._begun, self._media = [], None
        self.tensors.clear()
