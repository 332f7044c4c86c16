"""The HTTP process's end of the line to the engine: send orders, and deal each step's tokens out to their requests."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

from fusee.framing import Unframer, framed
from fusee.runtime.request import ListedScores
from fusee.server.failures import ApiError
from fusee.server.messages import Abort, Began, Ended, Refused, Step, Submit
from fusee.server.metrics import Metrics


class Feed:
    """What has come for one choice, and is not yet text."""

    __slots__ = "began", "ended", "first_at", "index", "run", "scores", "tokens"

    def __init__(self, run: "Run", index: int) -> None:
        self.run, self.index, self.first_at = run, index, 0.0
        self.tokens: list[int] = []
        self.scores: list[ListedScores] = []
        self.began: Began | None = None
        self.ended: Ended | None = None


class Run:
    """One HTTP request in the engine."""

    def __init__(self, labels: range, eager: bool) -> None:
        self.labels, self.eager = labels, eager  # if not eager, it hears of a choice only when that ends
        self.feeds = [Feed(self, index) for index in range(len(labels))]
        self._news: dict[Feed, None] = {}
        self._woken = asyncio.Event()
        self.error: ApiError | None = None

    def wake(self, feed: Feed) -> None:
        self._news[feed] = None
        self._woken.set()

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self._woken.set()

    async def news(self) -> Iterable[Feed]:
        """Whatever came while the caller was busy comes as one piece. So a busy server does less for each token."""
        await self._woken.wait()
        if self.error:
            raise self.error
        self._woken.clear()
        news, self._news = self._news, {}
        return news


class EngineLink(asyncio.Protocol):
    def __init__(self, unframer: Unframer, metrics: Metrics) -> None:
        self._unframer, self._metrics = unframer, metrics
        self._feeds: dict[int, Feed] = {}  # by label, while the engine works on them
        self._next_label = self._silent_seconds = 0
        self.failure: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.fail(ApiError(500, "The engine's process has died."))

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        for message in self._unframer.feed(data):
            if not isinstance(message, Refused):
                self._deal(message)
            elif feed := self._feeds.get(message.label):
                feed.run.fail(ApiError(400, message.reason))

    def submit(self, submit: Submit, eager: bool) -> Run:
        """The caller must `release` all its choices."""
        if self.failure.done():
            raise ApiError(503, str(self.failure.result()))
        submit.label = self._next_label
        self._transport.write(framed(submit))
        run, self._next_label = Run(submit.labels, eager), submit.labels.stop
        self._feeds.update(zip(run.labels, run.feeds, strict=True))
        return run

    def release(self, labels: Iterable[int]) -> None:
        """Abort those that have not ended."""
        if (unended := [label for label in labels if self._feeds.pop(label, None)]) and not self.failure.done():
            self._transport.write(framed(Abort(unended)))

    def fail(self, error: ApiError) -> None:
        """End every request, now and later, with an error."""
        if not self.failure.done():
            self.failure.set_result(error)
            for feed in self._feeds.values():
                feed.run.fail(ApiError(error.status, str(error)))

    async def watch(self, seconds: int) -> None:
        """Counts its own ticks, so that a pause of the whole machine is not taken for a hung step."""
        while self._silent_seconds <= seconds:
            await asyncio.sleep(1)
            self._silent_seconds += 1
        self.fail(ApiError(500, f"The engine has not finished a step in {seconds} s (--step-timeout)."))

    def _deal(self, step: Step) -> None:
        find, now = self._feeds.get, time.monotonic()
        self._metrics.count_step(step)
        for began in step.began:
            if feed := find(began.label):
                feed.began, feed.first_at = began, now
        for label, token in zip(step.labels, step.tokens, strict=True):
            if feed := find(label):
                if not feed.tokens and feed.run.eager:
                    feed.run.wake(feed)
                feed.tokens.append(token)
        for label, scores in step.scores:
            if feed := find(label):
                feed.scores.append(scores)
        for ended in step.ended:
            if feed := self._feeds.pop(ended.label, None):
                feed.ended = ended
                feed.run.wake(feed)
                if ended.problem:
                    feed.run.fail(ApiError(400, f"structured_outputs cannot be enforced: {ended.problem}"))
                elif ended.reason == "error":
                    feed.run.fail(ApiError(500, "No token could be sampled: all were barred, or had no finite logit."))
