"""One rank: join the others, load a share of the weights, and run the steps that the leader sends."""

import contextlib
import datetime
import functools
import logging
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import numpy as np
import torch
from torch import distributed

from fusee.cache.codec import decode
from fusee.cache.keys import digest
from fusee.collector import resume_collector
from fusee.config import Settings
from fusee.errors import CheckpointError, EngineError, FuseeError, summary
from fusee.framing import Line, exit_when_closed
from fusee.inputs.media_items import MediaForm
from fusee.kernels import peers
from fusee.models.checkpoint import open_checkpoint
from fusee.program.program import Program
from fusee.runtime import torchrun
from fusee.runtime.media_store import Encoder
from fusee.runtime.rank_messages import Begin, Body, Broken, Loaded, Stepped, Tail, ToRank
from fusee.runtime.runner import Runner, StepResult
from fusee.runtime.runners import make_runner
from fusee.runtime.scores import Scoring
from fusee.runtime.shaping import Masks

logger = logging.getLogger(__name__)

type OpenEncoder = Callable[[MediaForm], Encoder]


def follow(settings: Settings, rank: int, open_encoder: OpenEncoder) -> NoReturn:
    """Make this process, which torchrun has started, a rank. It ends when the leader's engine closes."""
    exit_when_closed(connection := torchrun.call_leader(rank))
    os._exit(work(connection, settings, open_encoder))


def work(connection: socket.socket, own: Settings | None, open_encoder: OpenEncoder) -> int:
    """Returns the exit status. `own` says where this machine has the checkpoint, if the leader's may not."""
    line = Line(connection, ToRank)
    try:
        Worker(line, own, open_encoder).run()
    except ConnectionError:
        return 0
    except Exception as error:
        _report(line, error)
    return 1


class Worker:
    def __init__(self, line: Line, own: Settings | None, open_encoder: OpenEncoder) -> None:
        begin: Begin = line.receive()
        settings, program = Settings(**begin.settings), decode(begin.program)
        checkpoint = open_checkpoint(own or settings)
        if digest(checkpoint.headers) != begin.tensors_digest:
            raise CheckpointError(f"The tensors in {checkpoint.folder} are not those of the first rank's checkpoint.")
        self._line, self._rank, self._shared = line, begin.rank, _join(begin, program)
        encoder = program.media and open_encoder(program.media)
        self._runner: Runner = make_runner(program, checkpoint, settings, encoder, begin.rank, self._shared)
        self._waiter, self._unwaited = ThreadPoolExecutor(1), threading.Semaphore(2)
        resume_collector()
        line.send(Loaded(self._runner.capacity))

    def run(self) -> None:
        while True:
            match self._line.receive():
                case Body(inputs, page_copies, media):
                    with self._unwaited:  # a runner has buffers for two steps
                        self._runner.run_body(inputs, page_copies, media)
                case Tail(number, edits, rows, scoring):
                    self._unwaited.acquire()
                    masks = None if rows is None else Masks(rows.shape, functools.partial(np.copyto, src=rows))
                    self._waiter.submit(
                        self._answer, number, self._runner.run_tail(edits, masks, scoring and Scoring(*scoring, []))
                    )
                case _:
                    self._runner.drain()

    def _answer(self, number: int, wait: Callable[[], StepResult]) -> None:
        try:
            tokens, *scores = wait()
            if self._shared and self._shared[peers.PEER_STATE.name][peers.FAULT.value].item():
                raise EngineError("It waited in vain for another rank's GPU. Try --disable-custom-all-reduce.")
            self._line.send(Stepped(number, tokens, *((None, None) if self._rank else scores)))
            self._unwaited.release()
        except Exception as error:
            _report(self._line, error)
            os._exit(1)


def _join(begin: Begin, program: Program) -> dict[str, torch.Tensor]:
    """Enter the process group. Returns the tensors through which kernels reach the other ranks."""
    device = torch.device("cpu" if begin.device is None else f"cuda:{begin.device}")
    if begin.device is not None:
        torch.cuda.set_device(device)
    store = distributed.FileStore(begin.store_file, program.ranks) if begin.store_file else torchrun.shared_store()
    patience = datetime.timedelta(seconds=torchrun.MEETING_SECONDS)
    distributed.init_process_group(begin.backend, None, patience, program.ranks, begin.rank, store)
    shared = {}
    if program.plan and any(getattr(operation, "direct", False) for _, operation in program.body + program.tail):
        from torch.distributed import _symmetric_memory as symmetric

        own = symmetric.empty(peers.mailbox_bytes(program.ranks), dtype=torch.uint8, device=device).zero_()
        addresses = symmetric.rendezvous(own, distributed.group.WORLD).buffer_ptrs  # type: ignore[arg-type]
        shared = {peers.MAILBOXES.name: torch.tensor(addresses), peers.PEER_STATE.name: peers.first_state(begin.rank)}
        shared = {name: each.to(device) for name, each in shared.items()} | {"own_mailbox": own}
    # After this every mailbox is clear, and NCCL has taken its memory before the KV cache takes the rest.
    distributed.all_reduce(everyone := torch.ones(2**20, device=device))
    everyone[0].item()
    return shared


def _report(line: Line, error: Exception) -> None:
    known = isinstance(error, FuseeError)
    logger.log(
        logging.DEBUG if known or isinstance(error, RuntimeError) else logging.ERROR, "A rank failed.", exc_info=error
    )
    with contextlib.suppress(OSError):
        line.send(Broken(type(error).__name__ if known else "EngineError", summary(error)))
