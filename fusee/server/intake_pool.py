"""Read large bodies in other processes. Parsing holds Python's lock, so in a thread it would stall every stream."""

import asyncio
import multiprocessing
import os
import socket
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextvars import ContextVar
from multiprocessing.context import ForkContext, ForkProcess

from fusee.server.children import become_child
from fusee.server.grammar_trial import try_grammar
from fusee.server.intake import Intake, Job

SMALL_BYTES = 2**14  # a few milliseconds of tokenizing
WORKERS, MOST_MEDIA_WORKERS = 3, 8

_inherited = ContextVar[Intake]("intake")  # set once, in a worker


class _Worker(ForkProcess):
    def terminate(self) -> None:
        """A broken pool calls this and then waits, with a lock that `submit` needs. Our children ignore SIGTERM."""
        self.kill()


class _Context(ForkContext):
    Process = _Worker


class IntakePool:
    def __init__(self, intake: Intake, sockets: Iterable[socket.socket], takes_media: bool) -> None:
        """Make this before any thread or connection: workers are forked, so that they share the tokenizer's memory."""
        self._intake, context = intake, _Context()
        self.media_workers = min(max(len(os.sched_getaffinity(0)) // 2, 1), MOST_MEDIA_WORKERS) if takes_media else 0
        self._pool = ProcessPoolExecutor(WORKERS + self.media_workers, context, _begin, (intake, os.getpid(), sockets))
        self._pool.submit(int).result()
        # Were this end left open, the pool would wait forever for the rest of a dead worker's result.
        self._pool._result_queue._writer.close()  # type: ignore[attr-defined]
        self._workers = [child for child in multiprocessing.active_children() if isinstance(child, _Worker)]

    def on_death(self, callback: Callable[[], None]) -> None:
        """Call it when a worker dies. None can be replaced: a fork would now inherit clients' connections."""

        def died() -> None:
            for worker in self._workers:
                loop.remove_reader(worker.sentinel)
                worker.kill()
            callback()

        loop = asyncio.get_running_loop()
        for worker in self._workers:
            loop.add_reader(worker.sentinel, died)

    async def read[Result](self, method: Callable[..., Result], body: bytes, *fetched: Mapping[str, bytes]) -> Result:
        if not fetched and len(body) <= SMALL_BYTES and b'grammar"' not in body:  # converting GBNF is slow at any size
            return method(self._intake, body)
        return await asyncio.wrap_future(self._pool.submit(_read, method, body, *fetched))


def _begin(intake: Intake, parent: int, sockets: Iterable[socket.socket]) -> None:
    become_child(parent, sockets)
    os.nice(5)
    _inherited.set(intake)


def _read[Result](method: Callable[..., Result], *given: object) -> Result:
    if isinstance(result := method(_inherited.get(), *given), Job) and result.checked.grammar:
        try_grammar(result.checked.grammar)
    return result
