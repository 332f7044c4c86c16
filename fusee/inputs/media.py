"""Give each of a prompt's images or clips its span of tokens."""

import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.errors import RequestError
from fusee.inputs.media_items import FOREVER, EncoderInput, Item, MediaForm


class Prepared(NamedTuple):
    tokens: np.ndarray  # int32: what the placeholder becomes
    input: EncoderInput
    key: bytes


Prepare: TypeAlias = Callable[[object, Mapping[str, Any]], Prepared]  # from a source and mm_processor_kwargs


def prepared(tokens: Sequence[int], given: EncoderInput) -> Prepared:
    digest = hashlib.sha256(repr((given.bits.shape, given.rows, given.facts)).encode())
    digest.update(given.bits.data)
    return Prepared(np.array(tokens, np.int32), given, digest.digest())


def shared(prepare: Prepare) -> Prepare:
    """For one call's prompts, which often have the same object. Pillow lets only one thread at a time decode it."""
    given, locks = dict[tuple[int, str], Any](), dict[int, threading.Lock]()
    recent = functools.lru_cache(16)(lambda key: prepare(*given[key]))

    def once(source: object, options: Mapping[str, Any]) -> Prepared:
        given[key := (id(source), repr(options))] = source, options
        with locks.setdefault(id(source), threading.Lock()):
            return recent(key)

    return once


class MediaReader(NamedTuple):
    form: MediaForm
    marker: str  # that stands for an item in a text
    most_items: int  # in a prompt
    prepare: Prepare
    longest_beside: Callable[[Sequence[int]], int]  # the length that a request can reach with items of these rows

    def check_count(self, name: str, modality: str, count: int) -> None:
        if modality != self.form.modality:
            raise RequestError(f"{name} has {modality!r:.60} input, and this model takes {self.form.modality} input.")
        if count > self.most_items:
            raise RequestError(f"{name} has {count} {modality} items, and limit_mm_per_prompt is {self.most_items}.")

    def check_placeholders(self, name: str, tokens: np.ndarray, items: int) -> None:
        """As far as that can be told before the items are prepared."""
        if (marks := int((tokens == self.form.placeholder).sum())) < items or (marks and not items):
            raise self._miscounted(name, marks, items)

    def place(self, name: str, tokens: np.ndarray, given: Sequence[Prepared]) -> tuple[np.ndarray, tuple[Item, ...]]:
        """The tokens have one placeholder for each item, or all that a processor would put for them."""
        marks = np.flatnonzero(tokens == self.form.placeholder)
        if len(marks) == len(given) and self._starts(tokens, given) is None:
            between = np.split(np.delete(tokens, marks), marks - np.arange(len(marks)))
            spans = (each for pair in zip(given, between[1:], strict=True) for each in (pair[0].tokens, pair[1]))
            tokens = np.concatenate([between[0], *spans])
        if (starts := self._starts(tokens, given)) is None:
            raise self._miscounted(name, len(marks), len(given))
        items = []
        for start, each in zip(starts, given, strict=True):
            positions = start + np.flatnonzero(each.tokens == self.form.placeholder).astype(np.int32)
            items.append(Item(each.key, each.input, positions, int(positions[-1]) + 1))
        return tokens, tuple(_seen_until_the_next(items) if self.form.cross else items)

    def _miscounted(self, name: str, placeholders: int, items: int) -> RequestError:
        return RequestError(
            f"{name} has {items} {self.form.modality} items, but {placeholders} placeholders {self.marker!r}."
        )

    def _starts(self, tokens: np.ndarray, given: Sequence[Prepared]) -> list[int] | None:
        """Of each item's own tokens, if those are all there."""
        marks, starts = np.flatnonzero(tokens == self.form.placeholder), list[int]()
        for each in given:
            own = np.flatnonzero(each.tokens == self.form.placeholder)
            start = int(marks[0] - own[0]) if len(marks) else -1
            if start < 0 or not np.array_equal(tokens[start : start + len(each.tokens)], each.tokens):
                return None
            marks, starts = marks[len(own) :], [*starts, start]
        return None if len(marks) else starts


def _seen_until_the_next(items: Sequence[Item]) -> list[Item]:
    """An image is seen up to the next one that comes after some text."""
    seen, end = list[Item](), FOREVER
    for item in reversed(items):
        end = seen[-1].start if seen and seen[-1].start > item.start + 1 else end
        seen.append(item._replace(end=end))
    return seen[::-1]
