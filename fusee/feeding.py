"""Feed a call's prompts to the engine, with only so many prepared images and clips in memory at a time."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fusee.inputs.media_items import HELD_BYTES
from fusee.inputs.media_parts import Part, web_addresses
from fusee.inputs.prompts import Prompt
from fusee.runtime.engine import Engine, Work
from fusee.runtime.request import Request

MOST_THREADS = 8

type Read = Callable[[], Prompt]


class Waiting(NamedTuple):
    prompt: Prompt
    media_bytes: int = 0
    again: Read | None = None  # if its media were dropped


def fetch_all(conversations: Sequence[Sequence[Part]], domains: Sequence[str] | None) -> dict[str, bytes]:
    if not (lists := {tuple(urls) for urls in map(web_addresses, conversations) if urls}):
        return {}
    import asyncio

    from fusee.inputs.fetch import fetch

    with ThreadPoolExecutor(MOST_THREADS) as threads:  # the caller's own may be running an event loop
        results = threads.map(lambda urls: asyncio.run(fetch(urls, domains)), lists)
        return {url: content for fetched in results for url, content in fetched.items()}


def read_ahead(begun: Sequence[Prompt | Read]) -> list[Waiting]:
    """Read all, so that any refusal comes before the work. Media past the budget are prepared again in their turn."""
    waiting, total = [], 0
    with _read([each for each in begun if callable(each)]) as prompts:
        for each in begun:
            prompt = next(prompts) if callable(each) else each
            size, total = prompt.media_bytes, total + prompt.media_bytes
            again = each if callable(each) and total > max(HELD_BYTES // 2, size) else None
            waiting.append(Waiting(prompt._replace(media=()) if again else prompt, size, again))
    return waiting


@contextlib.contextmanager
def in_turn(engine: Engine, prompts: Sequence[Waiting], work: Sequence[Sequence[Work]]) -> Iterator[Iterator[Prompt]]:
    """Gives each prompt once its work has finished. What is unfinished at the end is aborted."""
    try:
        yield _finishing(engine, prompts, work)
    finally:
        engine.abort([each for group in work for each in group])


def _finishing(engine: Engine, prompts: Sequence[Waiting], work: Sequence[Sequence[Work]]) -> Iterator[Prompt]:
    added = held = 0
    for waiting, group in zip(prompts, work, strict=True):
        if held <= HELD_BYTES // 4 and (first := added) < len(prompts):
            while added < len(prompts) and held <= HELD_BYTES // 2:
                added, held = added + 1, held + prompts[added].media_bytes
            _add(engine, prompts[first:added], work[first:added])
        for each in group:
            while not engine.is_finished(each):
                engine.step()
            _request(each).media = ()
        held -= waiting.media_bytes
        yield waiting.prompt


def _add(engine: Engine, prompts: Sequence[Waiting], work: Sequence[Sequence[Work]]) -> None:
    dropped = [(each.again, group) for each, group in zip(prompts, work, strict=True) if each.again]
    with _read([again for again, _ in dropped]) as read:
        for prompt, (_, group) in zip(read, dropped, strict=True):
            for each in group:
                _request(each).media = prompt.media
    engine.add([each for group in work for each in group])


def _request(work: Work) -> Request:
    return work if isinstance(work, Request) else work.first


@contextlib.contextmanager
def _read(calls: Sequence[Read]) -> Iterator[Iterator[Prompt]]:
    if not calls:
        yield iter(())
        return
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_THREADS))
    try:
        yield threads.map(lambda call: call(), calls)
    finally:
        threads.shutdown(cancel_futures=True)
