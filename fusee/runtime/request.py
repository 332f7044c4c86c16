"""A request as the engine sees it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Scores(NamedTuple):
    """The log-probabilities at one position: the sampled token's, then the likeliest tokens'."""

    tokens: np.ndarray
    values: np.ndarray
    rank: int  # of the sampled token


@dataclass(eq=False, slots=True)
class Request:
    tokens: np.ndarray  # int32: the prompt, and what was generated until the request last left its seat
    limit: int  # the length, prompt included, at which it ends
    temperature: float = 0.0
    seed: int = 0  # below 2**64
    ignore_eos: bool = False
    logprobs: int | None = None

    prompt_length: int = field(init=False)
    seat: int | None = None  # its row in the scheduler's arrays, while it runs
    cached_tokens: int | None = None
    page_keys: list[bytes] = field(default_factory=list)  # of its first whole pages, for the prefix cache
    scores: list[Scores] = field(default_factory=list)
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
