"""Answer one job: follow its choices through the engine, and give the reply whole or in chunks."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from fusee.generation import Generation
from fusee.runtime.request import ListedScores
from fusee.server.choices import Choice, Delta
from fusee.server.engine_link import EngineLink, Feed
from fusee.server.forms import Form, joined
from fusee.server.intake import Job
from fusee.server.messages import Submit
from fusee.server.metrics import Metrics, Times
from fusee.server.options import ServerOptions

TURN = 2048  # tokens and log-probabilities that are handled before other requests get a turn
CHOICE_COST = 8  # of looking at a choice at all, in the same unit


class Service(NamedTuple):
    """What all replies share."""

    options: ServerOptions
    generation: Generation
    link: EngineLink
    metrics: Metrics


class Reply:
    def __init__(self, service: Service, job: Job, form: Callable[..., Form], name: str, arrived: float) -> None:
        """This starts the job. `close` must follow."""
        self._service, self._job, self._form, self._arrived = service, job, form(service.generation, job), arrived
        parameters, sampling, grammar = job.checked
        self._n, self._cost = parameters.n, 1 + 4 * (sampling.logprobs or 0)
        orders = [service.generation.order(each, parameters.max_tokens, parameters.seed) for each in job.prompts]
        submit = Submit(0, orders, parameters.n, sampling, grammar, job.thinking, job.beams)
        self._run = service.link.submit(submit, eager=job.shown.stream or bool(parameters.stop))
        self._choices: dict[int, Choice] = {}
        self._unfinished, self._generated, self._cached, self._spent = job.choices, 0, 0, 0
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in job.prompts)
        self._head = {
            "id": f"{self._form.prefix}-{name}",
            "object": self._form.kinds[job.shown.stream],
            "created": int(time.time()),
            "model": service.options.served_model_name[0],
        }

    def close(self) -> None:
        self._service.link.release(self._run.labels)
        error, ran = self._run.error, any(feed.began for feed in self._run.feeds)
        if ran or error is None or error.status >= 500:  # a refused request does not count
            self._service.metrics.count_unfinished("error" if error else "abort", self._unfinished)

    async def whole(self) -> bytes:
        deltas: list[list[Delta]] = [[] for _ in self._run.feeds]
        while self._unfinished:
            for feed in await self._run.news():
                if delta := await self._advance(feed):
                    deltas[feed.index].append(delta)
        reply, entries = self._head | {"usage": self._usage()}, []
        for index, pieces in enumerate(deltas):
            entry = self._form.entry(index, whole := joined(pieces), self._choices[index])
            self._form.place_prompt_facts(reply, entry, await self._prompt_facts(index))
            entries.append(msgspec.Raw(msgspec.json.encode(entry)))
            await self._spend(CHOICE_COST + len(whole.scores))
        return msgspec.json.encode(reply | {"choices": entries})

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        """Server-sent events, as many at a time as are ready."""
        events: list[bytes] = []
        while self._unfinished:
            for feed in await self._run.news():
                is_first = feed.index not in self._choices
                if not (delta := await self._advance(feed)):
                    continue
                entry = self._form.entry(feed.index, delta, self._choices[feed.index])
                opening = self._form.opening(feed.index) if is_first else None
                chunks = [self._head | {"choices": [each]} for each in (opening, entry) if each]
                if is_first:
                    self._form.place_prompt_facts(chunks[0], entry, await self._prompt_facts(feed.index))
                if self._job.shown.running_usage:
                    chunks = [each | {"usage": self._usage()} for each in chunks]
                events += map(event, chunks)
            if events and self._unfinished:
                yield b"".join(events)
                events = []
        usage = [event(self._head | {"choices": [], "usage": self._usage()})] if self._job.shown.usage else []
        yield b"".join([*events, *usage, DONE])

    async def _advance(self, feed: Feed) -> Delta | None:
        """Take in what has come for a choice."""
        job, choice, opening = self._job, self._choices.get(feed.index), None
        if choice is None:
            choice, opening = await self._begin(feed)
        if self._run.error:  # it came while others had their turn, and a failed sample is no token
            raise self._run.error
        if choice.finish_reason or not feed.tokens:
            return None
        count = max(TURN // self._cost, 1)
        tokens, scores = feed.tokens[:count], feed.scores[:count]
        del feed.tokens[:count], feed.scores[:count]
        if feed.tokens:
            self._run.wake(feed)
        if job.shown.output:
            delta = choice.advance(tokens, None if feed.tokens else feed.ended)
        else:
            delta, choice.finish_reason = Delta(), "length"
        delta.scores += map(self._form.score, scores[: len(delta.tokens)])
        self._generated += len(delta.tokens)
        if choice.finish_reason:
            self._finish(feed, choice)
        await self._spend(CHOICE_COST + len(tokens) * self._cost)
        return joined([opening, delta]) if opening else delta

    async def _begin(self, feed: Feed) -> tuple[Choice, Delta | None]:
        job, (number, nth) = self._job, divmod(feed.index, self._n)
        choice = self._choices[feed.index] = Choice(self._service.generation, job, job.prompts[number])
        cached = feed.began.cached_tokens if feed.began else 0
        self._service.metrics.count_prompt(len(job.prompts[number].tokens), cached, self._times(feed))
        self._cached += 0 if nth else cached
        if job.echoes is None:
            return choice, None
        echo = Delta(job.echoes[number])
        if self._form.scores_echo and job.checked.sampling.logprobs is not None:
            first: ListedScores = [int(job.prompts[number].tokens[0])], [], 0
            echo.scores = await self._each(self._form.score, [first, *self._prompt_scores(feed.index)])
        return choice, echo

    def _finish(self, feed: Feed, choice: Choice) -> None:
        _, _, link, metrics = self._service
        link.release([self._run.labels[feed.index]])
        self._unfinished -= 1
        metrics.count_choice(str(choice.finish_reason), choice.count, self._times(feed), time.monotonic())
        if not self._unfinished:
            longest = max(each.count for each in self._choices.values())
            metrics.count_request(self._n, self._job.checked.parameters.max_tokens or 0, longest)

    def _times(self, feed: Feed) -> Times:
        return Times(self._arrived, feed.began.seated_at if feed.began else self._arrived, feed.first_at)

    def _prompt_scores(self, index: int) -> list[ListedScores]:
        """A prompt's first choice scores it, and no other choice of it has a token sooner."""
        began = self._run.feeds[index - index % self._n].began
        return began.prompt_scores if began else []

    async def _prompt_facts(self, index: int) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if self._job.shown.token_ids:
            facts["prompt_token_ids"] = self._job.prompts[index // self._n].tokens.tolist()
        if self._job.shown.prompt_logprobs:
            logprobs = self._service.generation.logprobs
            facts["prompt_logprobs"] = [None, *await self._each(logprobs, self._prompt_scores(index))]
        return facts

    def _usage(self) -> dict[str, Any]:
        prompt, generated = self._prompt_tokens, self._generated
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        }
        if self._service.options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self._cached}
        return usage

    async def _each(self, convert: Callable[[ListedScores], Any], positions: Sequence[ListedScores]) -> list[Any]:
        converted = []
        for scores in positions:
            converted.append(convert(scores))
            await self._spend(2 * len(scores[0]))
        return converted

    async def _spend(self, cost: int) -> None:
        self._spent += cost
        if self._spent >= TURN:
            self._spent = 0
            await asyncio.sleep(0)


DONE = b"data: [DONE]\n\n"


def event(chunk: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(chunk)
