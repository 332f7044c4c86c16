"""Give each of a prompt's images or clips its span of tokens."""

import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fusee.errors import RequestError, too_long
from fusee.inputs.audio import count_samples
from fusee.inputs.media_items import FOREVER, EncoderInput, Item, MediaForm

MOST_DECODED = 2**30  # pixels or samples in one prompt. Small files can hold very many.


class Prepared(NamedTuple):
    tokens: np.ndarray  # int32: what the placeholder becomes
    input: EncoderInput
    key: bytes


type Prepare = Callable[[object, Mapping[str, Any]], Prepared]  # from a source and mm_processor_kwargs


def prepared(tokens: Sequence[int], given: EncoderInput) -> Prepared:
    digest = hashlib.sha256(repr((given.bits.shape, given.rows, given.facts)).encode())
    digest.update(given.bits.data)
    return Prepared(np.array(tokens, np.int32), given, digest.digest())


def as_list(modality: str, given: Any) -> list[object]:
    """One item, or several."""
    if not isinstance(given, list | tuple):
        is_stack = modality == "image" and getattr(given, "ndim", 0) == 4
        return list(given) if is_stack else [] if given is None else [given]
    return [given] if given and isinstance(given[-1], Real) else list(given)  # samples, perhaps with their rate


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

    def read(
        self, name: str, tokens: np.ndarray, most: int, sources: Sequence[object], options: Any, prepare: Prepare
    ) -> tuple[np.ndarray, tuple[Item, ...], int]:
        """The prompt's tokens, its items, and the length that it can reach. `most` is max_model_len."""
        self._check_decoded(name, sources)
        given, length, longest = list[Prepared](), 0, most
        for source in sources:  # one by one, so that too many are refused before they take the memory
            try:
                given.append(prepare(source, options))
            except RequestError as error:
                raise RequestError(f"{name}, {self.form.modality} {len(given)}: {error}") from error
            length, longest = length + len(given[-1].tokens), self.longest_beside([each.input.rows for each in given])
            self._check_length(name, length, len(given), most, longest)
        tokens, items = self._place(name, tokens, given)
        self._check_length(name, len(tokens), len(given), most, longest)
        return tokens, items, longest

    def _check_decoded(self, name: str, sources: Sequence[object]) -> None:
        from fusee.inputs.images import count_pixels

        count, unit = (count_pixels, "pixels") if self.form.modality == "image" else (count_samples, "samples")
        if (total := sum(map(count, sources))) > MOST_DECODED:
            raise RequestError(f"{name} has {total} {unit} in its items, and the limit is {MOST_DECODED}.")

    def _check_length(self, name: str, length: int, items: int, most: int, longest: int) -> None:
        if length >= most:
            raise too_long(name, f"{length} tokens with {items} of its items", most)
        if length >= longest:
            raise RequestError(f"{name} and {items} of its items take more KV cache than a request can have.")

    def _place(self, name: str, tokens: np.ndarray, given: Sequence[Prepared]) -> tuple[np.ndarray, tuple[Item, ...]]:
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
