"""Stream a checkpoint's tensors into a program's weights, in chunks, on several threads."""

import contextlib
import math
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from fusee.errors import CheckpointError
from fusee.models.checkpoint import Checkpoint, Location
from fusee.program.job import STORED_DTYPES
from fusee.program.program import Program
from fusee.program.recipes import Constant, Recipe, Stored, arrange_rows

CHUNK_BYTES = 2**24
MOST_THREADS = 8


class Chunk(NamedTuple):
    """Some rows of a stored tensor, and where they go."""

    location: Location
    dtype: torch.dtype
    weight: torch.Tensor  # [rows, width]
    rows: torch.Tensor | slice


def allocate_weights(program: Program, device: torch.device) -> dict[str, torch.Tensor]:
    holders = program.weight_holders
    held = {
        each: torch.empty(each.sized({}), dtype=each.dtype, device=device) for each in dict.fromkeys(holders.values())
    }
    return {weight.name: held[holder] for weight, holder in holders.items()}


@contextlib.contextmanager
def filling_weights(program: Program, checkpoint: Checkpoint, tensors: dict[str, torch.Tensor]) -> Iterator[None]:
    """The weights fill while the body of the `with` runs, and are complete after it."""
    chunks: queue.SimpleQueue[Chunk] = queue.SimpleQueue()
    for weight in dict.fromkeys(program.weight_holders.values()):
        name, recipe = weight.name, program.weights[weight]
        if isinstance(recipe, Constant):
            tensors[name].copy_(program.constants[recipe.name])
        else:
            for chunk in _chunks(recipe, checkpoint, tensors[name]):
                chunks.put(chunk)
    count, stop = min(len(os.sched_getaffinity(0)), MOST_THREADS, max(chunks.qsize(), 1)), threading.Event()
    try:
        with ThreadPoolExecutor(count) as pool:
            try:
                workers = [pool.submit(_work, chunks, stop) for _ in range(count)]
                yield
                for worker in workers:
                    worker.result()
            finally:
                stop.set()
    finally:
        while not chunks.empty():  # a traceback must not keep the weights alive
            chunks.get()


def _chunks(recipe: Recipe, checkpoint: Checkpoint, tensor: torch.Tensor) -> Iterator[Chunk]:
    weight = torch.atleast_1d(tensor)
    weight = weight.view(len(weight), math.prod(weight.shape[1:]))
    for name, rows in arrange_rows(recipe, lambda name: (checkpoint.headers[name].shape or (1,))[0]).items():
        (file, offset), dtype = checkpoint.locations[name], STORED_DTYPES[checkpoint.headers[name].dtype]
        row_bytes = weight.shape[1] * dtype.itemsize
        step = max(CHUNK_BYTES // row_bytes, 1)
        for start in range(0, len(rows), step):
            end = min(start + step, len(rows))
            places = slice(start, end) if isinstance(recipe, Stored) else torch.from_numpy(rows[start:end])
            yield Chunk(Location(file, offset + start * row_bytes), dtype, weight, places)


def _work(chunks: "queue.SimpleQueue[Chunk]", stop: threading.Event) -> None:
    buffer, stream = torch.empty(0, dtype=torch.uint8), None
    while not stop.is_set():
        try:
            location, dtype, weight, rows = chunks.get_nowait()
        except queue.Empty:
            return
        if weight.is_cuda and stream is None:
            # A stream from torch's other pool, so never the one on which graphs are being captured meanwhile.
            torch.cuda.set_stream(stream := torch.cuda.Stream(weight.device, priority=-1))
        size = (rows.stop - rows.start if isinstance(rows, slice) else len(rows)) * weight.shape[1] * dtype.itemsize
        if size > len(buffer):
            buffer = torch.empty(max(size, CHUNK_BYTES), dtype=torch.uint8, pin_memory=weight.is_cuda)
        _read(location, buffer[:size])
        content = buffer[:size].view(dtype).view(-1, weight.shape[1])
        if isinstance(rows, slice):
            weight[rows].copy_(content, non_blocking=True)
        else:
            content = content.to(weight.device, non_blocking=True).to(weight.dtype)
            weight.index_copy_(0, rows.to(weight.device, non_blocking=True), content)
        if stream is not None:
            stream.synchronize()  # before the buffer is filled again


def _read(location: Location, buffer: torch.Tensor) -> None:
    try:
        with location.file.open("rb") as file:
            file.seek(location.offset)
            count = file.readinto(buffer.numpy().data)
    except OSError as error:
        raise CheckpointError(f"Cannot read the weights file {location.file}: {error.strerror}.") from error
    if count < len(buffer):
        raise CheckpointError(f"The weights file {location.file} was cut short while it was read.")
