"""Stream a checkpoint's tensors into a program's weights, in chunks, on several threads."""

import contextlib
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from fusee.errors import UnsupportedModelError
from fusee.models.checkpoint import Checkpoint
from fusee.program.program import Program
from fusee.program.recipes import (
    Block,
    Constant,
    Packed,
    Places,
    Quantized,
    Recipe,
    Repeated,
    Share,
    Stored,
    arrange,
    as_matrix,
    leaves,
)
from fusee.runtime.quantized_reader import QuantizedReader
from fusee.runtime.tensor_reader import TensorReader

CHUNK_ELEMENTS = 2**23
MOST_THREADS = 8


class Chunk(NamedTuple):
    recipe: Recipe
    block: Block
    weight: torch.Tensor  # [rows, width]


def allocate_weights(program: Program, device: torch.device) -> dict[str, torch.Tensor]:
    holders = program.weight_holders
    held = {
        each: torch.empty(each.sized({}), dtype=each.dtype, device=device) for each in dict.fromkeys(holders.values())
    }
    return {weight.name: held[holder] for weight, holder in holders.items()}


@contextlib.contextmanager
def filling_weights(
    program: Program, checkpoint: Checkpoint, tensors: dict[str, torch.Tensor], rank: int
) -> Iterator[None]:
    """The weights fill while the body of the `with` runs, and are complete after it."""
    chunks: queue.SimpleQueue[Chunk] = queue.SimpleQueue()
    device = tensors[next(iter(program.weights)).name].device
    stop, reader = threading.Event(), TensorReader(checkpoint, device)
    try:
        for weight in dict.fromkeys(program.weight_holders.values()):
            for chunk in _begin(program, program.weights[weight], tensors[weight.name], reader, rank):
                chunks.put(chunk)
        reader.finish()  # padding is cleared before any thread writes
        count = min(len(os.sched_getaffinity(0)), MOST_THREADS, max(chunks.qsize(), 1))
        with ThreadPoolExecutor(count) as pool:
            try:
                workers = [pool.submit(_work, chunks, stop, TensorReader(checkpoint, device)) for _ in range(count)]
                yield
                for worker in workers:
                    worker.result()
            finally:
                stop.set()
    finally:
        while not chunks.empty():  # a traceback must not keep the weights alive
            chunks.get()


def _begin(program: Program, recipe: Recipe, tensor: torch.Tensor, reader: TensorReader, rank: int) -> Iterator[Chunk]:
    """Fill a small weight at once, or give the chunks of a large one."""
    if isinstance(recipe, Constant):
        tensor.copy_(program.constants[recipe.name])
        return
    if isinstance(recipe, Repeated):
        tensor.copy_(reader.read(recipe.source.name)[0])
        return
    if isinstance(recipe, Places):
        own = recipe.split.own(rank)
        tensor.fill_(recipe.split.size - 1)[own, 0] = torch.arange(own.stop - own.start)
        return
    headers = reader.checkpoint.headers
    blocks, _ = arrange(
        recipe.source if isinstance(recipe, Packed) else recipe, rank, lambda name: as_matrix(headers[name].shape)
    )
    if isinstance(recipe, Packed) and recipe.part == "order":
        tensor.copy_(_common_order(blocks, reader))
        return
    if any(isinstance(each, Share) and each.split.counts[rank] < each.split.size for each in leaves(recipe)):
        tensor.zero_()
    weight = tensor.view(as_matrix(tensor.shape))
    # Repacking holds a byte for each code, a few times over.
    step = max(CHUNK_ELEMENTS // weight.shape[1] // (4 if isinstance(recipe, Packed) else 1), 1)
    for block in blocks:
        for start in range(0, len(block.places), step):
            yield Chunk(
                recipe,
                block._replace(first_row=block.first_row + start, places=block.places[start : start + step]),
                weight,
            )


def _common_order(blocks: list[Block], reader: TensorReader) -> torch.Tensor:
    layers = [each.source for each in blocks if isinstance(each.source, Quantized)]
    first, *others = (QuantizedReader(reader, layer, slice(0), slice(None)).order() for layer in layers)
    if not all(torch.equal(first, each) for each in others):
        raise UnsupportedModelError(
            f"{layers[0].module} and the layers beside it order their inputs differently, so they cannot be merged. "
            "Pass --disable-pass fuse_qkv --disable-pass merge_gated."
        )
    return first


def _work(chunks: "queue.SimpleQueue[Chunk]", stop: threading.Event, reader: TensorReader) -> None:
    if reader.device.type == "cuda":
        # A stream from torch's other pool, so never the one on which graphs are being captured meanwhile.
        torch.cuda.set_stream(torch.cuda.Stream(reader.device, priority=-1))
    with contextlib.suppress(queue.Empty):
        while not stop.is_set():
            _fill(reader, *chunks.get_nowait())
    reader.finish()


def _fill(reader: TensorReader, recipe: Recipe, block: Block, weight: torch.Tensor) -> None:
    source, first_row, columns, places = block
    rows = slice(first_row, first_row + len(places))
    if isinstance(source, Stored) and source.transposed:
        content = reader.read(source.name, columns, rows).T
    elif isinstance(source, Stored):
        content = reader.stage(source.name, rows, columns)
    elif isinstance(recipe, Packed):
        content = getattr(QuantizedReader(reader, source, rows, columns), recipe.part)(recipe.group)
    else:
        content = QuantizedReader(reader, source, rows, columns).floats()
    filled = weight[:, : content.shape[1]]
    if (places[1:] - places[:-1] == 1).all():
        filled[places[0] : places[-1] + 1].copy_(content, non_blocking=True)
    else:
        content = content.to(weight.device, non_blocking=True).to(weight.dtype)
        filled.index_copy_(0, torch.from_numpy(places).to(weight.device, non_blocking=True), content)
