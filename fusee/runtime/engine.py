"""The step loop: schedule, launch, then record the step before, so that the card never waits for the host."""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from fusee.config import Settings
from fusee.errors import EngineError
from fusee.runtime.beam_search import BeamSearch
from fusee.runtime.media_step import add_media
from fusee.runtime.request import Request
from fusee.runtime.runner import Runner, StepResult
from fusee.runtime.scheduler import Batch, Scheduler
from fusee.runtime.scores import Scoring, plan_scoring, record_prompt_scores, record_scores
from fusee.runtime.step_builder import build_step, grammar_masks, row_edits
from fusee.torch_modes import plain_thread_modes

type Work = Request | BeamSearch


class Launched(NamedTuple):
    batch: Batch
    scoring: Scoring | None
    wait: Callable[[], StepResult]


class Progress(NamedTuple):
    """What one step gave. Beams have the label -1."""

    labels: np.ndarray
    tokens: np.ndarray
    finished: list[Work]
    rows: int  # that it computed


class Load(NamedTuple):
    running: int
    waiting: int
    cache_usage: float  # the share of pages that requests hold
    preemptions: int  # so far


class Engine:
    """Several threads may drive one engine. Their requests then share steps."""

    def __init__(
        self, runner: Runner, settings: Settings, end_tokens: Collection[int], token_limit: int, gentle_rows: int = 0
    ) -> None:
        """Ids from `token_limit` on pad the model's vocabulary, and are never sampled. See also `Scheduler`."""
        self.runner, self.end_tokens, self.token_limit = runner, frozenset(end_tokens), token_limit
        caching = settings.enable_prefix_caching is not False
        self._new_scheduler = functools.partial(Scheduler, runner.capacity, end_tokens, caching, gentle_rows)
        self._normalize = settings.logprobs_mode == "raw_logprobs"
        self._scheduler: Scheduler | None = self._new_scheduler()
        self._in_flight: Launched | None = None
        self._unfinished: set[Work] = set()
        self._searches: set[BeamSearch] = set()  # that have begun
        self._later_searches: deque[BeamSearch] = deque()
        self._aborted: deque[Work] = deque()
        self._lock, self._process = threading.RLock(), os.getpid()

    def add(self, work: Collection[Work]) -> None:
        with self._exclusive() as scheduler:
            self._unfinished.update(work)
            scheduler.waiting.extend(each for each in work if isinstance(each, Request))
            self._later_searches.extend(each for each in work if isinstance(each, BeamSearch))

    def step(self) -> Progress | None:
        """Launch a step, and return the outcome of the one before."""
        with self._exclusive() as scheduler, plain_thread_modes():
            earlier, self._in_flight, progress = self._in_flight, None, None
            if earlier and self._searches and scheduler.is_beam[earlier.batch.seats].all():
                progress, earlier = self._record(scheduler, earlier), None  # or searches would take turns
            self._begin_searches(scheduler)
            if batch := scheduler.schedule():
                scoring = plan_scoring(scheduler, batch, self._normalize, self.token_limit)
                inputs = build_step(scheduler, batch, self.token_limit)
                media = add_media(inputs, scheduler, batch) if scheduler.capacity.media_rows else None
                self.runner.run_body(inputs, scheduler.pages.take_copies(), media)
                if earlier and scheduler.reading_output:  # then the host's work on those tokens overlaps this body
                    progress, earlier = self._record(scheduler, earlier), None
                edits, masks = row_edits(scheduler, batch, self.token_limit), grammar_masks(scheduler, batch)
                wait = self.runner.run_tail(edits, masks, scoring)
                self._in_flight = Launched(batch, scoring, wait)
            return self._record(scheduler, earlier) if earlier else progress

    def is_finished(self, work: Work) -> bool:
        """Once this is true, no thread changes the work again."""
        with self._lock:
            return work.finish_reason is not None

    @property
    def load(self) -> Load:
        with self._exclusive() as scheduler:
            usage = 1 - scheduler.pages.pool.available / (scheduler.capacity.pages - 1)
            waiting = len(scheduler.waiting) + len(self._later_searches)
            return Load(len(scheduler.running), waiting, usage, scheduler.preemptions)

    def abort(self, work: Collection[Work]) -> None:
        """End what is not yet finished of this work, before the engine next does anything.

        It cannot act now, or take the lock: the collector ends a dropped stream in any thread, even inside a step.
        """
        self._aborted.extend([each for each in work if each.finish_reason is None])

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child's exit must leave its parent's ranks alone
            return
        with self._lock:
            if self._scheduler is not None:
                self._scheduler = self._in_flight = None
                self._forget(set(self._unfinished))
                self.runner.close()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[Scheduler]:
        if os.getpid() != self._process:  # the threads that it would wait for are gone
            raise EngineError("This process was forked from the one that made the engine, and cannot use it.")
        with self._lock:
            if self._scheduler is None:
                raise EngineError("This engine is closed.")
            try:
                if self._aborted:
                    self._end_aborted(self._scheduler)
                yield self._scheduler
            except BaseException as error:
                # Ctrl-C can land anywhere, and leave pages on offer that were never written. So start afresh.
                self._forget(set(self._unfinished), "error" if isinstance(error, Exception) else "abort")
                self._scheduler, self._in_flight = self._new_scheduler(), None
                self.runner.drain()
                raise

    def _end_aborted(self, scheduler: Scheduler) -> None:
        unfinished = self._unfinished.intersection([self._aborted.popleft() for _ in range(len(self._aborted))])
        parts = ([each] if isinstance(each, Request) else each.requests for each in unfinished)
        scheduler.abort([request for requests in parts for request in requests])
        self._forget(unfinished)

    def _forget(self, work: set[Work], reason: str = "abort") -> None:
        for each in work:
            each.finish_reason = each.finish_reason or reason
        self._unfinished -= work
        self._searches -= work
        if self._later_searches:
            self._later_searches = deque(each for each in self._later_searches if each not in work)

    def _begin_searches(self, scheduler: Scheduler) -> None:
        """As many as have seats for all their beams, and at least one."""
        while self._later_searches:
            beams = sum(each.asked.beam_width for each in (*self._searches, self._later_searches[0]))
            if self._searches and beams > scheduler.capacity.max_sequences:
                return
            self._searches.add(search := self._later_searches.popleft())
            scheduler.waiting.extend(search.requests)

    def _record(self, scheduler: Scheduler, launched: Launched) -> Progress:
        result = launched.wait()
        if result.scores is not None:
            record_scores(scheduler, launched.batch, result.scores)
        if launched.scoring and result.prompt_scores is not None:
            record_prompt_scores(launched.scoring, result.prompt_scores)
        labels, tokens, ended = scheduler.record(launched.batch, result.tokens)
        finished: list[Work] = [request for request in ended if not request.search]
        for search in dict.fromkeys(request.search for request in ended):
            if search and all(request.finish_reason for request in search.requests):
                search.requests = scheduler.branch(search.requests, search.select())
                if not search.requests:
                    self._searches.remove(search)
                    finished.append(search)
        self._unfinished.difference_update(finished)
        return Progress(labels, tokens, finished, int(launched.batch.counts.sum()))
