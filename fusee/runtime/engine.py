"""The step loop: schedule, launch, then record the step before, so that the card never waits for the host."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from fusee.config import Settings
from fusee.errors import EngineError
from fusee.runtime.request import Request
from fusee.runtime.runner import Runner, StepResult
from fusee.runtime.scheduler import Batch, Scheduler
from fusee.runtime.scores import Scoring, plan_scoring, record_prompt_scores, record_scores
from fusee.runtime.step_builder import build_step, grammar_masks, row_edits


class Launched(NamedTuple):
    batch: Batch
    scoring: Scoring | None
    wait: Callable[[], StepResult]


class Engine:
    """Several threads may drive one engine. Their requests then share steps."""

    def __init__(self, runner: Runner, settings: Settings, end_tokens: Collection[int], token_limit: int) -> None:
        """Ids from `token_limit` on pad the model's vocabulary, and are never sampled."""
        self.runner, self.end_tokens, self.token_limit = runner, frozenset(end_tokens), token_limit
        caching = settings.enable_prefix_caching is not False
        self._new_scheduler = functools.partial(Scheduler, runner.capacity, end_tokens, caching)
        self._normalize = settings.logprobs_mode == "raw_logprobs"
        self._scheduler: Scheduler | None = self._new_scheduler()
        self._in_flight: Launched | None = None
        self._unfinished: set[Request] = set()
        self._lock = threading.RLock()

    def add(self, requests: Collection[Request]) -> None:
        with self._exclusive() as scheduler:
            self._unfinished.update(requests)
            scheduler.waiting.extend(requests)

    def step(self) -> None:
        with self._exclusive() as scheduler:
            earlier, self._in_flight = self._in_flight, None
            if batch := scheduler.schedule():
                scoring = plan_scoring(scheduler, batch, self._normalize)
                self.runner.run_body(build_step(scheduler, batch, self.token_limit), scheduler.pages.take_copies())
                if earlier and scheduler.reading_output:  # then the host's work on those tokens overlaps this body
                    self._record(scheduler, earlier)
                    earlier = None
                wait = self.runner.run_tail(row_edits(scheduler, batch), grammar_masks(scheduler, batch), scoring)
                self._in_flight = Launched(batch, scoring, wait)
            if earlier:
                self._record(scheduler, earlier)

    def is_finished(self, request: Request) -> bool:
        """Once this is true, no thread changes the request again."""
        with self._lock:
            return request.finish_reason is not None

    def abort(self, requests: Collection[Request]) -> None:
        """End those of the requests that are not yet finished."""
        with self._lock:
            if unfinished := self._unfinished.intersection(requests):
                with self._exclusive() as scheduler:
                    scheduler.abort(unfinished)
                    self._unfinished -= unfinished

    def close(self) -> None:
        with self._lock:
            if self._scheduler is not None:
                self._scheduler = self._in_flight = None
                self._unfinished.clear()
                self.runner.close()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[Scheduler]:
        with self._lock:
            if self._scheduler is None:
                raise EngineError("This engine is closed.")
            try:
                yield self._scheduler
            except BaseException:
                # Ctrl-C can land anywhere, and leave pages on offer that were never written. So start afresh.
                for request in self._unfinished:
                    request.finish_reason, request.seat = request.finish_reason or "abort", None
                self._scheduler, self._in_flight, self._unfinished = self._new_scheduler(), None, set()
                self.runner.drain()
                raise

    def _record(self, scheduler: Scheduler, launched: Launched) -> None:
        result = launched.wait()
        if result.scores:
            record_scores(scheduler, launched.batch, result.scores)
        if launched.scoring and result.prompt_scores:
            record_prompt_scores(launched.scoring, result.prompt_scores)
        self._unfinished.difference_update(scheduler.record(launched.batch, result.tokens))
