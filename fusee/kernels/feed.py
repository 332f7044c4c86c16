"""Feed sampled tokens to the next step on the device, so that the host need not wait for them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.instructions import Bucket, Instruction, blocks, launch
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.step_inputs import LAST_SAMPLED
from fusee.kernels.values import TOKENS, Operand, Step, Value


class Feed(NamedTuple):
    """Replace each -1 - seat by that seat's last token. A failed sample (-1) is fed as token 0."""

    fed: Operand

    def reference(self, step: Step) -> torch.Tensor:
        fed = step[self.fed]
        return torch.where(fed < 0, step[LAST_SAMPLED][(-1 - fed).clamp(min=0)].clamp(min=0), fed)

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        count = bucket.sizes[TOKENS]
        return [launch(feed, bucket, (blocks(count, 128),), (self.fed, LAST_SAMPLED, output, count), BLOCK=128)]


@triton.jit
def feed(fed, last_sampled, output, count, BLOCK: tl.constexpr, PDL: tl.constexpr):
    start_next_launch(PDL)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(fed + rows, rows < count, 0)
    wait_for_inputs(PDL)
    sampled = tl.load(last_sampled - 1 - tokens, tokens < 0, 0)
    tl.store(output + rows, tl.maximum(tl.maximum(tokens, sampled), 0), rows < count)
