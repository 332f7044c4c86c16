"""Decide what each step computes.

A running request has a seat: one row in each array here, so that a step costs a few array operations, however
many requests it has. There are no prefill and decode phases. A request has tokens that are computed and tokens
that are not yet, and the oldest requests get the step's budget first.

A step is scheduled before the tokens of the one before it are known. Until `record`, such a token stands in
the array as -1 - seat, which the device resolves.
"""

import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from fusee.inputs.media_items import FOREVER
from fusee.runtime.media_pages import MediaPages
from fusee.runtime.page_tables import Capacity, PageTables
from fusee.runtime.request import Request
from fusee.runtime.shaping import Shaping


class Batch(NamedTuple):
    """A step's requests, each with `counts` rows from position `starts`."""

    seats: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    sampling: np.ndarray  # the indices of those that reach their last token, and so yield one
    tickets: np.ndarray  # of those: which occupant of the seat the token is for


class Recorded(NamedTuple):
    labels: np.ndarray
    tokens: np.ndarray  # one for each label; -1 if none could be sampled
    finished: list[Request]


class Scheduler:
    def __init__(
        self, capacity: Capacity, end_tokens: Collection[int], prefix_caching: bool, gentle_rows: int = 0
    ) -> None:
        """`gentle_rows`, if not 0, is the most that a step computes while any request is decoding."""
        self._gentle_rows = min(gentle_rows or capacity.max_tokens, capacity.max_tokens)
        self.capacity, self.pages = capacity, PageTables(capacity, prefix_caching)
        self.media = MediaPages(capacity, self.pages.pool)
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}  # by seat, oldest first
        self._end_tokens = np.array([-1, *end_tokens], np.int32)  # -1 is a failed sample
        seats = capacity.max_sequences
        self._free_seats = list(reversed(range(seats)))
        self.tokens = np.zeros((seats, capacity.max_model_len), np.int32)
        self.known = np.zeros(seats, np.int32)  # tokens that the host has
        self._length = np.zeros(seats, np.int32)  # with the one in flight
        self._computed = np.zeros(seats, np.int32)  # or scheduled
        self._limit = np.zeros(seats, np.int32)
        self._tickets = np.zeros(seats, np.int64)
        self._labels = np.zeros(seats, np.int64)
        self.is_beam = np.zeros(seats, bool)
        self.temperatures = np.zeros(seats, np.float32)
        self.seeds = np.zeros(seats, np.uint64)
        self.logprobs = np.zeros(seats, np.int32)  # -1 for none
        self.scores_prompt = np.zeros(seats, bool)
        self.shaping = np.zeros((seats, len(Shaping().row())), np.float32)
        self._watched = np.zeros(seats, bool)  # each of its tokens needs a look
        self.uncounted: set[int] = set()  # seats with penalties, whose tokens the device has not been told yet
        self.barred: dict[int, frozenset[int] | None] = {}  # seats whose biases may change: what the device now bars
        self.reading_output: set[int] = set()  # seats whose next token depends on the host seeing their last
        self.preemptions = 0

    def schedule(self) -> Batch | None:
        seats, counts, budget, preempted = self._continue_running()
        if self.waiting and not preempted:
            admitted = np.array(self._admit(budget - int(counts.sum())), np.int32).reshape(-1, 2)
            seats, counts = np.concatenate((seats, admitted[:, 0])), np.concatenate((counts, admitted[:, 1]))
        if not len(seats):
            resting = [seat for seat, request in self.running.items() if request.finish_reason] if self.waiting else []
            for seat in resting:  # these beams wait for others of their search, which wait for their seats or pages
                self._unseat(seat)
            return self.schedule() if resting else None
        starts = self._computed[seats]
        ends = self._computed[seats] = starts + counts
        sampling = np.flatnonzero(ends == self._length[seats])
        sampled = seats[sampling]
        self.tokens[sampled, ends[sampling]] = -1 - sampled
        self._length[sampled] += 1
        return Batch(seats, starts, counts, sampling, self._tickets[sampled])

    def current(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """The batch's samples whose requests have not since left their seats, and those seats."""
        seats = batch.seats[batch.sampling]
        samples = np.flatnonzero(self._tickets[seats] == batch.tickets)
        return samples, seats[samples]

    def record(self, batch: Batch, sampled: np.ndarray) -> Recorded:
        """Take in a step's tokens."""
        samples, seats = self.current(batch)
        tokens, positions = sampled[samples], self.known[seats]
        self.tokens[seats, positions] = tokens
        self.known[seats] = positions + 1
        full, ends = positions + 1 == self._limit[seats], (tokens[:, None] == self._end_tokens).any(1)
        finished, notable = [], np.flatnonzero(full | ends | self._watched[seats])
        facts = (each[notable].tolist() for each in (seats, tokens, ends, full))
        for index, seat, token, ended, at_limit in zip(notable.tolist(), *facts, strict=True):
            request = self.running[seat]
            if token < 0 or (request.constraint and not request.constraint.accepts(token, ended)):
                self.known[seat] -= 1
                request.finish_reason, tokens[index] = "error", -1
                del request.scores[-1:]
            elif (ended and not request.ignore_eos) or token in request.stop_tokens:
                request.finish_reason, request.end_token = "stop", token
            elif request.watcher and request.watcher(token):
                request.finish_reason = "stop"
            elif at_limit:
                request.finish_reason = "length"
            else:
                continue
            finished.append(request if request.search and request.finish_reason == "length" else self._unseat(seat))
        return Recorded(self._labels[seats], tokens, finished)

    def branch(self, beams: Sequence[Request], choices: Sequence[tuple[int, int]]) -> list[Request]:
        """Replace finished beams by their children, each given as its parent's index and its last token.

        A parent goes on as its first child. The others take over the seats of beams that have no child.
        """
        heirs = {parent: place for place, (parent, _) in reversed(list(enumerate(choices)))}
        spare = [beam.seat for index, beam in enumerate(beams) if index not in heirs and beam.seat is not None]
        children = [
            beams[parent] if heirs[parent] == place else self._copy(beams[parent], spare)
            for place, (parent, _) in enumerate(choices)
        ]
        for seat in spare:
            self._unseat(seat)
        for beam, (_, token) in zip(children, choices, strict=True):
            if beam.seat is None:  # it will find what it can in the prefix cache
                beam.tokens[-1] = token
                self.waiting.appendleft(beam)
            else:
                self.tokens[beam.seat, beam.limit - 1], self._limit[beam.seat] = token, beam.limit + 1
            beam.limit, beam.finish_reason = beam.limit + 1, None
        return children

    def abort(self, requests: Collection[Request]) -> None:
        queued = any(request.seat is None for request in requests)
        for request in requests:
            request.finish_reason = request.finish_reason or "abort"
            if request.seat is not None:
                self._unseat(request.seat)
        if queued:
            self.waiting = deque(request for request in self.waiting if request.finish_reason is None)

    def _copy(self, beam: Request, spare: list[int]) -> Request:
        tokens, computed = beam.tokens if beam.seat is None else self.tokens[beam.seat, : beam.limit], beam.limit - 1
        if beam.seat is not None and spare:  # which is just as long, and differs only in its tokens and pages
            copy = self.running[seat := spare.pop()]
            self.pages.fork(beam.seat, seat, computed)
            self.tokens[seat, : beam.limit], copy.page_keys = tokens, beam.page_keys[:]
            return copy
        copy = Request(tokens.copy(), beam.limit, ignore_eos=True, logprobs=beam.logprobs, search=beam.search)
        copy.salt, copy.page_keys, copy.media = beam.salt, beam.page_keys[:], beam.media
        if beam.seat is not None and self._free_seats and self.pages.fork(beam.seat, self._free_seats[-1], computed):
            self._seat(copy, self._free_seats.pop(), computed)
        return copy

    def _continue_running(self) -> tuple[np.ndarray, np.ndarray, int, bool]:
        """The seats that run, their counts of rows, the step's budget, and whether any had to give up its pages."""
        seats = np.fromiter(self.running, np.int32, len(self.running))
        if not self.running:  # the card is idle, so this is time to the first token
            return seats, seats, self.capacity.max_tokens, False
        starts, lengths = self._computed[seats], self._length[seats]
        wanted = np.where(lengths < self._limit[seats], lengths - starts, 0)
        budget = self.capacity.max_tokens
        if self._gentle_rows < budget and (decoding := int(np.count_nonzero(wanted == 1))):
            budget = min(max(self._gentle_rows, 2 * decoding), budget)
        counts = np.minimum(wanted, budget - (wanted.cumsum(dtype=np.int32) - wanted))
        ends = starts + counts
        self.pages.expire(seats, starts)
        for index in np.flatnonzero(
            (counts > 0) & (ends > np.minimum(self.pages.reach, self.media.due)[seats])
        ).tolist():
            seat, start, end = int(seats[index]), int(starts[index]), int(ends[index])
            while index < len(self.running):
                if granted := self._provide(seat, self.running[seat], start, end):
                    counts[index], ends[index] = granted - start, granted
                    break
                if (youngest := self._unseat(next(reversed(self.running)))).finish_reason is None:
                    self.waiting.appendleft(youngest)
                    self.preemptions += 1
        chosen = np.flatnonzero(counts[: len(self.running)] > 0)
        for index in chosen[counts[chosen] > 1].tolist():
            self._publish(int(seats[index]), int(ends[index]))
        return seats[chosen], counts[chosen], budget, len(self.running) < len(seats)

    def _admit(self, budget: int) -> list[tuple[int, int]]:
        admitted = []
        while self.waiting and self._free_seats and budget > 0 and not self.media.is_busy:
            request, seat = self.waiting[0], self._free_seats[-1]
            cached = self.pages.admit(seat, request)
            if cached is None:
                break
            # In a window, cached pages do not lower the need.
            if not (end := self._provide(seat, request, cached, min(len(request.tokens), cached + budget))):
                self.pages.release(seat)
                break
            self._seat(self.waiting.popleft(), self._free_seats.pop(), cached)
            self._publish(seat, end)
            admitted.append((seat, end - cached))
            budget -= end - cached
        return admitted

    def _provide(self, seat: int, request: Request, start: int, end: int) -> int:
        """Pages for these rows and their media. Returns the end of the rows that may run, or 0 if none may."""
        return self.pages.extend(seat, end) and self.media.claim(seat, request, start, end)

    def _seat(self, request: Request, seat: int, cached: int) -> None:
        self.running[seat], request.seat = request, seat
        if request.cached_tokens is None:
            request.cached_tokens, request.seated_at = cached, time.monotonic()
        self._labels[seat], self.is_beam[seat] = request.label, request.search is not None
        self.tokens[seat, : len(request.tokens)] = request.tokens
        self.known[seat] = self._length[seat] = len(request.tokens)
        self._computed[seat], self._limit[seat] = cached, request.limit
        self.media.due[seat] = 0 if request.media else FOREVER
        self.temperatures[seat], self.seeds[seat] = request.temperature, request.seed
        self.logprobs[seat] = -1 if request.logprobs is None else request.logprobs
        self.scores_prompt[seat] = request.lacks_prompt_scores
        self._watched[seat] = bool(request.watcher or request.stop_tokens or request.constraint)
        self.shaping[seat] = request.shaping.row() if request.shaping else 0
        if request.shaping and request.shaping.penalized:
            self.uncounted.add(seat)
        if request.shaping and request.shaping.biased:
            self.barred[seat] = None
        if request.shaping and request.shaping.reads_output:
            self.reading_output.add(seat)

    def _unseat(self, seat: int) -> Request:
        """A token in flight is dropped. Its step may still write the freed pages, but before any later step does."""
        self._publish(seat, int(self._computed[seat]))
        self.pages.release(seat)
        self.media.release(seat)
        self._tickets[seat] += 1
        self._free_seats.append(seat)
        self.uncounted.discard(seat)
        self.reading_output.discard(seat)
        self.barred.pop(seat, None)
        request = self.running.pop(seat)
        request.tokens, request.seat = self.tokens[seat, : self.known[seat]].copy(), None
        return request

    def _publish(self, seat: int, computed: int) -> None:
        self.pages.publish(seat, self.running[seat], self.tokens[seat, : min(computed, self.known[seat])])
