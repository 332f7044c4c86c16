"""Which pages each seat holds in each KV group, and the prefix cache."""

import bisect
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusee.inputs.media_items import MOST_PAGES_A_PROMPT
from fusee.runtime.block_pool import NO_PAGE, BlockPool
from fusee.runtime.request import Request

type Copies = Sequence[tuple[int, int]]  # of pages, each (from, to)


class Capacity(NamedTuple):
    """The sizes within which the scheduler works."""

    max_model_len: int
    max_sequences: int
    max_tokens: int  # in one step
    page_size: int
    windows: tuple[int | None, ...]  # by KV group
    pages: int  # in the pool, the unused page 0 included
    media_rows: int = 0  # of an encoder's output, that a page holds
    cross_groups: int = 0  # with cross-attention, those rows take a page in each of these

    def pages_for(self, length: int) -> int:
        """The most pages that a request holds at once on its way to this length."""
        whole = -(-length // self.page_size)
        spans = [window and -(-(window + self.max_tokens) // self.page_size) + 1 for window in self.windows]
        return sum(min(whole, span or whole) for span in spans)

    def pages_for_item(self, rows: int) -> int:
        return -(-rows // self.media_rows) * (self.cross_groups or 1)

    def longest_beside(self, items: Sequence[int] = ()) -> int:
        """The length that a request can reach when it has the pool to itself and to items of these rows."""
        taken = sum(map(self.pages_for_item, items))
        room = 0 if self.cross_groups and taken > MOST_PAGES_A_PROMPT else self.pages - 1 - taken
        return bisect.bisect_right(range(1, self.max_model_len + 1), room, key=self.pages_for)


class PageTables:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self._capacity, self._size, self._caching = capacity, capacity.page_size, prefix_caching
        seats, groups = capacity.max_sequences, len(capacity.windows)
        self.pool = BlockPool(capacity.pages)
        self.tables = np.zeros((seats, -(-capacity.max_model_len // self._size), groups), np.int32)
        self.reach = np.zeros(seats, np.int32)  # the tokens that a seat's table has pages for
        self._published = np.zeros(seats, np.int32)  # pages
        self._expired = np.zeros((groups, seats), np.int32)  # pages that have left the window
        self._copies: dict[int, list[tuple[int, int]]] = {}  # by seat, oldest first

    def admit(self, seat: int, request: Request) -> int | None:
        """Take the longest cached prefix, and return its length. None if the rest of the request has no room."""
        prefix = self._cached_prefix(request)
        shared = np.count_nonzero([self.pool.holders[page] for page in prefix.ravel().tolist()])
        if self._capacity.pages_for(len(request.tokens)) - shared > self.pool.available:
            return None
        self.pool.share(prefix.ravel().tolist())
        self.tables[seat, : len(prefix)] = prefix
        self.reach[seat], self._published[seat], self._expired[:, seat] = len(prefix) * self._size, len(prefix), 0
        return len(prefix) * self._size

    def fork(self, parent: int, seat: int, length: int) -> bool:
        """Give the seat, which is empty or just as long, the parent's first `length` tokens.

        Whole pages are shared, and a partly filled one is copied. False if there is no page for the copy.
        """
        whole = length // self._size
        theirs, own = self.tables[parent, :whole], self.tables[seat, :whole]
        if theirs.tobytes() != own.tobytes():  # which is quicker than an array operation
            differing = theirs != own
            self.pool.share(theirs[differing].tolist())
            self.pool.release(own[differing].tolist())
            own[:], self.reach[seat] = theirs, max(int(self.reach[seat]), whole * self._size)
        self._published[seat], self._expired[:, seat] = self._published[parent], self._expired[:, parent]
        if self.reach[seat] < length and not self.extend(seat, length):
            self.release(seat)
            return False
        if length % self._size:
            self._copies[seat] = list(zip(*(self.tables[each, whole].tolist() for each in (parent, seat)), strict=True))
        return True

    def take_copies(self) -> Copies:
        """The pages to copy before the step that was just scheduled."""
        copies, self._copies = self._copies, {}
        return [pair for pairs in copies.values() for pair in pairs]

    def extend(self, seat: int, length: int) -> bool:
        """Give the seat pages for `length` tokens, if the pool has them."""
        start, end = int(self.reach[seat]) // self._size, -(-length // self._size)
        new = self.tables[seat, start:end]
        if new.size > self.pool.available:
            return False
        new.flat[:] = [self.pool.allocate() for _ in range(new.size)]
        self.reach[seat] = max(start, end) * self._size
        return True

    def expire(self, seats: np.ndarray, positions: np.ndarray) -> None:
        """Give back the pages that no token from `positions` on can see."""
        for group, window in enumerate(self._capacity.windows):
            if window is not None:
                firsts = (positions - window + 1) // self._size
                for index in np.flatnonzero(firsts > self._expired[group, seats]).tolist():
                    old = self.tables[seats[index], self._expired[group, seats[index]] : firsts[index], group]
                    self.pool.release(old.tolist())
                    old[:], self._expired[group, seats[index]] = NO_PAGE, firsts[index]

    def publish(self, seat: int, request: Request, tokens: np.ndarray) -> None:
        """Offer the whole pages of `tokens`. They must be written before any later step, or earlier in this one."""
        if self._caching:
            keys = self._keys(request, tokens)
            for index in range(self._published[seat], len(keys)):
                for group, page in enumerate(self.tables[seat, index].tolist()):
                    self.pool.publish((keys[index], group), page)
            self._published[seat] = max(int(self._published[seat]), len(keys))

    def release(self, seat: int) -> None:
        held = self.tables[seat, : self.reach[seat] // self._size]
        self.pool.release(held[::-1].ravel().tolist())  # the end of a prefix is evicted before its start
        held[:], self.reach[seat] = NO_PAGE, 0
        self._copies.pop(seat, None)

    def _keys(self, request: Request, tokens: np.ndarray) -> list[bytes]:
        """Of the whole pages of `tokens`. A page's key covers its own tokens and media, and all before them."""
        keys, count = request.page_keys, len(tokens) // self._size
        if (first := len(keys)) < count:
            data, size = tokens[first * self._size : count * self._size].tobytes(), self._size * tokens.itemsize
            contents = [data[start : start + size] for start in range(0, len(data), size)]
            for item in request.media:
                if first <= item.start // self._size < count:
                    contents[item.start // self._size - first] += item.key
            for content in contents:
                keys.append(hashlib.sha256((keys[-1] if keys else request.salt) + content).digest())
        return keys[:count]

    def _cached_prefix(self, request: Request) -> np.ndarray:
        """[pages, groups]. The last token is always left to compute, since its logits are needed."""
        windows = self._capacity.windows
        reuses = self._caching and not request.lacks_prompt_scores  # scores need every row computed
        keys = self._keys(request, request.tokens[:-1]) if reuses else []
        pages = [self.pool.find((key, group)) for key in keys for group in range(len(windows))]
        found = np.array(pages, np.int32).reshape(len(keys), len(windows))
        if not found.any() or (found.all() and not any(windows)):
            return found if found.all() else found[:0]
        counts = np.arange(len(keys) + 1)
        # For a prefix of each count of pages, and each group: the first page that the next token can see.
        firsts = [
            np.maximum(counts * self._size - window + 1, 0) // self._size if window else 0 * counts
            for window in windows
        ]
        missing = np.vstack([np.zeros(len(windows), int), np.cumsum(found == NO_PAGE, 0)])
        usable = np.all([missing[:, group] == missing[first, group] for group, first in enumerate(firsts)], 0)
        count = np.flatnonzero(usable)[-1]
        for group, first in enumerate(firsts):
            found[: first[count], group] = NO_PAGE
        return found[:count]
