"""Masks, biases, penalties, min-p, top-k and top-p, for the rows that ask for any.

Each of the last three keeps the tokens from some logit up. So the result is the adjusted logits and one cutoff,
which a bisection finds with no sort. Tokens that tie at the cutoff are all kept.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.instructions import Bucket, Instruction, launch, power_of_two
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.step_inputs import (
    SAMPLE_SEATS,
    SHAPING,
    TEMPERATURES,
    TOKEN_LIMIT,
    sample_masks,
    seat_biases,
    seat_counts,
    shaping_state,
)
from fusee.kernels.values import SAMPLES, Operand, Step, Value

EXTRA_COLUMNS = 4  # after a row's logits: its cutoff, and padding that keeps rows aligned
UNROLLED = tl.constexpr(8)  # blocks that are loaded together. One program reads a whole row, so it is bound by latency.


class ShapeLogits(NamedTuple):
    """Gives fp32 [samples, vocabulary + EXTRA_COLUMNS]. A row that asks for nothing is left unwritten."""

    logits: Operand  # fp32 [1, samples, vocabulary]

    def reference(self, step: Step) -> torch.Tensor:
        logits, limit = step[self.logits][0], int(step[TOKEN_LIMIT])
        width = logits.shape[1]
        result = logits.new_empty(len(logits), width + EXTRA_COLUMNS)
        for row in step[SHAPING][:, 0].nonzero().flatten().tolist():
            kind, biased, repetition, presence, frequency, *truncation = step[SHAPING][row].tolist()
            seat, scores = int(step[SAMPLE_SEATS][row]), logits[row, :limit]
            if kind > 1:
                bits = step[sample_masks(width)][row, :, None] >> torch.arange(32, dtype=torch.int32)
                scores = scores.where(bits.flatten()[:limit] & 1 == 1, -torch.inf)
            if biased:
                scores = scores + step[seat_biases(width)][seat, :limit]
            if (repetition, presence, frequency) != (1, 0, 0):
                counts = step[seat_counts(width)][seat, :limit]
                scores = scores.where(counts == 0, torch.where(scores > 0, scores / repetition, scores * repetition))
                scores = scores - frequency * (counts >> 1) - presence * (counts > 1)
            result[row, :limit], result[row, width] = (
                scores,
                _cutoff(scores, float(step[TEMPERATURES][row]), *truncation),
            )
        return result

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        width = self.logits.width
        state, block = shaping_state(width), min(max(power_of_two(width), 512), 4096)
        arguments = self.logits, SHAPING, TEMPERATURES, SAMPLE_SEATS, TOKEN_LIMIT, *state, output
        constants = {"VOCABULARY": width, "STRIDE": output.width, "BLOCK": block}
        return [launch(shape_logits, bucket, (bucket.sizes[SAMPLES],), arguments, block // 256, **constants)]


def _cutoff(scores: torch.Tensor, temperature: float, log_min_p: float, top_k: float, top_p: float) -> float:
    if temperature == 0 or not (top := scores.max()).isfinite():
        return -torch.inf
    cutoff = float(top + temperature * log_min_p)
    if 0 < top_k < len(scores):
        cutoff = max(cutoff, float(scores.topk(int(top_k), sorted=False).values.min()))
    if top_p < 1:
        # What lies under this bound has less than 1 - top_p of the mass, so it need not be sorted.
        kept = scores[scores >= cutoff]
        masses = ((kept - top).double() / temperature).exp()
        likely = masses >= (1 - top_p) * masses.sum() / len(kept)
        ordered, order = kept[likely].sort(descending=True)
        before = (masses[likely][order].cumsum(0) < top_p * masses.sum()).sum()
        cutoff = float(ordered[before.clamp(max=len(ordered) - 1)]) if len(ordered) else float(top)
    return cutoff


@triton.jit
def tally(some, at_least, top, temperature, BY_MASS: tl.constexpr):
    kept = some >= at_least
    measure = tl.where(kept, tl.exp((some - top) * (1.0 / temperature)) if BY_MASS else 1.0, 0.0)
    return measure, tl.where(kept, some, float("inf")), tl.where(kept, float("-inf"), some)


@triton.jit
def survey(scores, tops, at_least, top, temperature, COUNT: tl.constexpr, BY_MASS: tl.constexpr):
    """Of the logits from `at_least` up: their count or mass, and the least. And the greatest of the others.

    Those are the first COUNT of `scores`, or if that is 0, the block `tops`.
    """
    BLOCK: tl.constexpr = tops.shape[0]
    measure, least, greatest = tally(tl.where(COUNT > 0, float("-inf"), tops), at_least, top, temperature, BY_MASS)
    for first in tl.range(0, COUNT, BLOCK, loop_unroll_factor=UNROLLED):
        tokens = first + tl.arange(0, BLOCK)
        more = tally(tl.load(scores + tokens, tokens < COUNT, float("-inf")), at_least, top, temperature, BY_MASS)
        measure, least, greatest = measure + more[0], tl.minimum(least, more[1]), tl.maximum(greatest, more[2])
    return tl.sum(measure), tl.min(least), tl.max(greatest)


@triton.jit
def bisect(scores, tops, low, middle, top, temperature, need, COUNT: tl.constexpr, BY_MASS: tl.constexpr):
    """The greatest logit, from `low` up, at which those at or above it still measure `need`. Tries `middle` first."""
    high = top
    while low < high:  # each round moves one bound onto a logit, so it ends when one is left
        middle = tl.where((middle > low) & (middle < high), middle, high)
        measure, least, greatest = survey(scores, tops, middle, top, temperature, COUNT, BY_MASS)
        low, high = tl.where(measure >= need, least, low), tl.where(measure >= need, high, greatest)
        middle = 0.5 * low + 0.5 * high
    return low


@triton.jit
def raise_cutoff(scores, tops, low, top, temperature, need, COUNT: tl.constexpr, BY_MASS: tl.constexpr):
    """`tops` has each lane's greatest logit. Where few tokens are kept, the cutoff among those is mostly the answer."""
    halfway = 0.5 * low + 0.5 * top
    bound = bisect(scores, tops, low, halfway, top, temperature, need, 0, BY_MASS)
    just_above = bound + (tl.abs(bound) + 1.0) * 2.0**-22
    return bisect(
        scores, tops, bound, tl.where(bound > low, just_above, halfway), top, temperature, need, COUNT, BY_MASS
    )


@triton.jit
def shape_logits(
    logits, shaping, temperatures, seats, token_limit, biases, counts, masks, output,
    VOCABULARY: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    row = tl.program_id(0).to(tl.int64)
    asked, seat = shaping + 8 * row, tl.load(seats + row).to(tl.int64)
    active = (tl.load(asked) > 0) & (seat >= 0)
    wait_for_inputs(PDL)
    if active:
        repetition, presence, frequency = tl.load(asked + 2), tl.load(asked + 3), tl.load(asked + 4)
        biased, penalized = tl.load(asked + 1) > 0, (repetition != 1) | (presence != 0) | (frequency != 0)
        scores, limit, masked = output + row * STRIDE, tl.load(token_limit), tl.load(asked) > 1
        tops, bottoms = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), float("inf"), tl.float32)
        for first in range(0, VOCABULARY, BLOCK):
            tokens = first + tl.arange(0, BLOCK)
            inside = tokens < VOCABULARY
            some = tl.load(logits + row * VOCABULARY + tokens, inside, 0.0)
            if masked:
                words = tl.load(masks + row * ((VOCABULARY + 31) // 32) + tokens // 32, inside, 0)
                some = tl.where((words >> (tokens % 32)) & 1 == 1, some, float("-inf"))
            if biased:
                some += tl.load(biases + seat * VOCABULARY + tokens, inside, 0.0)
            if penalized:
                seen = tl.load(counts + seat * VOCABULARY + tokens, inside, 0)
                some = tl.where(seen == 0, some, tl.where(some > 0, some / repetition, some * repetition))
                some -= frequency * (seen >> 1) + tl.where(seen > 1, presence, 0.0)
            some = tl.where(tokens < limit, some, float("-inf"))
            tl.store(scores + tokens, some, inside)
            tops = tl.maximum(tops, tl.where(some < float("inf"), some, float("inf")))  # NaN counts as +inf
            bottoms = tl.minimum(bottoms, tl.where(some > float("-inf"), some, float("inf")))
        tl.debug_barrier()  # other threads read those stores below
        top, cutoff, temperature = tl.max(tops), tl.min(bottoms), tl.load(temperatures + row)
        if (temperature > 0) & (tl.abs(top) < float("inf")):
            cutoff = tl.maximum(cutoff, top + temperature * tl.load(asked + 5))
            top_k, top_p = tl.load(asked + 6), tl.load(asked + 7)
            if top_k > 0:
                cutoff = raise_cutoff(scores, tops, cutoff, top, temperature, top_k, VOCABULARY, False)
            if top_p < 1:
                mass, _, _ = survey(scores, tops, cutoff, top, temperature, VOCABULARY, True)
                cutoff = raise_cutoff(scores, tops, cutoff, top, temperature, top_p * mass, VOCABULARY, True)
        tl.store(scores + VOCABULARY, cutoff)
