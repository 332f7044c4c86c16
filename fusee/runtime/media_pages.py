"""Keep encoders' outputs in pages of the KV pool, by content.

A seat holds an item's pages while its rows need them. Afterwards they stay on offer, and are evicted like a prefix.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from fusee.inputs.media_items import FOREVER, MOST_ITEMS_A_STEP, EncoderInput, Item, cross_table
from fusee.runtime.block_pool import NO_PAGE, BlockPool
from fusee.runtime.page_tables import Capacity
from fusee.runtime.request import Request


class Encoding(NamedTuple):
    input: EncoderInput
    pages: np.ndarray  # [blocks of rows, groups]


class MediaWork(NamedTuple):
    """What a runner does before a step's body."""

    encodings: list[Encoding]
    taken: np.ndarray  # [2, media rows of the step]: each one's page, and its place there


class Held(NamedTuple):
    item: Item
    pages: np.ndarray
    last_slots: np.ndarray  # its table for cross-attention


class MediaPages:
    def __init__(self, capacity: Capacity, pool: BlockPool) -> None:
        self._capacity, self._pool = capacity, pool
        self.held: dict[int, dict[int, Held]] = {}  # by seat, and by the item's place in its prompt
        self.due = np.full(capacity.max_sequences, FOREVER, np.int32)  # rows past this need another claim
        self._encodings: list[Encoding] = []
        self._cost = self._begun = 0  # of encoding, in this step; items that begin inside its chunks

    @property
    def is_busy(self) -> bool:
        """Whether the encoder has a step's worth of work. More would stall the requests that decode."""
        return self._cost >= self._capacity.max_tokens

    def claim(self, seat: int, request: Request, start: int, end: int) -> int:
        """Hold what these rows need. Returns where they must end, or 0 if the pool lacks the pages."""
        if not request.media:
            return end
        held = self.held.get(seat, {})
        for index in [index for index, each in held.items() if each.item.end <= start]:
            self._pool.release(held.pop(index).pages.ravel().tolist())
        wanted, keys, cost, begun = list[int](), set[Hashable](), self._cost, self._begun
        for index, item in enumerate(request.media):
            if item.end <= start or item.start >= end or index in held:
                continue
            if item.start > start and (cost >= self._capacity.max_tokens or begun == MOST_ITEMS_A_STEP):
                end = item.start
                break
            own = self._keys(request, item)
            cost += item.input.cost * (own[0] not in keys and not all(map(self._pool.find, own)))
            wanted, keys, begun = [*wanted, index], keys | {*own}, begun + (item.start > start)
        if sum(not self._pool.holders[self._pool.find(key)] for key in keys) > self._pool.available:
            return 0
        found = [*map(self._pool.find, keys)]
        self._pool.share(found)  # so that none is evicted to make room for another
        self.held[seat] = held | {index: self._take(request, request.media[index]) for index in wanted}
        self._pool.release(found)
        self._cost, self._begun = cost, begun
        changes = (item.start if item.start >= end else item.end for item in request.media if item.end > start)
        self.due[seat] = min(changes, default=FOREVER)
        return end

    def release(self, seat: int) -> None:
        for each in self.held.pop(seat, {}).values():
            self._pool.release(each.pages.ravel().tolist())

    def take_encodings(self) -> list[Encoding]:
        """Those of the step that was just scheduled."""
        encodings, self._encodings, self._cost, self._begun = self._encodings, [], 0, 0
        return encodings

    def _keys(self, request: Request, item: Item) -> list[tuple[bytes, bytes, int]]:
        return [(request.salt, item.key, index) for index in range(self._capacity.pages_for_item(item.input.rows))]

    def _take(self, request: Request, item: Item) -> Held:
        keys = self._keys(request, item)
        pages = np.array([*map(self._pool.find, keys)], np.int32)
        self._pool.share(pages.tolist())
        for index in (missing := np.flatnonzero(pages == NO_PAGE).tolist()):
            pages[index] = self._pool.allocate()
            self._pool.publish(keys[index], int(pages[index]))
        by_group = pages.reshape(-1, self._capacity.cross_groups or 1)
        if missing:
            self._encodings.append(Encoding(item.input, by_group))
        return Held(item, by_group, cross_table(by_group, self._capacity.media_rows, item.input.rows).ravel())
