"""`fusee bench serve`: the HTTP workloads on a server that it starts, or on one that runs. One JSON line a figure."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp

from fusee.bench.engine import checkpoint_of, length_for
from fusee.bench.traffic import Figures, Traffic
from fusee.errors import EngineError, SettingsError, summary

SERVED_NAME = "bench"


@contextlib.contextmanager
def launched_server(engine: str, folder: str, flags: Sequence[str]) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """A server on a free port of loopback, which may not answer yet: its URL and its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = [sys.executable, "-m", "fusee"] if engine == "fusee" else [engine]
    own = ["--host=127.0.0.1", f"--port={port}", f"--served-model-name={SERVED_NAME}"]
    try:
        server = subprocess.Popen([*program, "serve", folder, *flags, *own], stdout=2)
    except OSError as error:
        raise SettingsError(f"Cannot run {engine}: {summary(error)}") from error
    with server:
        try:
            yield f"http://127.0.0.1:{port}/", server
        finally:
            server.terminate()


class ServeBench:
    def __init__(self, engine: str, model: str, users: Sequence[int], arrivals: bool, long_prompt: int | None) -> None:
        self._long_prompt = long_prompt
        self._engine, self._model, self._users, self._arrivals = engine, model, users, arrivals

    def running(self, url: str) -> None:
        asyncio.run(self._measure(url.rstrip("/").removesuffix("/v1") + "/", self._model, None))

    def started(self, flags: Sequence[str]) -> None:
        with checkpoint_of(self._model) as folder:
            flags = [f"--max-model-len={length_for(folder, {})}", *flags]
            with launched_server(self._engine, folder, flags) as (url, server):
                asyncio.run(self._measure(url, SERVED_NAME, server))

    async def _measure(self, url: str, name: str, server: subprocess.Popen[bytes] | None) -> None:
        launched, key = time.perf_counter(), os.environ.get("VLLM_API_KEY")
        # An idle connection is dropped early, before the server's own limit can race a request.
        connector, patient = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with aiohttp.ClientSession(url, connector=connector, headers=headers, timeout=patient) as session:
                traffic = Traffic(session, name)
                if server:
                    await _first_answer(traffic, server)
                    self._print({"start": (time.perf_counter() - launched, "s")})
                for count in self._users:
                    self._print(await traffic.users(count))
                if self._arrivals:
                    self._print(await traffic.arrivals())
                if self._long_prompt:
                    self._print(await traffic.long_prompt(self._long_prompt))
        except (aiohttp.ClientError, ValueError) as error:
            raise EngineError(f"The requests to {url} failed: {summary(error)}") from error

    def _print(self, figures: Figures) -> None:
        for name, (value, unit) in figures.items():
            row = {"engine": self._engine, "model": Path(self._model).name, "workload": name}
            print(json.dumps(row | {"value": round(value, 2), "unit": unit}), flush=True)


async def _first_answer(traffic: Traffic, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        try:
            await traffic.stream(128, 1)
            return
        except aiohttp.ClientConnectionError:
            await asyncio.sleep(0.05)
    raise EngineError("The server did not start.")
