"""The running softmax over paged keys, which every attention kernel shares."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusee.kernels.kv_cache import PageForm, head_offset


@dataclass(frozen=True)
class AttentionForm:
    heads: int
    page: PageForm
    channels: int  # the head size, padded for the tensor cores
    scale: float  # for exponentials in base 2
    window: int  # 0 for none
    groups: int
    cross: bool
    cap: float  # in base 2 as well; 0 for none


@dataclass(frozen=True)
class AttentionTile:
    """A program attends with `lanes` queries: one token's heads that share keys, or one head's tokens."""

    lanes: int
    keys: int  # read per iteration
    warps: int
    stages: int
    shortest_split: int = 0  # decode: the fewest keys worth a program of their own
    prefetch: int = 0  # decode: the keys to pull into L2 before the queries are ready
    crowd: int = 0  # decode: if not 0, so many programs for each multiprocessor, which a further launch merges


@triton.jit
def sweep(
    state, queries, positions, storage, table, head, start, end,
    FORM: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold the keys at start..end into a running softmax. `start` is a multiple of KEYS."""
    top, total, mixed = state
    PAGE: tl.constexpr = FORM.page
    channels = tl.arange(0, FORM.channels)[None, :]
    earliest = tl.min(positions) - FORM.window + 1 if FORM.window > 0 else 0
    for first in range(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        if PAGE.size >= KEYS:
            page = tl.load(table + first // PAGE.size * FORM.groups)
            if FORM.cross:
                last_slot, page = page, tl.maximum(page, 0) // PAGE.size
                filled = (page * PAGE.size + at % PAGE.size <= last_slot) & (at < end)
            offsets = head_offset(page, head, first % PAGE.size + tl.arange(0, KEYS), PAGE)
        else:
            pages = tl.load(table + at // PAGE.size * FORM.groups, at < end, 0)
            offsets = head_offset(pages, head, at % PAGE.size, PAGE)
        addresses = storage + offsets[:, None] + channels
        readable = channels < PAGE.head_size
        if FORM.cross:
            readable &= filled[:, None]
        elif MASKED:  # a slot that this request has not written may hold NaN, and 0 * NaN is NaN
            readable &= ((at >= earliest) & (at < end))[:, None]
        keys = tl.load(addresses, readable, 0.0)
        values = tl.load(addresses + PAGE.heads * PAGE.size * PAGE.head_size, readable, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if FORM.cap > 0:
            scores = (2 * tl.sigmoid(scores * (2 * FORM.scale / FORM.cap)) - 1) * (FORM.cap / FORM.scale)
        if FORM.cross:
            scores = tl.where(filled[None, :], scores, float("-inf"))
        elif MASKED:
            visible = at[None, :] <= positions[:, None]
            if FORM.window > 0:
                visible &= at[None, :] > positions[:, None] - FORM.window
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * FORM.scale)  # scaled late, so that one instruction does both
        weights, decay = tl.exp2(scores * FORM.scale - new_top[:, None]), tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)
    if FORM.cross:  # a row that sees no image gets zeros. Any other has a weight of 1 for its top key.
        total = tl.maximum(total, 0.5)
    return top, total, mixed


@triton.jit
def empty_softmax(LANES: tl.constexpr, CHANNELS: tl.constexpr):
    """The top score, the sum of weights and the weighted values. A finite top keeps -inf - -inf away."""
    return tl.full((LANES,), -1e30, tl.float32), tl.zeros((LANES,), tl.float32), tl.zeros((LANES, CHANNELS), tl.float32)


@triton.jit
def first_key(position, FORM: tl.constexpr, KEYS: tl.constexpr):
    return tl.maximum(position - FORM.window + 1, 0) // KEYS * KEYS if FORM.window > 0 else position * 0


@triton.jit
def head_cells(rows, heads, real, FORM: tl.constexpr):
    """Offsets [lanes, channels] into the queries and the output, and their mask."""
    channels = tl.arange(0, FORM.channels)[None, :]
    offsets = ((rows * FORM.heads + heads) * FORM.page.head_size)[:, None] + channels
    return offsets, real[:, None] & (channels < FORM.page.head_size)
