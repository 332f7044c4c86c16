"""On a runner's device: encode items into pages of the KV pool, and gather the rows that a step takes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch

from fusee.errors import UnsupportedModelError
from fusee.inputs.media_items import ENCODER, Given
from fusee.kernels.merge_media import MEDIA_ROWS
from fusee.kernels.splits import split_heads
from fusee.program.program import Program
from fusee.runtime.media_pages import MediaWork
from fusee.runtime.runner import CACHE, upload
from fusee.torch_modes import MODULES_LOCK


class Encoder(Protocol):
    def attach(self, weights: Mapping[str, torch.Tensor]) -> None: ...

    def encode(self, items: Sequence[Given]) -> Iterator[torch.Tensor]:
        """For each item [rows, width]; or for cross-attention, [layers, rows, 2, key heads, head size]."""


def rows_in_a_page(program: Program) -> int:
    if program.media is None or program.media.cross:
        return program.page_size if program.media else 0
    if not (rows := math.prod(map(int, program.storages[0].shape[1:])) // program.media.width):
        raise UnsupportedModelError("A page of this model's KV cache is too small to hold an embedding.")
    return rows * len(program.storages)


def media_bytes(program: Program) -> int:
    if program.media is None:
        return 0
    itemsize: int = getattr(torch, program.media.encoder_dtype).itemsize
    return (program.media.activations + 2 * program.max_tokens * program.media.width) * itemsize


class MediaStore:
    def __init__(self, program: Program, tensors: dict[str, torch.Tensor], encoder: Encoder, rank: int) -> None:
        """This adds the step's media rows to `tensors`."""
        assert program.media is not None
        form, cache = program.media, tensors[CACHE]  # [storages, pages, 2, key heads, page size, head size]
        encoder.attach({name.removeprefix(ENCODER): each for name, each in tensors.items() if name.startswith(ENCODER)})
        self._encoder, self._dtype, self._cache = encoder, getattr(torch, form.encoder_dtype), cache
        self._layers, self._page_rows = [each for each in program.caches if each.cross], rows_in_a_page(program)
        ranks = program.ranks if cache.shape[3] < form.key_heads else 1
        self._heads = split_heads(form.key_heads, form.key_heads, ranks)[1].own(rank % ranks)
        if not form.cross:
            each = self._page_rows // len(cache)
            self._rows = cache.flatten(2)[..., : each * form.width].unflatten(2, (each, form.width))
            self._taken = tensors[MEDIA_ROWS] = cache.new_zeros(program.max_tokens, form.width)

    @torch.inference_mode()
    def do(self, work: MediaWork) -> None:
        if work.encodings:
            given = [
                Given(self._upload(bits).view(self._dtype), rows, facts) for (bits, rows, facts), _ in work.encodings
            ]
            with MODULES_LOCK:
                for output, (_, pages) in zip(self._encoder.encode(given), work.encodings, strict=True):
                    (self._write_keys if self._layers else self._write_rows)(output.to(self._cache.dtype), pages)
        if work.taken.size:
            self._taken[: work.taken.shape[1]] = self._rows[self._index(*work.taken)]

    def _write_rows(self, rows: torch.Tensor, pages: np.ndarray) -> None:
        blocks, places = np.divmod(np.arange(len(rows)), self._page_rows)
        self._rows[self._index(pages[blocks, 0], places)] = rows

    def _index(self, pages: np.ndarray, places: np.ndarray) -> tuple[torch.Tensor, ...]:
        storages, rows = np.divmod(places, self._rows.shape[2])
        return tuple(self._upload(np.stack((storages, pages, rows))))

    def _write_keys(self, output: torch.Tensor, pages: np.ndarray) -> None:
        """A rank keeps its own heads. Those that pad its share get zeros."""
        own, (heads, size, head_size) = output[:, :, :, self._heads], self._cache.shape[3:]
        padded = output.new_zeros(len(output), len(pages) * size, 2, heads, head_size)
        padded[:, : own.shape[1], :, : own.shape[3]] = own
        by_group = self._upload(pages.T.astype(np.int64, order="C"))
        for layer, content in zip(self._layers, padded, strict=True):
            paged = content.unflatten(0, (-1, size)).permute(0, 2, 3, 1, 4)
            self._cache[layer.storage_index].index_copy_(0, by_group[layer.group], paged)

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return upload(array, self._cache.device)
