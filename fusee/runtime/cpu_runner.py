"""Run steps on the CPU, on the operations' references."""

from collections.abc import Callable, Mapping

import numpy as np
import psutil
import torch

from fusee.config import Settings
from fusee.kernels.values import SAMPLES, TOKENS
from fusee.models.checkpoint import Checkpoint
from fusee.program.program import Program
from fusee.program.reference_executor import ReferenceExecutor
from fusee.runtime.memory import check_model_fits, size_pool
from fusee.runtime.runner import Scorer, StepResult, allocate_state
from fusee.runtime.weights import allocate_weights, filling_weights

CPU = torch.device("cpu")
PREFERRED_POOL_BYTES = 4 * 2**30  # unlike a GPU's, this memory is shared with everything else on the machine
REMEDY = "Free some memory, use a 16-bit dtype, or lower max_num_batched_tokens."


class CpuRunner:
    def __init__(self, program: Program, checkpoint: Checkpoint, settings: Settings) -> None:
        sizes = {TOKENS: program.max_tokens, SAMPLES: program.max_sequences}
        working = 8 * max(output.bytes(sizes) for output, _ in program.body)  # references hold fp32 temporaries
        available = psutil.virtual_memory().available
        check_model_fits(program, working, available, REMEDY)
        usable = available - program.weight_bytes - working
        self.capacity = size_pool(program, settings, usable * 3 // 4, REMEDY, PREFERRED_POOL_BYTES)
        self.tensors = allocate_weights(program, CPU)
        with filling_weights(program, checkpoint, self.tensors):
            self.tensors |= allocate_state(program, self.capacity.pages, CPU)
        self._executor = ReferenceExecutor(program, self.tensors)

    def launch(self, inputs: Mapping[str, np.ndarray], scorer: Scorer | None) -> Callable[[], StepResult]:
        tokens, logits = self._executor.run(inputs)
        result = StepResult(tokens.numpy(), tuple(each.numpy() for each in scorer(tokens, logits)) if scorer else ())
        return lambda: result

    def drain(self) -> None:
        """A step has ended by the time `launch` returns."""

    def close(self) -> None:
        self.tensors.clear()
