"""A request as the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from fusee.inputs.media_items import Item
from fusee.runtime.shaping import Shaping

if TYPE_CHECKING:
    from fusee.runtime.beam_search import BeamSearch
    from fusee.runtime.grammar import Constraint

type ListedScores = tuple[list[int], list[float], int]


class Scores(msgspec.Struct, gc=False):
    """The log-probabilities at one position: its own token's, then the likeliest tokens'.

    There are very many, so Python's cycle collector is kept from them.
    """

    tokens: np.ndarray
    values: np.ndarray
    rank: int  # of its own token

    def listed(self) -> ListedScores:
        return self.tokens.tolist(), self.values.tolist(), self.rank


@dataclass(eq=False, slots=True)
class Request:
    tokens: np.ndarray  # int32: the prompt, and what was generated until the request last left its seat
    limit: int  # the length, prompt included, at which it ends
    temperature: float = 0.0
    seed: int = 0  # below 2**64
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    shaping: Shaping | None = None
    stop_tokens: frozenset[int] = frozenset()
    watcher: Callable[[int], bool] | None = None  # told each token that is not an end token; True stops the request
    constraint: "Constraint | None" = None
    search: "BeamSearch | None" = None  # a beam keeps its seat at its limit, until the search branches
    salt: bytes = bytes(32)  # only requests with the same salt share cached pages
    label: int = -1  # by which the caller of `Engine.step` knows its tokens
    media: tuple[Item, ...] = ()

    prompt_length: int = field(init=False)
    seat: int | None = None  # its row in the scheduler's arrays, while it runs
    cached_tokens: int | None = None
    seated_at: float = 0.0  # on the monotonic clock, for the first time
    page_keys: list[bytes] = field(default_factory=list)  # of its first whole pages, for the prefix cache
    scores: list[Scores] = field(default_factory=list)
    prompt_scores: list[Scores] = field(default_factory=list)  # from the second token on
    finish_reason: str | None = None
    end_token: int | None = None  # if one ended it

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def lacks_prompt_scores(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_scores) < self.prompt_length - 1
