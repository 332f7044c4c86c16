"""What the leader, which has the scheduler, and the ranks tell each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusee.framing import Message
from fusee.runtime.media_pages import MediaWork
from fusee.runtime.page_tables import Capacity, Copies
from fusee.runtime.shaping import RowEdit


class Begin(Message):
    rank: int
    device: int | None  # None for the CPU
    backend: str  # of the process group
    store_file: str | None  # None under torchrun, which has a store
    settings: dict[str, Any]  # those that a runner reads
    tensors_digest: str
    program: dict[str, bytes]


class Body(Message):
    inputs: dict[str, np.ndarray]
    page_copies: Copies
    media: MediaWork | None


class Tail(Message):
    number: int
    edits: Sequence[RowEdit]
    masks: np.ndarray | None
    scoring: tuple[bool, int, int, int, np.ndarray, np.ndarray] | None  # a Scoring without its requests


class Drain(Message):
    pass


class Loaded(Message):
    capacity: Capacity


class Stepped(Message):
    number: int
    tokens: np.ndarray
    scores: np.ndarray | None  # from rank 0 alone, like the next
    prompt_scores: np.ndarray | None


class Broken(Message):
    kind: str  # the name of one of fusee's errors
    reason: str


type ToRank = Begin | Body | Tail | Drain
type FromRank = Loaded | Stepped | Broken
