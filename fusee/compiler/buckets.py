"""The batch sizes that get a plan. A step is padded to the next one."""

from collections.abc import Iterator

from fusee.kernels.instructions import LONG, SHARED
from fusee.program.program import BodyBucket

FEW_ROWS = 8  # up to here attention is tiled for short contexts, unless they are long; from here prefixes are shared


def decode_sizes(most: int) -> list[int]:
    return [size for size in (1, 2, 4, 8, 16, 32, 48, 64, 96, *_from_128(most)) if size < most] + [most]


def body_buckets(max_sequences: int, max_tokens: int) -> list[BodyBucket]:
    mixed = [size for size in (16, 32, 64, 96, *_from_128(max_tokens)) if size < max_tokens] + [max_tokens]
    decodes = decode_sizes(max_sequences)
    return [
        *(BodyBucket(size, True) for size in decodes),
        *(BodyBucket(size, True, LONG) for size in decodes if size <= FEW_ROWS),
        *(BodyBucket(size, True, SHARED) for size in decodes if size >= FEW_ROWS),
        *(BodyBucket(size, False) for size in mixed),
    ]


def _from_128(most: int) -> Iterator[int]:
    """Four sizes to each doubling, so that padding is under a fifth of a step. From 1,024 on, twice as many."""
    size = 128
    while size < most:
        yield size
        size += 1 << (size.bit_length() - (3 if size < 1024 else 4))
