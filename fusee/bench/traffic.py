"""Fixed HTTP workloads, for any server with OpenAI's completions route and vLLM's `ignore_eos`.

Published figures rest on these definitions: add workloads, but do not change them.
"""

import asyncio
import itertools
import json
import random
import re
import statistics
import time
from collections.abc import Iterable
from typing import NamedTuple

import aiohttp

from fusee.errors import EngineError

type Figures = dict[str, tuple[float, str]]  # by workload: the value and its unit

SOME_TEXT = re.compile(rb'"text": ?"[^"]')


class Timing(NamedTuple):
    """Of one stream, in seconds."""

    ttft: float  # to the first text
    pause: float  # the longest between two chunks
    total: float


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, model: str) -> None:
        self._session, self._model = session, model

    async def stream(self, prompt_length: int, length: int) -> Timing:
        """One completion of a new prompt. Chunks are timed but not parsed, or this client would be the bound."""
        prompt = random.choices(range(256, 30000), k=prompt_length)
        body = {"model": self._model, "prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        times, recent, start = list[float](), b"", time.perf_counter()
        async with self._session.post("v1/completions", json=body) as response:
            async for data in response.content.iter_any():
                recent = recent[-2000:] + data
                if times or SOME_TEXT.search(recent):
                    times.append(time.perf_counter() - start)
        times = times or [time.perf_counter() - start]
        events = recent.split(b"data: ")
        usage = json.loads(events[-2]).get("usage") if response.ok and len(events) > 2 else None
        if not usage or usage["completion_tokens"] != length:
            raise EngineError(f"The server did not give {length} tokens. Status {response.status}: {recent[-400:]!r}")
        return Timing(times[0], max((later - each for each, later in itertools.pairwise(times)), default=0), times[-1])

    async def users(self, count: int) -> Figures:
        """Each sends two requests in turn, of 128 tokens in and 256 out."""

        async def user() -> list[Timing]:
            return [await self.stream(128, 256), await self.stream(128, 256)]

        await asyncio.gather(*(self.stream(128, 16) for _ in range(count)))
        start = time.perf_counter()
        timings = [*itertools.chain(*await asyncio.gather(*(user() for _ in range(count))))]
        rate, first = (
            256 * len(timings) / (time.perf_counter() - start),
            statistics.median(each.ttft for each in timings),
        )
        return {f"http_c{count}": (rate, "tok/s"), f"http_c{count}_ttft": (1e3 * first, "ms")}

    async def arrivals(self) -> Figures:
        """Requests come at random, 16 a second whatever the server does, with 128 to 2,048 tokens in and 128 out."""
        await self._arrive(16)
        columns = zip(Timing._fields, zip(*await self._arrive(160), strict=True), strict=True)
        return {f"arrivals_{name}_p95": (1e3 * statistics.quantiles(each, n=20)[-1], "ms") for name, each in columns}

    async def long_prompt(self, length: int) -> Figures:
        """Eight requests stream while a long prompt is computed."""
        streams = asyncio.gather(*(self.stream(128, 512) for _ in range(8)))
        await asyncio.sleep(0.1)
        long, others = await asyncio.gather(self.stream(length, 1), streams)
        pause = max(each.pause for each in others)
        return {"long_prompt_ttft": (1e3 * long.ttft, "ms"), "long_prompt_pause": (1e3 * pause, "ms")}

    async def _arrive(self, count: int) -> Iterable[Timing]:
        chance, streams = random.Random(0), []
        for _ in range(count):
            streams.append(asyncio.create_task(self.stream(chance.randint(128, 2048), 128)))
            await asyncio.sleep(chance.expovariate(16))
        return await asyncio.gather(*streams)
