"""Greedy and temperature sampling as one arg-max: of logit - temperature * log(E), with E exponential noise.

The noise is a hash of the row's key and the token id, so a request draws the same whatever shares its batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.instructions import Bucket, Instruction, blocks, launch, power_of_two, scratch
from fusee.kernels.ordering import arrival_counters, arrives_last, start_next_launch, wait_for_inputs
from fusee.kernels.step_inputs import (
    LAST_SAMPLED,
    NOISE_KEYS,
    SAMPLE_SEATS,
    SHAPING,
    TEMPERATURES,
    TOKEN_LIMIT,
    seat_counts,
)
from fusee.kernels.values import SAMPLES, Operand, Step, Value


class Sample(NamedTuple):
    """Gives a token a row, and notes it under the row's seat. Gives -1 if a logit is NaN or +inf, or all are -inf."""

    logits: Operand  # fp32 [1, samples, vocabulary]
    shaped: Operand  # from ShapeLogits, for the rows that asked for it

    def reference(self, step: Step) -> torch.Tensor:
        width, limit, seats = self.logits.width, int(step[TOKEN_LIMIT]), step[SAMPLE_SEATS]
        scores, is_shaped = step[self.logits][0, :, :limit], step[SHAPING][:, 0] > 0
        if is_shaped.any():
            shaped, cutoffs = step[self.shaped][:, :limit], step[self.shaped][:, width, None]
            scores = shaped.masked_fill(shaped < cutoffs, -torch.inf).where(is_shaped[:, None], scores)
        best, tokens = scores.max(-1)
        for row in step[TEMPERATURES].nonzero().flatten().tolist():
            noise = _log_exponential(limit, *step[NOISE_KEYS][row].tolist())
            tokens[row] = (scores[row] - step[TEMPERATURES][row] * noise).argmax()
        counted = is_shaped & best.isfinite()
        step[seat_counts(width)][seats[counted], tokens[counted]] += 2
        tokens = torch.where(best.isfinite(), tokens, -1).int()
        step[LAST_SAMPLED][seats] = tokens
        return tokens

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        rows, vocabulary = bucket.sizes[SAMPLES], self.logits.width
        block = min(power_of_two(vocabulary), 4096)
        chunks = blocks(vocabulary, block)
        scores, tokens = scratch("parts", (rows, chunks), torch.float32), scratch("tokens", (rows, chunks), torch.int32)
        asked, results = (
            (TEMPERATURES, NOISE_KEYS, SAMPLE_SEATS, SHAPING, TOKEN_LIMIT),
            (output, LAST_SAMPLED, seat_counts(vocabulary)),
        )
        arguments = self.logits, self.shaped, asked, scores, tokens, arrival_counters(rows), results
        constants = {
            "VOCABULARY": vocabulary,
            "STRIDE": self.shaped.width,
            "BLOCK": block,
            "CHUNKS": power_of_two(chunks),
        }
        return [launch(sample, bucket, (chunks, rows), arguments, 4, **constants)]


def _log_exponential(count: int, first_key: int, second_key: int) -> torch.Tensor:
    bits = torch.arange(count)
    for key in (first_key, second_key):
        bits = (bits + key) & 0xFFFFFFFF
        bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
        bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
        bits ^= bits >> 16
    return (-torch.log1p(-(bits.double() + 0.5) * 2.0**-32)).log().float()


@triton.jit
def scramble(bits):
    """MurmurHash3's finaliser, a bijection on 32 bits."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def log_exponential(tokens, keys):
    bits = scramble(tokens.to(tl.uint32) + tl.load(keys).to(tl.uint32, bitcast=True))
    bits = scramble(bits + tl.load(keys + 1).to(tl.uint32, bitcast=True))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # Small draws are the ones that win, and 1 - uniform would round them away: use the series there.
    series = uniform * (1.0 + uniform * (0.5 + uniform / 3.0))
    return tl.log(tl.where(uniform < 0.015625, series, -tl.log(1.0 - uniform)))


@triton.jit
def best_of(scores, tokens):
    """The top score, and the lowest token that has it."""
    top = tl.max(scores)
    return top, tl.min(tl.where(scores == top, tokens, 2147483647))


@triton.jit
def sample(
    logits, shaped, asked, chunk_scores, chunk_tokens, arrivals, results,
    VOCABULARY: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    temperatures, noise_keys, seats, shaping, token_limit = asked
    output, last_sampled, counts = results
    chunk, row, chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    tokens = chunk * BLOCK + tl.arange(0, BLOCK)
    temperature, seat, limit = tl.load(temperatures + row), tl.load(seats + row), tl.load(token_limit)
    is_shaped = tl.load(shaping + 8 * row) > 0
    noise = tl.zeros((BLOCK,), tl.float32)
    if temperature > 0:
        noise = temperature * log_exponential(tokens, noise_keys + 2 * row)
    wait_for_inputs(PDL)
    if seat >= 0:
        if is_shaped:
            scores = tl.load(shaped + row.to(tl.int64) * STRIDE + tokens, tokens < VOCABULARY, 0.0)
            scores = tl.where(scores < tl.load(shaped + row.to(tl.int64) * STRIDE + VOCABULARY), float("-inf"), scores)
        else:
            scores = tl.load(logits + row.to(tl.int64) * VOCABULARY + tokens, tokens < VOCABULARY, 0.0)
        scores = tl.where(tokens < limit, scores, float("-inf"))
        sound = scores < float("inf")
        top, token = best_of(tl.where(sound, scores - noise, float("inf")), tl.where(sound, tokens, -1))
        tl.store(chunk_scores + row * chunks + chunk, top)
        tl.store(chunk_tokens + row * chunks + chunk, token)
        if arrives_last(arrivals + row, chunks):
            each = tl.arange(0, CHUNKS)
            tops = tl.load(chunk_scores + row * chunks + each, each < chunks, float("-inf"), cache_modifier=".cg")
            winners = tl.load(chunk_tokens + row * chunks + each, each < chunks, 0, cache_modifier=".cg")
            best, winner = best_of(tops, winners)
            winner = tl.where(best > float("-inf"), winner, -1)
            if is_shaped & (winner >= 0):
                tl.atomic_add(counts + seat.to(tl.int64) * VOCABULARY + winner, 2)
            tl.store(output + row, winner)
            tl.store(last_sampled + seat, winner)
