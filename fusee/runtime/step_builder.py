"""Describe a scheduled batch as the arrays that a program reads (`kernels/step_inputs.py`)."""

import numpy as np

from fusee.kernels import step_inputs as fields
from fusee.runtime.scheduler import Batch, Scheduler
from fusee.runtime.shaping import Masks, RowEdit, biases_edit, counts_edit


def build_step(scheduler: Scheduler, batch: Batch, token_limit: int) -> dict[str, np.ndarray]:
    seats, starts, counts, sampling, _ = batch
    page_size, tables = scheduler.capacity.page_size, scheduler.pages.tables
    ends, row_ends = starts + counts, counts.cumsum(dtype=np.int32)
    used = tables[seats, : -(-int(ends.max()) // page_size)]
    tiles = np.empty((len(seats), 4), np.int32)
    tiles[:, 0], tiles[:, 1], tiles[:, 2] = row_ends - counts, counts, starts
    tiles[:, 3] = np.arange(0, used.size, used[0].size)
    if row_ends[-1] == len(seats):
        row_seats, positions, decode_tiles, prefill_tiles = seats, starts, tiles, tiles[:0]
    else:
        row_seats = seats.repeat(counts)
        positions = np.arange(row_ends[-1], dtype=np.int32) + (ends - row_ends).repeat(counts)
        decode_tiles, prefill_tiles = tiles[counts == 1], cut_tiles(tiles[counts > 1])
    decode_tiles = decode_tiles[(-decode_tiles[:, 2]).argsort(kind="stable")]  # or a long one could start last
    pages, offsets = np.divmod(positions, page_size)
    slots = tables[row_seats, pages] * page_size + offsets[:, None]  # [rows, groups]
    sampled = seats[sampling]
    return {
        fields.FED_TOKENS.name: scheduler.tokens[row_seats, positions][None],
        fields.POSITIONS.name: positions[None],
        **{fields.cache_slots(group).name: slots[:, group].copy() for group in range(slots.shape[1])},
        fields.TILE_COUNTS.name: np.array([len(decode_tiles), len(prefill_tiles)], np.int32),
        fields.DECODE_TILES.name: decode_tiles,
        fields.PREFILL_TILES.name: prefill_tiles,
        fields.PAGE_TABLES.name: used.ravel(),
        fields.SAMPLE_ROWS.name: row_ends[sampling] - 1,
        fields.SAMPLE_SEATS.name: sampled,
        fields.TEMPERATURES.name: scheduler.temperatures[sampled],
        fields.NOISE_KEYS.name: _noise_keys(scheduler.seeds[sampled], ends[sampling]),
        fields.SHAPING.name: scheduler.shaping[sampled],
        fields.SCORES_PROMPTS.name: np.array([scheduler.scores_prompt[seats].any()], np.int32),
        fields.TOKEN_LIMIT.name: np.array([token_limit], np.int32),
    }


def row_edits(scheduler: Scheduler, batch: Batch, token_limit: int) -> list[RowEdit]:
    """What must change in the seats' counts and biases before this step samples."""
    edits = []
    while scheduler.uncounted:  # seated in this step, so none of their tokens is in flight
        request = scheduler.running[seat := scheduler.uncounted.pop()]
        prompt, output = np.split(request.tokens, [request.prompt_length])
        edits.append(counts_edit(seat, prompt[prompt < token_limit], output))  # an image's token may have no logit
    for index in batch.sampling[scheduler.current(batch)[0]].tolist() if scheduler.barred else ():
        request = scheduler.running[seat := int(batch.seats[index])]
        if seat in scheduler.barred and request.shaping:
            output = scheduler.tokens[seat, request.prompt_length : batch.starts[index] + batch.counts[index]]
            if (barred := request.shaping.barred(output)) != scheduler.barred[seat]:
                edits.append(biases_edit(seat, request.shaping, barred))
            scheduler.barred[seat] = barred
            if len(output) >= request.shaping.min_tokens and seat not in scheduler.reading_output:
                del scheduler.barred[seat]
    return edits


def grammar_masks(scheduler: Scheduler, batch: Batch) -> Masks | None:
    """For the samples whose requests have a constraint. All their earlier tokens have been recorded."""
    if not scheduler.reading_output:
        return None
    requests = (
        (scheduler.running[seat], sample)
        for sample, seat in zip(*map(np.ndarray.tolist, scheduler.current(batch)), strict=True)
    )
    constraints = [(request.constraint, sample) for request, sample in requests if request.constraint]
    return constraints[0][0].grammars.masks(constraints, len(batch.sampling)) if constraints else None


def cut_tiles(spans: np.ndarray, causal: bool = True) -> np.ndarray:
    """Split each request's rows into tiles of at most TILE_ROWS."""
    pieces = -(-spans[:, 1] // fields.TILE_ROWS)
    tiles = spans.repeat(pieces, 0)
    skipped = (np.arange(len(tiles)) - (pieces.cumsum() - pieces).repeat(pieces)) * fields.TILE_ROWS
    tiles[:, 0] += skipped
    tiles[:, 1] = np.minimum(tiles[:, 1] - skipped, fields.TILE_ROWS)
    tiles[:, 2] += skipped * causal
    return tiles


def _noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """[samples, 2]: the SplitMix64 generator's output for each seed, at the position to be sampled."""
    state = seeds + positions.astype(np.uint64) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    keys: np.ndarray = (state ^ (state >> 31)).view(np.int32).reshape(-1, 2)
    return keys
