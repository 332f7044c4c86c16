"""Find the rows of a decode step that have a prefix in common, from their page tables alone.

Two requests hold the same page only if they agree in all tokens up to its end, and in all their media.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from fusee.kernels import step_inputs as fields
from fusee.kernels.instructions import blocks
from fusee.kernels.values import ANY
from fusee.program.program import Program

FEWEST_PAGES = 2  # of a prefix
FEWEST_BYTES = 2**24  # that a layer need not read again. With less, the further launch costs more than it saves.
TILES = 32  # that prefixes are split into, if there are few of them. Each is several programs, one for each key head.


class PrefixFinder:
    def __init__(self, program: Program) -> None:
        self._size, self._groups = program.page_size, len(program.windows)
        self._group = next((index for index, window in enumerate(program.windows) if window is None), None)
        self._fewest_saved = blocks(FEWEST_BYTES, program.storages[0].bytes({ANY: 1}))  # pages

    def find(self, inputs: Mapping[str, np.ndarray], bucket_rows: int) -> dict[str, np.ndarray] | None:
        """The further inputs of a step that shares, or None if that does not pay."""
        tiles = inputs[fields.DECODE_TILES.name]
        rows, width = len(tiles), -(-(int(tiles[:, 2].max()) + 1) // self._size)
        if self._group is None or rows * width < self._fewest_saved or width <= FEWEST_PAGES:
            return None
        pages, starts = inputs[fields.PAGE_TABLES.name], tiles[:, 3] + self._group
        if len(set(pages[starts].tolist())) == rows:
            return None
        tables = pages[: tiles[:, 3].max() + width * self._groups].reshape(-1, width, self._groups)[..., self._group]
        tables = np.ascontiguousarray(tables[starts // (width * self._groups)])
        tables[np.arange(rows), tiles[:, 2] // self._size] = -1 - np.arange(rows)  # even rows of one request part here
        order = tables.view(f"V{tables[0].nbytes}").ravel().argsort()
        ordered = tables[order]
        groups = list(_runs((ordered[1:] != ordered[:-1]).argmax(1).tolist()))
        if sum((end - start - 1) * pages for start, end, pages in groups) < self._fewest_saved:
            return None
        return self._describe(groups, tiles[order, 0], tiles[order, 3], bucket_rows)

    def _describe(
        self, groups: list[tuple[int, int, int]], order: np.ndarray, tables: np.ndarray, bucket_rows: int
    ) -> dict[str, np.ndarray]:
        step = fields.PREFIX_TILE_ROWS
        room = min(TILES, fields.prefix_tile_bound(bucket_rows)) // sum(
            blocks(end - start, step) for start, end, _ in groups
        )
        spans, tiles = np.zeros((len(order), 2), np.int32), list[tuple[int, ...]]()
        for start, end, pages in groups:
            stretch = max(blocks(pages, min(max(room, 1), fields.MOST_PREFIX_SPLITS)), FEWEST_PAGES) * self._size
            keys, table = pages * self._size, int(tables[start])
            spans[order[start:end]] = keys, blocks(keys, stretch)
            tiles += [
                (first, min(end - first, step), key, min(key + stretch, keys), table, key // stretch, 0, 0)
                for key in range(0, keys, stretch)
                for first in range(start, end, step)
            ]
        described = {
            fields.PREFIX_TILES: np.array(tiles, np.int32),
            fields.PREFIX_ROWS: order,
            fields.PREFIX_SPANS: spans,
        }
        return {value.name: array for value, array in described.items()}


def _runs(common: list[int]) -> Iterator[tuple[int, int, int]]:
    """`common` has the pages that each row shares with the next. A row joins a run unless that then saves less."""
    start = pages = 0
    for end, shared in enumerate([*common, 0], 1):
        joined = min(pages, shared) if pages else shared
        if joined >= FEWEST_PAGES and joined * (end - start) >= pages * (end - start - 1):
            pages = joined
            continue
        if pages:
            yield start, end, pages
        start, pages = end, 0
