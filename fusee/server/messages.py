"""What the two processes tell each other."""

from typing import Any

import msgspec

from fusee.framing import Message
from fusee.inputs.media_items import MediaOrigin
from fusee.runtime.order import Order, Sampling, Thinking
from fusee.runtime.page_tables import Capacity
from fusee.runtime.request import ListedScores
from fusee.sampling_params import BeamSearchParams


class Submit(Message):
    """Its choices have consecutive labels: `count` for each order."""

    label: int
    orders: list[Order]
    count: int
    sampling: Sampling
    grammar: str | None
    thinking: Thinking | None
    beams: BeamSearchParams | None

    @property
    def labels(self) -> range:
        return range(self.label, self.label + self.count * len(self.orders))


class Abort(Message):
    labels: list[int]


class TokenizerFiles(Message):
    files: dict[str, bytes]
    media: MediaOrigin | None


class Ready(Message):
    vocabulary: int
    capacity: Capacity
    token_limit: int
    end_tokens: frozenset[int]
    defaults: dict[str, Any]  # of SamplingParams
    on_gpu: bool


class Failed(Message):
    """The engine could not start."""

    reason: str


class Refused(Message):
    label: int
    reason: str


class Began(Message):
    """Comes with a choice's first token."""

    label: int
    cached_tokens: int
    seated_at: float
    prompt_scores: list[ListedScores]


class Ended(Message):
    label: int
    reason: str
    with_end_token: bool
    problem: str | None = None  # with the reason "error", if its constraint is to blame


class Step(Message):
    """Also comes once a second while nothing runs, as a sign of life."""

    time: float  # on the monotonic clock, which the processes share
    load: tuple[int, int, float, int]  # as `Engine.load`
    rows: int = 0
    labels: list[int] = msgspec.field(default_factory=list)
    tokens: list[int] = msgspec.field(default_factory=list)
    scores: list[tuple[int, ListedScores]] = msgspec.field(default_factory=list)
    began: list[Began] = msgspec.field(default_factory=list)
    ended: list[Ended] = msgspec.field(default_factory=list)


type ToEngine = Submit | Abort
type FromEngine = TokenizerFiles | Ready | Failed | Refused | Step
