"""The step loop: schedule, launch, then record the step before, so that the card never waits for the host."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator

from fusee.config import Settings
from fusee.errors import EngineError
from fusee.runtime.request import Request, Scores
from fusee.runtime.runner import Runner, Scorer, StepResult
from fusee.runtime.scheduler import Batch, Scheduler
from fusee.runtime.scores import score
from fusee.runtime.step_builder import build_step


class Engine:
    """Several threads may drive one engine. Their requests then share steps."""

    def __init__(self, runner: Runner, settings: Settings, end_tokens: Collection[int]) -> None:
        self.runner = runner
        caching = settings.enable_prefix_caching is not False
        self._new_scheduler = functools.partial(Scheduler, runner.capacity, end_tokens, caching)
        self._normalize = settings.logprobs_mode == "raw_logprobs"
        self._scheduler: Scheduler | None = self._new_scheduler()
        self._in_flight: tuple[Batch, Callable[[], StepResult]] | None = None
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
                self._in_flight = (
                    batch,
                    self.runner.launch(build_step(scheduler, batch), self._scorer(scheduler, batch)),
                )
            if earlier:
                batch, result = earlier[0], earlier[1]()
                if result.scores:
                    _record_scores(scheduler, batch, result)
                self._unfinished.difference_update(scheduler.record(batch, result.tokens))

    def generated(self, request: Request, skip: int) -> tuple[list[int], bool]:
        """A request's output from its `skip`th token on, and whether that is all."""
        with self._exclusive() as scheduler:
            seat = request.seat
            tokens = request.tokens if seat is None else scheduler.tokens[seat, : scheduler.known[seat]]
            return tokens[request.prompt_length + skip :].tolist(), request.finish_reason is not None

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

    def _scorer(self, scheduler: Scheduler, batch: Batch) -> Scorer | None:
        top = int(scheduler.logprobs[batch.seats[batch.sampling]].max(initial=-1))
        return None if top < 0 else functools.partial(score, top=top, normalize=self._normalize)


def _record_scores(scheduler: Scheduler, batch: Batch, result: StepResult) -> None:
    tokens, values, ranks = result.scores
    for sample, seat in zip(*(each.tolist() for each in scheduler.current(batch)), strict=True):
        request = scheduler.running[seat]
        if request.logprobs is not None and result.tokens[sample] >= 0:
            kept = sample, slice(request.logprobs + 1)
            request.scores.append(Scores(tokens[kept].copy(), values[kept].copy(), int(ranks[sample])))
