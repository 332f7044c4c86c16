"""The tensors through which the host describes a step, and those that carry its tokens on."""

from typing import NamedTuple

import torch

from fusee.inputs.media_items import MOST_ITEMS_A_STEP
from fusee.kernels.values import ANY, SAMPLES, TOKENS, Value

# A token id, or -1 - seat for "the token last sampled for that seat", which the host has not read yet.
FED_TOKENS = Value("fed_tokens", (1, TOKENS), torch.int32)
POSITIONS = Value("positions", (1, TOKENS), torch.int32)
# For a model with an encoder: the media row that a token takes, or with cross-attention 0 if it sees an image; else -1.
MEDIA_PICKS = Value("media_picks", (1, TOKENS), torch.int32)

# Attention's work comes in tiles of (first row, row count, first position, start of the page table).
# A request with one row in the step is a decode tile; a longer one is cut into prefill tiles.
TILE_ROWS = 128
TILE_COUNTS = Value("tile_counts", (2,), torch.int32)  # decode, prefill
DECODE_TILES = Value("decode_tiles", (ANY, 4), torch.int32)
PREFILL_TILES = Value("prefill_tiles", (ANY, 4), torch.int32)
PAGE_TABLES = Value("page_tables", (ANY,), torch.int32)  # flat [requests, pages, KV groups]


class TileLists(NamedTuple):
    counts: Value
    decode: Value
    prefill: Value


OWN_TILES = TileLists(TILE_COUNTS, DECODE_TILES, PREFILL_TILES)
# All rows of a cross-attention tile see the same images, and its position is that of their last key. Its table comes
# after the requests' own. An image's last page is partly filled, so an entry is the slot of a page's last key, or -1.
CROSS_TILES = TileLists(*(Value(f"cross_{each.name}", each.shape, each.dtype) for each in OWN_TILES))

# In a decode step whose rows have prefixes in common, a tile is some rows, and one stretch of their prefix:
# (first of PREFIX_ROWS, count, first key, end, start of the page table, which of the prefix's splits, and two zeros).
PREFIX_TILE_ROWS, MOST_PREFIX_SPLITS = 32, 8
PREFIX_TILES = Value("prefix_tiles", (ANY, 8), torch.int32)
PREFIX_ROWS = Value("prefix_rows", (ANY,), torch.int32)
PREFIX_SPANS = Value("prefix_spans", (TOKENS, 2), torch.int32)  # by row: its prefix's keys or 0, and its splits

SAMPLE_ROWS = Value("sample_rows", (SAMPLES,), torch.int32)
SAMPLE_SEATS = Value("sample_seats", (SAMPLES,), torch.int32)  # -1 in padding
TEMPERATURES = Value("temperatures", (SAMPLES,), torch.float32)
NOISE_KEYS = Value("noise_keys", (SAMPLES, 2), torch.int32)
SCORES_PROMPTS = Value("scores_prompts", (1,), torch.int32)  # whether the logits of other rows will be asked for, too
TOKEN_LIMIT = Value("token_limit", (1,), torch.int32)  # ids from here on are padding
# A row is all zero, or: 1 (2 with a mask), whether the seat has biases, the repetition, presence and frequency
# penalties, log(min_p), top_k or 0, top_p.
SHAPING = Value("shaping", (SAMPLES, 8), torch.float32)

SAMPLED = Value("sampled", (SAMPLES,), torch.int32)  # -1 where the logits were not finite
LAST_SAMPLED = Value("last_sampled", (ANY,), torch.int32)  # by seat


def cache_slots(group: int) -> Value:
    """Where each row's key and value go in a KV group: page * page size + offset, or -1 in padding."""
    return Value(f"cache_slots_{group}", (TOKENS,), torch.int32)


def seat_biases(vocabulary: int) -> Value:
    """By seat, what is added to each logit. Valid only for a seat whose request has biases."""
    return Value("seat_biases", (ANY, vocabulary), torch.float32)


def seat_counts(vocabulary: int) -> Value:
    """By seat: twice a token's count in the output, plus 1 if it is in the prompt. Valid only with penalties."""
    return Value("seat_counts", (ANY, vocabulary), torch.int32)


def sample_masks(vocabulary: int) -> Value:
    """By sampled row, one bit a token: whether a grammar allows it."""
    return Value("sample_masks", (ANY, -(-vocabulary // 32)), torch.int32)


def shaping_state(vocabulary: int) -> tuple[Value, ...]:
    """Each has one row for each request that can run."""
    return seat_biases(vocabulary), seat_counts(vocabulary), sample_masks(vocabulary)


def prefix_tile_bound(tokens: int) -> int:
    return max(tokens // 2, 32)


def tile_bounds(tokens: int, max_sequences: int, decode_only: bool, cross: bool = False) -> tuple[int, int]:
    """The most decode and prefill tiles that a step of `tokens` rows can hold."""
    prefill = min(tokens // 2, tokens // TILE_ROWS + max_sequences)
    prefill = min(tokens, prefill + MOST_ITEMS_A_STEP) if cross else prefill  # each image begins a tile
    return min(tokens, max_sequences), 0 if decode_only else prefill
