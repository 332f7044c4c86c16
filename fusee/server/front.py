"""The HTTP process's life: wait for the engine, serve, and drain."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import Any

import uvloop
from aiohttp import web

from fusee.collector import resume_collector
from fusee.config import Settings
from fusee.errors import EngineError
from fusee.framing import Line
from fusee.generation import Generation
from fusee.inputs.media import Prepare
from fusee.inputs.media_items import MediaOrigin
from fusee.inputs.prompts import PromptReader
from fusee.inputs.tokenizer import from_files
from fusee.server.children import STOP_SIGNALS
from fusee.server.engine_link import EngineLink
from fusee.server.failures import ApiError
from fusee.server.gate import Gate, as_api_error
from fusee.server.intake import Intake
from fusee.server.intake_pool import IntakePool
from fusee.server.messages import Failed, FromEngine, Ready, TokenizerFiles
from fusee.server.metrics import Metrics
from fusee.server.options import ServerOptions
from fusee.server.reply import Service
from fusee.server.routes import Routes

logger = logging.getLogger(__name__)

STATISTICS_SECONDS = 10


def run_front(
    settings: Settings,
    options: ServerOptions,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    line: socket.socket,
    make_preparer: Callable[[MediaOrigin], Prepare],
) -> None:
    engine = Line(line, FromEngine)
    first: TokenizerFiles = _start_news(engine)
    tokenizer, prepare = from_files(first.files), first.media and make_preparer(first.media)
    ready: Ready = _start_news(engine)
    reader = PromptReader(tokenizer, ready.vocabulary, ready.capacity.max_model_len)
    if first.media and prepare:
        reader = reader.with_media(first.media.form, settings, prepare, ready.capacity.longest_beside)
    generation = Generation(settings, reader, ready.end_tokens, ready.token_limit)
    intake = Intake(generation, options, ready.defaults, settings.allowed_local_media_path)
    resume_collector()
    pool, gate = IntakePool(intake, [listener, line], bool(prepare)), Gate(options)

    async def serve() -> None:
        metrics = Metrics(options.served_model_name[0], ready)
        link = EngineLink(engine.unframer, metrics)
        pool.on_death(lambda: link.fail(as_api_error(BrokenExecutor())))
        await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=line)
        application = Routes(Service(options, generation, link, metrics), pool, gate, settings).application()
        # aiohttp's own log quotes malformed requests, which may hold prompts.
        quiet = logging.Logger("aiohttp", logging.CRITICAL)
        runner = web.AppRunner(
            application, access_log=None, logger=quiet, handler_cancellation=True, shutdown_timeout=1
        )
        await runner.setup()
        patience = settings.step_seconds(ready.on_gpu)
        chores = [link.watch(patience), *([] if options.disable_log_stats else [_log_statistics(metrics)])]
        tasks = [*map(asyncio.create_task, chores)]
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # or closed connections would block a restart
        try:
            await _serve_until_stopped(
                web.SockSite(runner, listener, ssl_context=tls, backlog=4096), gate, link, options
            )
        finally:
            for task in tasks:
                task.cancel()
            await runner.cleanup()

    uvloop.run(serve())


def _start_news(engine: Line) -> Any:
    try:
        message = engine.receive()
    except ConnectionError:
        raise EngineError("The engine's process died while it started.") from None
    if isinstance(message, Failed):
        raise EngineError(message.reason)
    return message


async def _serve_until_stopped(site: web.SockSite, gate: Gate, link: EngineLink, options: ServerOptions) -> None:
    signals = asyncio.Queue[int]()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    await site.start()
    logger.info("Serving %r at %s", options.served_model_name[0], site.name)
    waits: list[asyncio.Future[Any]] = [link.failure, asyncio.create_task(signals.get())]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    gate.closed = True
    await site.stop()
    if gate.open_requests and not link.failure.done():
        logger.info("Finishing %d open requests. Another signal ends them now.", gate.open_requests)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(options.shutdown_timeout):
            while gate.open_requests and signals.empty() and not link.failure.done():
                await asyncio.sleep(0.02)
    if link.failure.done():
        raise EngineError(str(link.failure.result()))
    link.fail(ApiError(503, "The server is shutting down."))


async def _log_statistics(metrics: Metrics) -> None:
    while True:
        await asyncio.sleep(STATISTICS_SECONDS)
        metrics.log(STATISTICS_SECONDS)
