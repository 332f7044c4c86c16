"""4-bit weights: their one layout, and how the products read it.

A weight row is cut into groups of 32, 64 or 128 codes, and a weight is (code - zero point) * scale.
  words   int32 [columns, depth / 8]. In a group of n words, nibble j of word i is the group's code j * n + i.
          So one shift gives a run of neighbours.
  groups  int32 [columns, depth / group]: the scale's fp32 bits, with the zero point in the lowest four.
          A 16-bit scale has nothing there.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.values import Operand

SMALLEST_GROUP, LARGEST_GROUP = 32, 128


class Packing(NamedTuple):
    groups: Operand
    dtype: torch.dtype  # of the weights that it stands for


def pack_words(codes: torch.Tensor, group: int) -> torch.Tensor:
    """From uint8 [rows, depth]."""
    low, high = codes.unflatten(1, (-1, 4, 2, group // 8)).unbind(3)  # [rows, groups, byte, word]
    return (low | high << 4).mT.reshape(len(codes), -1).view(torch.int32)


def pack_groups(scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return scales.float().contiguous().view(torch.int32) & -16 | zeros.int()


def unpack(words: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """fp32 [rows, depth]"""
    shifts, groups = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)[:, None], groups[..., None, None]
    codes = (words.view(*groups.shape[:2], 1, -1) >> shifts).bitwise_and_(15)
    return codes.sub_(groups & 15).float().mul_((groups & -16).view(torch.float32)).flatten(1)


@triton.jit
def scale_and_zero(groups):
    return (groups & -16).to(tl.float32, bitcast=True), (groups & 15).to(tl.float32)


@triton.jit
def fetch_words(weight, columns, first, DEPTH: tl.constexpr, STRETCH: tl.constexpr, GROUP: tl.constexpr):
    """For `columns` [n, 1] and a stretch of the depth: words [n, 1, stretch / 8], and a group for each four."""
    words, groups = weight
    at = first // 8 + tl.arange(0, STRETCH // 8)[None, None, :]
    addresses = words + columns.to(tl.int64)[:, :, None] * (DEPTH // 8) + at
    packed = tl.load(addresses, at < DEPTH // 8, 0, eviction_policy="evict_first")
    # With no contiguous axis, Triton spreads threads along the first. Each then gets the group of its own words.
    fours = first // 32 + tl.arange(0, STRETCH // 32)[:, None]
    facts = tl.load(groups + tl.trans(columns) * (DEPTH // GROUP) + fours // (GROUP // 32), fours < DEPTH // 32, 0)
    return packed, tl.trans(facts)


@triton.jit
def depths_of_nibbles(first, STRETCH: tl.constexpr, GROUP: tl.constexpr):
    """[1, 8, stretch / 8]"""
    RUN: tl.constexpr = GROUP // 8
    words = tl.arange(0, STRETCH // 8)[None, None, :]
    depths = first + words // RUN * GROUP + words % RUN + tl.arange(0, 8)[None, :, None] * RUN
    return tl.max_contiguous(depths, [1, 1, 4])  # so that a thread gets the inputs of its own four words


@triton.jit
def sum_by_fours(products):
    by_word = tl.sum(products, 1)
    return tl.sum(tl.reshape(by_word, (by_word.shape[0], by_word.shape[1] // 4, 4)), 2)


@triton.jit
def two_to(exponents):
    return ((127 + exponents) << 23).to(tl.float32, bitcast=True)


@triton.jit
def subnormal_codes(words, nibbles):
    """Converting an integer is slow, but a nibble that is masked where it stands is already a float.

    Gives those floats, each its code * 2**(place - 149), and the places.
    """
    shifts = nibbles // 6 * 8  # six nibbles fit
    places = 4 * nibbles - shifts
    return ((words >> shifts) & (15 << places)).to(tl.float32, bitcast=True), places


@triton.jit
def multiply_words(fetched, inputs):
    """Partial sums [n, stretch / 32], at two instructions a weight."""
    words, groups = fetched
    codes, places = subnormal_codes(words, tl.arange(0, 8)[None, :, None])
    scales, zeros = scale_and_zero(groups)
    return scales * (sum_by_fours(codes * (inputs * two_to(64 - places))) * 2.0**85 - zeros * sum_by_fours(inputs))


@triton.jit
def load_unpacked(
    weight, columns, first, DEPTH: tl.constexpr, STRETCH: tl.constexpr, GROUP: tl.constexpr, EVEN: tl.constexpr
):
    """fp32 [n, stretch], zero past the depth. `EVEN` promises that the stretch ends within it."""
    words, groups = weight
    RUN: tl.constexpr = GROUP // 8
    at = first // GROUP + tl.arange(0, STRETCH // GROUP)[None, :, None, None]
    index = columns.to(tl.int64)[:, :, None, None] * (DEPTH // GROUP) + at
    addresses = words + index * RUN + tl.arange(0, RUN)[None, None, None, :]
    if EVEN:
        packed, facts = tl.load(addresses), tl.load(groups + index)
    else:
        packed, facts = tl.load(addresses, at < DEPTH // GROUP, 0), tl.load(groups + index, at < DEPTH // GROUP, 0)
    codes, places = subnormal_codes(packed, tl.arange(0, 8)[None, None, :, None])
    scales, zeros = scale_and_zero(facts)
    weights = (codes * 2.0**127 + zeros * -two_to(places - 22)) * (scales * two_to(22 - places))
    return tl.reshape(weights, (columns.shape[0], STRETCH))


@triton.jit
def unpack_weight(
    weight, output, COUNT: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr,
    STRETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The whole weight in the output's dtype, for the vendor's BLAS."""
    start_next_launch(PDL)
    columns = tl.minimum(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), COUNT - 1)[:, None]
    first = tl.program_id(1) * STRETCH
    weights = load_unpacked(weight, columns, first, DEPTH, STRETCH, GROUP, DEPTH % STRETCH == 0)
    depths = first + tl.arange(0, STRETCH)[None, :]
    wait_for_inputs(PDL)
    tl.store(output + columns.to(tl.int64) * DEPTH + depths, weights, depths < DEPTH)
