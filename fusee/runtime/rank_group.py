"""Drive several ranks as one runner.

Every rank is a process of its own, so the caller's holds no GPU memory and no process group. When anything goes
wrong the ranks are killed, which also ends their waits for each other.
"""

import contextlib
import itertools
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from fusee import errors
from fusee.cache.keys import digest
from fusee.config import Settings
from fusee.errors import EngineError, SettingsError
from fusee.framing import Line, Message, framed, is_closed
from fusee.models.checkpoint import Checkpoint
from fusee.runtime import torchrun
from fusee.runtime.media_pages import MediaWork
from fusee.runtime.page_tables import Copies
from fusee.runtime.rank_messages import Begin, Body, Broken, Drain, FromRank, Tail
from fusee.runtime.runner import StepResult
from fusee.runtime.scores import Scoring
from fusee.runtime.shaping import Masks, RowEdit

LOADING_SECONDS = 3600
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


class RankGroup:
    def __init__(self, settings: Settings, on_gpu: bool) -> None:
        """This starts the processes, so that they import their libraries while the caller compiles."""
        self._settings, self._ranks, self.on_gpu = settings, settings.tensor_parallel_size or 1, on_gpu
        self._place = torchrun.place_among(self._ranks)
        self._devices = self._choose_devices() if on_gpu else []
        self._shares_card = len(set(self._devices)) < len(self._devices)
        self._folder = tempfile.TemporaryDirectory(prefix="fusee-")  # where the ranks meet
        self._seconds = settings.step_seconds(on_gpu)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Line] = []
        self._failure: Exception | None = None
        self._number = 0  # of the latest step
        # Threads send and receive, so that Ctrl-C cannot leave half a message behind.
        self._sender, self._receiver = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        try:
            for _ in range(1 if self._place else self._ranks):
                self._spawn()
            if self._place:
                self._lines += [Line(each, FromRank) for each in torchrun.await_followers(self._ranks)]
        except BaseException:
            self.close()
            raise

    @property
    def are_peers(self) -> bool:
        """Whether each rank's GPU can reach the memory of all others."""
        pairs = itertools.permutations(set(self._devices), 2)
        together = not self.on_gpu or not self._place or self._place.local_ranks == self._ranks
        return together and all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)

    def load(self, program: Mapping[str, bytes], checkpoint: Checkpoint) -> None:
        names = "max_model_len", "kv_cache_memory_bytes", "enforce_eager", "config_format", "load_format"
        given = {name: getattr(self._settings, name) for name in names} | {"model": str(checkpoint.folder.resolve())}
        backend = "nccl" if self.on_gpu and not self._shares_card else "gloo"  # NCCL refuses two ranks on one GPU
        store = None if self._place else f"{self._folder.name}/store"
        tensors = digest(checkpoint.headers)
        for rank, line in enumerate(self._lines):
            device = self._devices[rank % len(self._devices)] if self.on_gpu else None
            sharers = 1 if device is None else self._devices.count(device)
            own = given | {"gpu_memory_utilization": self._settings.gpu_memory_utilization / sharers}
            with contextlib.suppress(OSError):  # the cause is found below
                line.send(Begin(rank, device, backend, store, own, tensors, dict(program)))
        self.capacity = min((each.capacity for each in self._collect(LOADING_SECONDS)), key=lambda each: each.pages)

    def check(self) -> None:
        """Notice a rank that has died while there was no work."""
        for rank, line in enumerate(self._lines):
            if is_closed(line.socket):
                raise self._fail(EngineError(f"Rank {rank} has died."))

    def run_body(self, inputs: Mapping[str, np.ndarray], page_copies: Copies, media: MediaWork | None) -> None:
        self._number += 1
        self._broadcast(Body(dict(inputs), page_copies, media))

    def run_tail(
        self, edits: Sequence[RowEdit], masks: Masks | None, scoring: Scoring | None
    ) -> Callable[[], StepResult]:
        """Every rank samples, from the same logits. So each can feed its own next step."""
        rows = np.zeros(masks.shape, np.int32) if masks else None
        if masks and rows is not None:
            masks.write(rows)
        self._broadcast(Tail(self._number, edits, rows, scoring and scoring[:-1]))
        return self._receiver.submit(self._step_result, self._number).result

    def drain(self) -> None:
        if not self._failure:
            self._broadcast(Drain())

    def close(self) -> None:
        self._fail(EngineError("This engine is closed."))
        for threads in (self._sender, self._receiver):
            threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.wait()
        for line in self._lines:
            line.socket.close()
        self._folder.cleanup()

    def _choose_devices(self) -> list[int]:
        """Under torchrun, those of each machine."""
        count, visible = self._place.local_ranks if self._place else self._ranks, torch.cuda.device_count()
        devices = list(map(int, self._settings.device_ids or range(count)))
        if len(devices) != count or max(devices) >= visible:
            raise SettingsError(
                f"{count} ranks on this machine need as many GPUs, but {visible} are visible"
                + (f" and device_ids is {devices}." if self._settings.device_ids else ".")
            )
        return devices

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        self._lines.append(Line(ours, FromRank))
        threads = max(len(os.sched_getaffinity(0)) // (self._place.local_ranks if self._place else self._ranks), 1)
        environment = {"OMP_NUM_THREADS": str(threads), **os.environ, **({} if self._place else LOOPBACK_ONLY)}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        if self._shares_card:
            environment["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        with theirs:
            line = [sys.executable, "-P", "-m", "fusee.rank", str(theirs.fileno()), self._folder.name]
            # In a session of its own, so that Ctrl-C reaches only the caller.
            options: Any = {"stdin": subprocess.DEVNULL, "pass_fds": [theirs.fileno()], "start_new_session": True}
            self._processes.append(subprocess.Popen(line, env=environment, **options))

    def _broadcast(self, message: Message) -> None:
        if self._failure:
            raise EngineError(f"The engine has failed, and cannot be used again. {self._failure}")
        self._sender.submit(self._send, framed(message))

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # the receiver finds the cause
            for line in self._lines:
                line.socket.sendall(data)

    def _step_result(self, number: int) -> StepResult:
        first, *others = self._collect(self._seconds)
        while first.number < number:  # Ctrl-C came between sending that step and asking for its result
            first, *others = self._collect(self._seconds)
        if not all(np.array_equal(first.tokens, each.tokens) for each in others):
            raise self._fail(EngineError("The ranks sampled different tokens. Are their GPUs of one kind?"))
        return StepResult(first.tokens, first.scores, first.prompt_scores)

    def _collect(self, seconds: float) -> list[Any]:
        """One message from each rank."""
        deadline, watch = time.monotonic() + seconds, select.poll()
        ranks = {line.socket.fileno(): rank for rank, line in enumerate(self._lines)}
        for number in ranks if not self._failure else ():
            watch.register(number, select.POLLIN)
        while not self._failure and (late := [rank for rank, line in enumerate(self._lines) if not line.arrived]):
            if not (ready := watch.poll(1000 * max(deadline - time.monotonic(), 0))):
                self._fail(EngineError(f"The ranks {late} did not answer within {seconds} s."))
            for rank in (ranks[number] for number, _ in ready):
                self._read(rank)
        if self._failure:
            raise type(self._failure)(str(self._failure))
        return [line.arrived.popleft() for line in self._lines]

    def _read(self, rank: int) -> None:
        try:
            self._lines[rank].read_some()
        except OSError:
            self._fail(EngineError(f"Rank {rank} has died."))
        for message in self._lines[rank].arrived:
            if isinstance(message, Broken):
                self._fail(getattr(errors, message.kind)(f"Rank {rank}: {message.reason}"))

    def _fail(self, error: Exception) -> Exception:
        self._failure = self._failure or error
        for process in self._processes:
            process.kill()
        for line in self._lines:
            with contextlib.suppress(OSError):
                line.socket.shutdown(socket.SHUT_RDWR)
        return error
