"""Describe which of a step's rows take or see which media. A step with none is an ordinary case."""

from collections.abc import Iterator, Sequence

import numpy as np

from fusee.kernels.step_inputs import CROSS_TILES, MEDIA_PICKS, PAGE_TABLES, POSITIONS
from fusee.runtime.media_pages import Held, MediaWork
from fusee.runtime.scheduler import Batch, Scheduler
from fusee.runtime.step_builder import cut_tiles


def add_media(inputs: dict[str, np.ndarray], scheduler: Scheduler, batch: Batch) -> MediaWork | None:
    """Complete the step's inputs."""
    inputs[MEDIA_PICKS.name] = np.full(inputs[POSITIONS.name].shape, -1, np.int32)
    taken = np.empty((2, 0), np.int64)
    if scheduler.capacity.cross_groups:
        _add_cross_tiles(inputs, scheduler, batch)
    elif any(scheduler.media.held.values()):
        taken = np.hstack([taken, *_pick_rows(inputs[MEDIA_PICKS.name][0], scheduler, batch)])
    encodings = scheduler.media.take_encodings()
    return MediaWork(encodings, taken) if encodings or taken.size else None


def _chunks(scheduler: Scheduler, batch: Batch) -> Iterator[tuple[int, int, int, Sequence[Held]]]:
    """Each request's first row in the step, its first position, its end, and the items that it holds."""
    row = 0
    for seat, start, count in zip(*(each.tolist() for each in batch[:3]), strict=True):
        yield row, start, start + count, [*scheduler.media.held.get(seat, {}).values()]
        row += count


def _pick_rows(picks: np.ndarray, scheduler: Scheduler, batch: Batch) -> Iterator[np.ndarray]:
    """Number the rows that the chunks overlap, and give their pages and places."""
    count = 0
    for row, start, end, items in _chunks(scheduler, batch):
        for item, pages, _ in items:
            rows = np.arange(*item.positions.searchsorted([start, end]))
            picks[row + item.positions[rows] - start] = count + np.arange(len(rows))
            blocks, places = np.divmod(rows, scheduler.capacity.media_rows)
            count += len(rows)
            yield np.stack((pages[blocks, 0], places))


def _add_cross_tiles(inputs: dict[str, np.ndarray], scheduler: Scheduler, batch: Batch) -> None:
    """A chunk is cut wherever an image begins. Its rows before the first see nothing."""
    size, groups = scheduler.capacity.page_size, scheduler.capacity.cross_groups
    tables, nothing = [inputs[PAGE_TABLES.name], np.full(groups, -1, np.int32)], inputs[PAGE_TABLES.name].size
    spans, offset = [], nothing + groups
    for row, start, end, items in _chunks(scheduler, batch):
        cuts, until = [*(max(each.item.start, start) for each in items), end], 0
        spans.append((row, cuts[0] - start, 0, nothing, end - start))
        for (item, _, last_slots), first, stop in zip(items, cuts, cuts[1:], strict=False):
            if item.end != until:  # those before it are seen no more
                table, blocks, until = offset, 0, item.end
            last_key = blocks * size + item.input.rows - 1
            spans.append((row + first - start, stop - first, last_key, table, end - start))
            tables.append(last_slots)
            offset, blocks = offset + len(last_slots), blocks + len(last_slots) // groups
    tiles = np.array([each for each in spans if each[1]], np.int32)  # with their chunk's length last
    decodes, prefills = tiles[tiles[:, 4] == 1, :4], cut_tiles(tiles[tiles[:, 4] > 1, :4], causal=False)
    inputs[MEDIA_PICKS.name][0] = np.where(tiles[:, 3] == nothing, -1, 0).repeat(tiles[:, 1])
    described = np.array([len(decodes), len(prefills)], np.int32), np.ascontiguousarray(decodes), prefills
    inputs |= {value.name: array for value, array in zip(CROSS_TILES, described, strict=True)}
    inputs[PAGE_TABLES.name] = np.concatenate(tables)
