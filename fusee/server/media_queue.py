"""Fetch and prepare requests' media, a few at a time. Prepared items are large, so requests wait for their room."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from fusee.inputs.fetch import fetch
from fusee.inputs.media_items import HELD_BYTES
from fusee.server.gate import Gate
from fusee.server.intake import Job
from fusee.server.intake_pool import IntakePool


class MediaQueue:
    def __init__(self, pool: IntakePool, gate: Gate, domains: Sequence[str] | None) -> None:
        self._pool, self._gate, self._domains = pool, gate, domains
        self._workers = asyncio.Semaphore(pool.media_workers)  # the pool's others stay free for text
        self._held, self._freed = 0, asyncio.Event()

    async def read(
        self, method: Callable[..., Any], body: bytes, urls: Sequence[str], held: contextlib.AsyncExitStack
    ) -> Any:
        """The room is given back when `held` closes."""
        with contextlib.ExitStack() as files:
            fetched = await fetch(urls, self._domains, lambda size: files.enter_context(self._gate.room(0, size)))
            await self._workers.acquire()
            reading = None
            try:
                while self._held >= HELD_BYTES:
                    self._freed.clear()
                    await self._freed.wait()
                reading = asyncio.create_task(self._pool.read(method, body, fetched))
                reading.add_done_callback(self._worker_done)  # a worker goes on after its client has left
            finally:
                if reading is None:
                    self._workers.release()
            result = await asyncio.shield(reading)
        self._held += (size := result.prompts[0].media_bytes if isinstance(result, Job) else 0)
        held.callback(self._free, size)
        return result

    def _worker_done(self, reading: asyncio.Task[Any]) -> None:
        self._workers.release()
        if not reading.cancelled():
            reading.exception()  # or one that nobody waits for would be logged

    def _free(self, size: int) -> None:
        self._held -= size
        self._freed.set()
