"""4-bit weights: their one layout, and how the products read it.

A weight row is cut into groups of 32, 64 or 128 codes, and a weight is (code - zero point) * scale.
  words   int32 [columns, depth / 8]. In a group of n half words, nibble j of half i is the group's code j * n + i.
          So one mask gives a run of neighbours, two to a word.
  groups  int32 [columns, depth / group]: the scale's fp32 bits, with the zero point in the lowest four.
          A 16-bit scale has nothing there.

Converting an integer is slow, but a nibble that is masked where it stands is already a float, a subnormal one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.values import Operand

SMALLEST_GROUP, LARGEST_GROUP = 32, 128
SHORTEST_STRETCH = tl.constexpr(1024)  # 32 inputs for each lane of a warp
HALF_PAIRS, BFLOAT_PAIRS = (
    tl.constexpr(f"{{ .reg .b32 t; fma.rn.{kind} t, $1, $2, $3; mul.rn.{kind} $0, t, $4; }}")
    for kind in ("f16x2", "bf16x2")
)


class Packing(NamedTuple):
    groups: Operand
    dtype: torch.dtype  # of the weights that it stands for


def pack_words(codes: torch.Tensor, group: int) -> torch.Tensor:
    """From uint8 [rows, depth]."""
    low, high = codes.unflatten(1, (-1, 2, 2, group // 4)).unbind(3)  # [rows, groups, byte, word]
    return (low | high << 4).mT.reshape(len(codes), -1).view(torch.int32)


def pack_groups(scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return scales.float().contiguous().view(torch.int32) & -16 | zeros.int()


def unpack(words: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    """fp32 [rows, depth]"""
    shifts, groups = torch.arange(0, 16, 4, dtype=torch.int16, device=words.device)[:, None], groups[..., None, None]
    codes = (words.view(torch.int16).view(*groups.shape[:2], 1, -1) >> shifts).bitwise_and_(15)
    return codes.float().sub_((groups & 15).float()).mul_((groups & -16).view(torch.float32)).flatten(1)


@triton.jit
def scale_and_zero(groups):
    return (groups & -16).to(tl.float32, bitcast=True), (groups & 15).to(tl.float32)


@triton.jit
def two_to(exponents):
    return ((127 + exponents) << 23).to(tl.float32, bitcast=True)


@triton.jit
def fetch_words(weight, columns, first, DEPTH: tl.constexpr, STRETCH: tl.constexpr, GROUP: tl.constexpr):
    """For `columns` [n, 1] and a stretch of the depth: words [n, 1, stretch / 8], and a group for each four."""
    words, groups = weight
    at = first // 8 + tl.arange(0, STRETCH // 8)[None, None, :]
    addresses = words + columns.to(tl.int64)[:, :, None] * (DEPTH // 8) + at
    packed = tl.load(addresses, at < DEPTH // 8, 0, eviction_policy="evict_first")
    # A flat load leaves Triton no choice of axis for its threads. Each then gets the group of its own words.
    fours = tl.minimum(first // 32 + tl.arange(0, STRETCH // 32), DEPTH // 32 - 1)[None, :]
    places = columns * (DEPTH // GROUP) + fours // (GROUP // 32)
    return packed, tl.reshape(tl.load(groups + tl.reshape(places, (places.numel,))), places.shape)


@triton.jit
def depths_of_nibbles(first, STRETCH: tl.constexpr, GROUP: tl.constexpr):
    """[1, 4, stretch / 4]"""
    RUN: tl.constexpr = GROUP // 4
    halves = tl.arange(0, STRETCH // 4)[None, None, :]
    return first + halves // RUN * GROUP + halves % RUN + tl.arange(0, 4)[None, :, None] * RUN


@triton.jit
def element(tile, INDEX: tl.constexpr):
    """`tile[:, :, INDEX]`"""
    if tile.shape[2] == 1:
        chosen = tl.reshape(tile, (tile.shape[0], tile.shape[1]))
    else:
        halves = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1], tile.shape[2] // 2, 2)))
        chosen = element(halves[INDEX % 2], INDEX // 2)
    return chosen


@triton.jit
def multiply_words(fetched, inputs):
    """Partial sums [n, stretch / 32], at two instructions a weight. A masked word is its code * 2**(place - 149)."""
    words, groups = fetched
    FOURS: tl.constexpr = words.shape[2] // 4
    # In a shorter stretch, a sum's terms can lie on lanes that are not adjacent, and Triton 3.6 then sums them wrongly.
    tl.static_assert(32 * FOURS >= SHORTEST_STRETCH)
    words = tl.reshape(words, (words.shape[0], FOURS, 4))
    inputs = tl.reshape(tl.permute(tl.reshape(inputs, (1, 4, FOURS, 8)), (0, 2, 3, 1)), (1, FOURS, 32))
    scales, zeros = scale_and_zero(groups)
    sums = tl.zeros_like(scales)
    for index in tl.static_range(32):  # one chain of multiply-adds, where `tl.sum` would make a tree
        shift = index % 8 // 6 * 8  # six nibbles fit into a subnormal
        place = index % 8 * 4 - shift
        codes = ((element(words, index // 8) >> shift) & (15 << place)).to(tl.float32, bitcast=True)
        sums += codes * (element(inputs, index) * two_to(64 - place))
    return scales * (sums * 2.0**85 - zeros * tl.sum(inputs, 2))


@triton.jit
def unpack_nibble(packed, scales, zeros, NIBBLE: tl.constexpr, KIND: tl.constexpr, PDL: tl.constexpr):
    """That nibble of each half word, as a weight. In 16 bits, each instruction handles two."""
    PLACE: tl.constexpr = NIBBLE % 2 * 4
    pairs = (packed >> (NIBBLE // 2 * 8)) & (0x000F000F << PLACE)
    bits = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    if tl.float32 == KIND:
        bits = bits.to(tl.int32)
    # Times the largest power of two, the subnormal is its code * UNIT. The difference from the zero point is exact.
    UNIT: tl.constexpr = 2.0 ** (PLACE + 1 - KIND.fp_mantissa_width)
    largest = tl.full(bits.shape, 2.0**KIND.exponent_bias, KIND)
    codes, offsets, factors = bits.to(KIND, bitcast=True), (zeros * -UNIT).to(KIND), (scales * (1 / UNIT)).to(KIND)
    if PDL and tl.float32 != KIND:  # on sm_90; left to itself, LLVM swaps the halves before and after
        TEXT: tl.constexpr = HALF_PAIRS if tl.float16 == KIND else BFLOAT_PAIRS
        weights = tl.inline_asm_elementwise(
            TEXT, "=r,r,r,r,r", [codes, largest, offsets, factors], codes.dtype, True, 2
        )
    else:
        weights = (codes * largest + offsets) * factors
    return weights


@triton.jit
def load_unpacked(
    weight, columns, first, KIND: tl.constexpr, DEPTH: tl.constexpr, STRETCH: tl.constexpr, GROUP: tl.constexpr,
    EVEN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """[n, stretch] of the dtype KIND, zero past the depth. `EVEN` promises that the stretch ends within it.

    The result depends on loads and constants alone. Only then does Triton unpack in the tensor cores' own layout.
    """
    words, groups = weight
    at = first // GROUP + tl.arange(0, STRETCH // GROUP)[None, :, None]
    index = columns.to(tl.int64)[:, :, None] * (DEPTH // GROUP) + at
    addresses = words + index * (GROUP // 8) + tl.arange(0, GROUP // 8)[None, None, :]
    if EVEN:
        packed, facts = tl.load(addresses), tl.load(groups + index)
    else:
        packed, facts = tl.load(addresses, at < DEPTH // GROUP, 0), tl.load(groups + index, at < DEPTH // GROUP, 0)
    scales, zeros = scale_and_zero(facts)
    even = tl.join(
        unpack_nibble(packed, scales, zeros, 0, KIND, PDL), unpack_nibble(packed, scales, zeros, 2, KIND, PDL)
    )
    odd = tl.join(
        unpack_nibble(packed, scales, zeros, 1, KIND, PDL), unpack_nibble(packed, scales, zeros, 3, KIND, PDL)
    )
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 1, 3, 4, 2)), (columns.shape[0], STRETCH))


@triton.jit
def unpack_weight(
    weight, output, COUNT: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr,
    STRETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The whole weight in the output's dtype, for the vendor's BLAS."""
    start_next_launch(PDL)
    columns = tl.minimum(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), COUNT - 1)[:, None]
    first = tl.program_id(1) * STRETCH
    weights = load_unpacked(
        weight, columns, first, output.dtype.element_ty, DEPTH, STRETCH, GROUP, DEPTH % STRETCH == 0, PDL
    )
    depths = first + tl.arange(0, STRETCH)[None, :]
    wait_for_inputs(PDL)
    tl.store(output + columns.to(tl.int64) * DEPTH + depths, weights, depths < DEPTH)
