"""What a request asks of its logits, and the rows of device memory that hold that for its seat."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Shaping:
    penalties: tuple[float, float, float] = (1, 0, 0)  # repetition, presence, frequency
    min_p: float = 0
    top_k: int = 0
    top_p: float = 1
    biases: Mapping[int, float] = field(default_factory=dict)
    allowed: frozenset[int] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # a word's last token is barred after its others
    min_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()  # barred until there are `min_tokens`
    masked: bool = False  # by a grammar

    @property
    def penalized(self) -> bool:
        return self.penalties != (1, 0, 0)

    @property
    def biased(self) -> bool:
        return bool(self.biases or self.allowed is not None or self.bad_words or self.min_tokens)

    @property
    def reads_output(self) -> bool:
        """Whether the host must know one token before the next can be sampled."""
        return self.masked or any(len(word) > 1 for word in self.bad_words)

    def row(self) -> tuple[float, ...]:
        """As `SHAPING` in `kernels/step_inputs.py`."""
        log_min_p = math.log(self.min_p) if self.min_p else -math.inf
        return 1 + self.masked, self.biased, *self.penalties, log_min_p, self.top_k, self.top_p

    def barred(self, output: np.ndarray | Sequence[int]) -> frozenset[int]:
        """The tokens that may not follow this output."""
        recent = tuple(map(int, output[-max(map(len, self.bad_words), default=1) :]))
        words = {word[-1] for word in self.bad_words if len(word) == 1 or recent[1 - len(word) :] == word[:-1]}
        return frozenset(words | (self.end_tokens if len(output) < self.min_tokens else set()))


class RowEdit(NamedTuple):
    """Fill a seat's row of a tensor, then set some of its entries."""

    tensor: str  # as `kernels/step_inputs.py` names it
    seat: int
    fill: float
    tokens: np.ndarray  # distinct
    values: np.ndarray


class Masks(NamedTuple):
    """A step's grammar masks, to be computed straight into the memory that the device reads."""

    shape: tuple[int, int]  # int32 [samples, words], where bit i of a row allows token i
    write: Callable[[np.ndarray], None]  # only the rows that have a constraint


def counts_edit(seat: int, prompt: np.ndarray, output: np.ndarray) -> RowEdit:
    """From here on, the device counts the tokens that it samples."""
    tokens, counts = np.unique(np.concatenate((np.unique(prompt), output, output)), return_counts=True)
    return RowEdit("seat_counts", seat, 0, tokens.astype(np.int64), counts.astype(np.int32))


def biases_edit(seat: int, shaping: Shaping, barred: frozenset[int]) -> RowEdit:
    listed = (
        shaping.biases if shaping.allowed is None else {each: shaping.biases.get(each, 0) for each in shaping.allowed}
    )
    entries = {**listed, **dict.fromkeys(barred, -math.inf)}
    fill = 0 if shaping.allowed is None else -math.inf
    return RowEdit("seat_biases", seat, fill, np.fromiter(entries, np.int64), np.fromiter(entries.values(), np.float32))
