"""Choose each token's experts, and sort those choices by expert.

Routes are fp32 [1, tokens, 2 * chosen]: a token's experts, and then the weight of each.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.instructions import Bucket, Instruction, launch, power_of_two
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.values import Operand, Step, Value


class Route(NamedTuple):
    """The likeliest experts under a softmax."""

    logits: Operand  # [1, tokens, experts]
    chosen: int
    normalizes: bool  # their weights to a sum of 1

    def reference(self, step: Step) -> torch.Tensor:
        weights, experts = step[self.logits].float().softmax(-1).topk(self.chosen)
        return torch.cat((experts.float(), weights / weights.sum(-1, keepdim=True) if self.normalizes else weights), -1)

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        count = self.logits.width
        shape = {"EXPERTS": count, "PADDED": power_of_two(count), "CHOSEN": self.chosen}
        grid, arguments = (output.rows(bucket.sizes),), (self.logits, output)
        return [launch(route, bucket, grid, arguments, 1, **shape, NORMALIZES=self.normalizes)]


@triton.jit
def route(
    logits, routes,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, CHOSEN: tl.constexpr, NORMALIZES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    row, experts = tl.program_id(0), tl.arange(0, PADDED)
    wait_for_inputs(PDL)
    scores = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores))
    # Integers in the order of the weights. Those of a padding row may be NaN, and still give real experts.
    keys = tl.where(experts < EXPERTS, weights.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    places = tl.full((PADDED,), -1, tl.int32)
    for place in tl.static_range(CHOSEN):
        is_best = experts == tl.min(tl.where(keys == tl.max(keys), experts, PADDED))
        keys, places = tl.where(is_best, -1, keys), tl.where(is_best, place, places)
    total = tl.sum(tl.where(places >= 0, weights, 0.0) if NORMALIZES else weights)
    tl.store(routes + row * (2 * CHOSEN) + places, experts.to(tl.float32), places >= 0)
    tl.store(routes + row * (2 * CHOSEN) + CHOSEN + places, weights / total, places >= 0)


@triton.jit
def route_of(routes, choices, CHOSEN: tl.constexpr):
    """The address of a choice's expert. Choices count through the tokens; the weight comes CHOSEN later."""
    return routes + choices // CHOSEN * (2 * CHOSEN) + choices % CHOSEN


@triton.jit
def sort_choices(routes, counts, order, count, CHOSEN: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Each program lists one expert's choices, after those of all earlier experts."""
    start_next_launch(PDL)
    expert, lanes = tl.program_id(0).to(tl.float32), tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    before = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        experts = tl.load(route_of(routes, first + lanes, CHOSEN), first + lanes < count, float("inf"))
        before += (experts < expert).to(tl.int32)
    start = tl.sum(before)
    end = start
    for first in range(0, count, BLOCK):
        experts = tl.load(route_of(routes, first + lanes, CHOSEN), first + lanes < count, float("inf"))
        own = (experts == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, first + lanes, own > 0)
        end += tl.sum(own)
    tl.store(counts + tl.program_id(0), end - start)
