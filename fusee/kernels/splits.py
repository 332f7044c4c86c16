"""How one axis is dealt out among ranks. Shares are padded to one size, so that all ranks run the same program."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fusee.kernels.instructions import blocks


@dataclass(frozen=True)
class Split:
    starts: tuple[int, ...]  # by rank
    counts: tuple[int, ...]
    size: int

    def own(self, rank: int) -> slice:
        return slice(self.starts[rank], self.starts[rank] + self.counts[rank])

    def times(self, unit: int) -> "Split":
        return self._each(lambda number: number * unit)

    def over(self, unit: int) -> "Split":
        return self._each(lambda number: number // unit)

    @property
    def unit(self) -> int:
        """The largest that divides all its numbers."""
        return math.gcd(*self.starts, *self.counts, self.size)

    def _each(self, change: Callable[[int], int]) -> "Split":
        return Split(tuple(map(change, self.starts)), tuple(map(change, self.counts)), change(self.size))


def in_turn(total: int, ranks: int) -> Split:
    size = blocks(total, ranks)
    starts = tuple(min(rank * size, total) for rank in range(ranks))
    return Split(starts, tuple(min(size, total - start) for start in starts), size)


def split_heads(heads: int, key_heads: int, ranks: int) -> tuple[Split, Split]:
    """Of query heads and of key heads. With fewer key heads than ranks, several part one head's queries."""
    members = heads // key_heads
    if key_heads >= ranks:
        return in_turn(key_heads, ranks).times(members), in_turn(key_heads, ranks)
    copies = ranks // key_heads
    within, idle = in_turn(members, copies), (0,) * (ranks % key_heads)
    starts = tuple(head * members + start for head in range(key_heads) for start in within.starts)
    keys = tuple(head for head in range(key_heads) for _ in range(copies))
    return Split(starts + idle, within.counts * key_heads + idle, within.size), Split(
        keys + idle, (1,) * len(keys) + idle, 1
    )
