"""Lay a small graph out from the top down."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

MARGIN = 60  # on each side, for the edges that go around boxes


class Drawing(NamedTuple):
    width: int
    height: int
    box: tuple[int, int]
    corners: dict[str, tuple[int, int]]
    edges: list[str]  # SVG paths


def lay_out(inputs: Mapping[str, Sequence[str]], box: tuple[int, int], gap: tuple[int, int]) -> Drawing:
    """`inputs` lists each node after those it reads."""
    inputs = {name: [each for each in sources if each in inputs] for name, sources in inputs.items()}
    levels: dict[str, int] = {}

    def place(name: str) -> int:
        """Below its inputs. Going depth first keeps each branch's nodes on one side."""
        if name not in levels:
            levels[name] = 1 + max(map(place, inputs[name]), default=-1)
        return levels[name]

    for name in reversed(list(inputs)):
        place(name)
    rows: dict[int, list[str]] = defaultdict(list)
    for name, level in levels.items():
        readers = [levels[each] - 1 for each in inputs if name in inputs[each]]
        rows[level if inputs[name] else min(readers, default=0)].append(name)  # a source sits just above its reader
    across, down = box[0] + gap[0], box[1] + gap[1]
    width = max(map(len, rows.values())) * across + 2 * MARGIN
    corners = {
        name: ((width + gap[0] - len(names) * across) // 2 + column * across, row * down + 1)
        for row, names in rows.items()
        for column, name in enumerate(names)
    }
    edges = []
    for name, sources in inputs.items():
        for (left, top), (end_left, end_top) in ((corners[source], corners[name]) for source in sources):
            if end_top - top > down and left == end_left:  # go around the boxes in between
                x, start, end = left + box[0], top + box[1] // 2, end_top + box[1] // 2
                bulge = x + min((end - start) // 4, MARGIN)
                edges.append(f"M{x} {start}C{bulge} {start} {bulge} {end} {x} {end}")
            else:
                edges.append(f"M{left + box[0] // 2} {top + box[1]}L{end_left + box[0] // 2} {end_top}")
    return Drawing(width, (max(rows) + 1) * down, box, corners, edges)
