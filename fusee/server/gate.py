"""What every HTTP request passes: the key, origins, the limits on open requests, and errors in OpenAI's shape."""

import asyncio
import contextlib
import hashlib
import logging
import re
import uuid
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import BrokenExecutor

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from fusee.errors import RequestError
from fusee.server.failures import ApiError
from fusee.server.options import ServerOptions

logger = logging.getLogger(__name__)

OPEN_ROUTES = "/health", "/metrics"
OPEN_BODIES = 64  # the bodies of all open requests may take as much as this many of the largest
REQUEST_ID = re.compile(r"[ -~]{1,256}")


class Gate:
    def __init__(self, options: ServerOptions) -> None:
        self._options, self._keys = options, {_digest(key) for key in options.api_key}
        self._open_paths = {path for route in OPEN_ROUTES for path in options.paths(route)}
        self.open_requests = self._open_bytes = 0
        self.closed = False

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.method == "OPTIONS" and self._allowed_origin(request):
                asked = request.headers.get("Access-Control-Request-Headers", "")
                allowed = {"Methods": "GET, POST", "Headers": asked if REQUEST_ID.fullmatch(asked[:256]) else "*"}
                return web.Response(status=204, headers={f"Access-Control-Allow-{k}": v for k, v in allowed.items()})
            self._check_key(request)
            return await handler(request)
        except Exception as raised:
            error = as_api_error(raised)
            return json_response(error.body, error.status)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if name := sent_request_id(request):
            response.headers["X-Request-Id"] = name
        response.headers.setdefault("X-Request-Id", new_request_id())
        if origin := self._allowed_origin(request):
            response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
        if self.closed:
            response.force_close()

    @contextlib.asynccontextmanager
    async def body(self, request: web.Request) -> AsyncIterator[bytes]:
        """The request counts as open for as long as this lasts."""
        most = self._options.max_body_bytes
        if self.closed:
            raise ApiError(503, "The server is shutting down.")
        if (request.content_length or 0) > most:
            raise _too_large(most)
        if "Origin" in request.headers and request.content_type != "application/json":
            # Browsers send the other types to any site without asking it first.
            raise ApiError(415, "A request from a web page must have the Content-Type application/json.")
        known = "Content-Encoding" not in request.headers and request.content_length
        with self.room(1, known or most):
            try:
                async with asyncio.timeout(self._options.client_timeout):
                    body = await request.read()
            except TimeoutError:
                raise ApiError(408, f"The body did not arrive in {self._options.client_timeout} s.") from None
            except web.HTTPRequestEntityTooLarge:
                raise _too_large(most) from None
        with self.room(1, len(body)):
            yield body

    @contextlib.contextmanager
    def room(self, requests: int, size: int = 0) -> Iterator[None]:
        options = self._options
        if self.open_requests + requests > options.max_open_requests:
            raise ApiError(429, f"The queue is full: --max-open-requests is {options.max_open_requests}. Try later.")
        if self._open_bytes + size > OPEN_BODIES * options.max_body_bytes:
            raise ApiError(429, f"The queue is full: it holds up to {OPEN_BODIES} times --max-body-bytes. Try later.")
        self.open_requests, self._open_bytes = self.open_requests + requests, self._open_bytes + size
        try:
            yield
        finally:
            self.open_requests, self._open_bytes = self.open_requests - requests, self._open_bytes - size

    def _check_key(self, request: web.Request) -> None:
        if self._keys and request.path not in self._open_paths:
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or _digest(key) not in self._keys:
                raise ApiError(401, "The API key is missing or wrong. Send it as: Authorization: Bearer KEY")

    def _allowed_origin(self, request: web.Request) -> str | None:
        allowed, origin = self._options.allowed_origins, request.headers.get("Origin")
        return origin and ("*" if "*" in allowed else origin if origin in allowed else None)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestError():
            return ApiError(400, str(error).encode(errors="replace").decode())
        case web.HTTPException():
            return ApiError(error.status, f"{error.reason}.")
        case RecursionError():
            return ApiError(400, "The body is nested too deeply.")
        case web.RequestPayloadError() | HttpProcessingError() | ConnectionError():
            return ApiError(400, "The body is cut off, or its encoding is broken.")
        case BrokenExecutor():
            return ApiError(500, "A process that reads requests has died.")
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


def json_response(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def sent_request_id(request: web.Request) -> str | None:
    """One that could not be written back into a header counts as absent."""
    name = request.headers.get("X-Request-Id", "")
    return name if REQUEST_ID.fullmatch(name) else None


def new_request_id() -> str:
    return uuid.uuid4().hex


def _too_large(most: int) -> ApiError:
    return ApiError(413, f"The body is larger than --max-body-bytes, which is {most}.")


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time of a comparison tells nothing of a key."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
