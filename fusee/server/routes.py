"""The routes."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Callable
from types import MappingProxyType
from typing import Any

from aiohttp import web

from fusee.config import Settings
from fusee.server.failures import ApiError
from fusee.server.forms import ChatForm, CompletionForm, Form
from fusee.server.gate import REQUEST_ID, Gate, as_api_error, json_response, new_request_id, sent_request_id
from fusee.server.intake import HasMedia, Intake, Job, check_model
from fusee.server.intake_pool import IntakePool
from fusee.server.media_queue import MediaQueue
from fusee.server.reply import DONE, Reply, Service, event
from fusee.version import VERSION

logger = logging.getLogger(__name__)

WRITE_BYTES = 2**15  # less than a transport buffers before it makes the writer wait
NOT_THERE = MappingProxyType(
    {
        "/v1/responses": "the Responses API (/v1/responses); use /v1/chat/completions",
        "/v1/messages": "the Messages API (/v1/messages); use /v1/chat/completions",
        "/v1/audio": "/v1/audio; send audio in a message to /v1/chat/completions",
        **dict.fromkeys(("/v1/embeddings", "/pooling", "/classify"), "embeddings and pooling"),
        **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), "scoring and reranking"),
        **dict.fromkeys(("/v1/load_lora_adapter", "/v1/unload_lora_adapter"), "LoRA"),
    }
)


class Routes:
    def __init__(self, service: Service, pool: IntakePool, gate: Gate, settings: Settings) -> None:
        self._service, self._options, self._pool, self._gate = service, service.options, pool, gate
        self._media = MediaQueue(pool, gate, settings.allowed_media_domains)
        longest, model = service.generation.reader.max_model_len, settings.model
        card = {"object": "model", "created": int(time.time()), "owned_by": "fusee", "root": model, "parent": None}
        self._cards = {name: {"id": name, **card, "max_model_len": longest} for name in self._options.served_model_name}

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._gate.middleware], client_max_size=self._options.max_body_bytes)
        application.on_response_prepare.append(self._gate.add_headers)
        posts = {
            "/v1/completions": functools.partial(self._generate, Intake.completion, CompletionForm),
            "/v1/chat/completions": functools.partial(self._generate, Intake.chat, ChatForm),
            "/tokenize": functools.partial(self._convert, Intake.tokenize),
            "/detokenize": functools.partial(self._convert, Intake.detokenize),
        }
        gets = {
            "/v1/models": self._models,
            "/v1/models/{name:.+}": self._model,
            "/health": self._health,
            "/version": self._version,
            "/metrics": self._metrics,
        }
        refusals = {route + "{rest:.*}": functools.partial(_refuse, what) for route, what in NOT_THERE.items()}
        for define, handlers in ((web.post, posts), (web.get, gets), (functools.partial(web.route, "*"), refusals)):
            for route, handler in handlers.items():
                application.add_routes(define(path, handler) for path in self._options.paths(route))
        return application

    async def _generate(
        self, method: Callable[[Intake, bytes], Job], form: type[Form], request: web.Request
    ) -> web.StreamResponse:
        arrived = time.monotonic()
        async with self._reading(method, request) as job:
            name = sent_request_id(request) or job.request_id or new_request_id()
            with self._gate.room(job.choices - 1):
                self._log(name, job)
                with contextlib.closing(Reply(self._service, job, form, name, arrived)) as reply:
                    if not job.shown.stream:
                        return await self._send(request, await reply.whole(), None, name)
                    async with contextlib.aclosing(reply.chunks()) as chunks:
                        # Headers wait for the first chunk, so that a refusal by the engine still gets its status.
                        return await self._send(request, await anext(chunks), chunks, name)

    async def _convert(self, method: Callable[[Intake, bytes], bytes], request: web.Request) -> web.StreamResponse:
        async with self._reading(method, request) as reply:
            return await self._send(request, reply, None, "")

    @contextlib.asynccontextmanager
    async def _reading(self, method: Callable[[Intake, bytes], Any], request: web.Request) -> AsyncIterator[Any]:
        """What the method makes of the body. The request takes its room for as long as this lasts."""
        async with self._gate.body(request) as body, contextlib.AsyncExitStack() as held:
            try:
                result = await self._pool.read(method, body)
            except HasMedia as media:
                result = await self._media.read(method, body, media.urls, held)
            yield result

    async def _send(
        self, request: web.Request, first: bytes, rest: AsyncIterator[bytes] | None, name: str
    ) -> web.StreamResponse:
        """A JSON body, or with `rest` a stream. A client that takes nothing for too long is dropped."""
        response, transport = web.StreamResponse(), request.transport
        if REQUEST_ID.fullmatch(name):
            response.headers["X-Request-Id"] = name
        if rest is None:
            response.content_type, response.content_length = "application/json", len(first)
        else:
            response.content_type, response.charset = "text/event-stream", "utf-8"
            response.headers.update({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        if transport is None:
            return response
        try:
            await response.prepare(request)
            data = first
            while data:
                if len(data) <= WRITE_BYTES and not transport.get_write_buffer_size():
                    await response.write(data)  # cannot wait, so it needs no timer
                else:
                    for start in range(0, len(data), WRITE_BYTES):
                        async with asyncio.timeout(self._options.client_timeout):
                            await response.write(data[start : start + WRITE_BYTES])
                try:
                    data = await anext(rest, b"") if rest else b""
                except Exception as error:
                    data, rest = event(as_api_error(error).body) + DONE, None
            async with asyncio.timeout(self._options.client_timeout):
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            transport.abort()
        return response

    def _log(self, name: str, job: Job) -> None:
        if self._options.enable_log_requests:
            most = self._options.max_log_len
            prompts = [each.tokens[:most].tolist() if each.text is None else each.text[:most] for each in job.prompts]
            logger.info("Request %r: %r, %r", name, prompts, job.checked.parameters)

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(self._cards.values())})

    async def _model(self, request: web.Request) -> web.Response:
        check_model(self._options, request.match_info["name"])
        return json_response(self._cards[request.match_info["name"]])

    async def _health(self, request: web.Request) -> web.Response:
        if self._gate.closed or self._service.link.failure.done():
            raise ApiError(503, "The server is shutting down.")
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": VERSION})

    async def _metrics(self, request: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=self._service.metrics.exposition(), headers={"Content-Type": kind})


async def _refuse(what: str, request: web.Request) -> web.Response:
    raise ApiError(404, f"fusee does not support {what}.")
