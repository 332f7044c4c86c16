"""Log-probabilities in one pass over the logits: of a given token in each row, and of the likeliest ones.

The likeliest lie in the blocks with the greatest maxima, so only those blocks are read again.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.instructions import Bucket, Call, Instruction, blocks, launch, power_of_two, scratch
from fusee.kernels.ordering import arrival_counters, arrives_last, start_next_launch, wait_for_inputs
from fusee.kernels.sample import best_of
from fusee.kernels.values import SAMPLES, Step, Value

BLOCK, CHUNK = tl.constexpr(128), tl.constexpr(32)  # tokens in a block, and blocks that a program reads
MOST_LAUNCHED = 64  # of the likeliest. The kernel finds them one by one.
SCORED_TOKENS = Value("scored_tokens", (SAMPLES,), torch.int32)


class Score(NamedTuple):
    """An int32 row has the given token's rank, then pairs of a token and its value's fp32 bits, the given one first."""

    logits: Value  # fp32 [1, samples, vocabulary]
    top: int = 0
    limit: int = 0  # ids from here on are padding
    normalize: bool = True
    tokens: Value = SCORED_TOKENS

    @property
    def output(self) -> Value:
        return Value("scores", (SAMPLES, 3 + 2 * self.top), torch.int32)

    def reference(self, step: Step) -> torch.Tensor:
        logits, given = step[self.logits][0], step[self.tokens].clamp(min=0).long()[:, None]
        values = logits.log_softmax(-1) if self.normalize else logits
        tokens = torch.cat((given, values[:, : max(self.limit, self.top)].topk(self.top).indices), -1)
        last = values.shape[1] - 1  # an image's token may lie past it
        chosen = values.gather(-1, tokens.clamp(max=last)).masked_fill_(tokens > last, -torch.inf)
        ranks = 1 + (values[:, : self.limit] > chosen[:, :1]).sum(-1, keepdim=True, dtype=torch.int32)
        return torch.cat((ranks, torch.stack((tokens.int(), chosen.view(torch.int32)), -1).flatten(1)), -1)

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        if self.top > MOST_LAUNCHED:
            return [Call(self, output)]
        rows, vocabulary = bucket.sizes[SAMPLES], self.logits.width
        chunks = blocks(vocabulary, BLOCK.value * CHUNK.value)
        parts = scratch("parts", (rows, chunks * (CHUNK.value + 3)), torch.float32), arrival_counters(rows)
        arguments = self.logits, self.tokens, parts, output, self.top, self.limit, int(self.normalize)
        return [launch(score, bucket, (chunks, rows), arguments, VOCABULARY=vocabulary, CHUNKS=power_of_two(chunks))]


@triton.jit
def score(
    logits, given, parts, output, top, limit, normalize,
    VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    chunk, row, chunks = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    logits, output, among = logits + row * VOCABULARY, output + row * (3 + 2 * top), tl.maximum(limit, top)
    maxima = parts[0] + row * chunks * (CHUNK + 3)  # of each block
    sums = maxima + chunks * CHUNK  # of each chunk: its peak, its mass, and how many beat the given token
    numbers = chunk * CHUNK + tl.arange(0, CHUNK)
    tokens = numbers[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(PDL)
    tile, token = tl.load(logits + tokens, tokens < VOCABULARY, float("-inf")), tl.maximum(tl.load(given + row), 0)
    own, peak = tl.load(logits + token, token < VOCABULARY, float("-inf")), tl.maximum(tl.max(tile), -1e30)
    tl.store(maxima + numbers, tl.max(tl.where(tokens < among, tile, float("-inf")), 1))
    tl.store(sums + 3 * chunk, peak)
    tl.store(sums + 3 * chunk + 1, tl.sum(tl.exp(tile - peak)))
    tl.store(sums + 3 * chunk + 2, tl.sum(((tile > own) & (tokens < limit)).to(tl.float32)))
    if arrives_last(parts[1] + row, chunks):
        each = tl.arange(0, CHUNKS)
        peaks = tl.load(sums + 3 * each, each < chunks, float("-inf"), cache_modifier=".cg")
        masses = tl.load(sums + 3 * each + 1, each < chunks, 0.0, cache_modifier=".cg")
        better = tl.load(sums + 3 * each + 2, each < chunks, 0.0, cache_modifier=".cg")
        highest = tl.where(normalize > 0, tl.max(peaks), 0.0)
        total = tl.where(normalize > 0, tl.log(tl.sum(masses * tl.exp(peaks - tl.max(peaks)))), 0.0)
        tl.store(output, 1 + tl.sum(better).to(tl.int32))
        store_pair(output + 1, token, own - highest - total)
        every = tl.arange(0, CHUNKS * CHUNK)
        left = tl.load(maxima + every, every < chunks * CHUNK, float("-inf"), cache_modifier=".cg")
        last_value, last_token = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
        for place in range(top):  # by falling value, and then by rising token
            value, block = best_of(left, every)
            near = tl.minimum(block, chunks * CHUNK) * BLOCK + tl.arange(0, BLOCK)  # NaN gives no block
            some = tl.load(logits + near, near < among, float("-inf"))
            untaken = (some < last_value) | ((some == last_value) & (near > last_token))
            last_value, last_token = value, tl.min(tl.where(untaken & (some == value), near, among - 1))
            left = tl.where(every == block, tl.max(tl.where(untaken & (near != last_token), some, float("-inf"))), left)
            store_pair(output + 3 + 2 * place, last_token, value - highest - total)


@triton.jit
def store_pair(place, token, value):
    tl.store(place, token)
    tl.store(place + 1, value.to(tl.int32, bitcast=True))
