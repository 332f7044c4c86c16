"""What the engine is asked to do for one prompt, as plain data that can cross to another process."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from fusee.inputs.media_items import Item
from fusee.runtime.beam_search import BeamSearch
from fusee.runtime.request import Request
from fusee.runtime.shaping import Shaping
from fusee.sampling_params import BeamSearchParams


class Sampling(NamedTuple):
    """Fields of `Request` that many prompts may share."""

    temperature: float = 0.0
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    shaping: Shaping | None = None
    stop_tokens: frozenset[int] = frozenset()


class Thinking(NamedTuple):
    """The tokens around a reasoning model's thoughts. A constraint binds the answer that follows them."""

    start: int
    end: int
    begun: bool  # by the prompt


class Order(NamedTuple):
    tokens: bytes  # int32
    salt: bytes
    limit: int  # the length, prompt included, at which it ends
    seed: int
    media: tuple[Item, ...] = ()

    def requests(self, count: int, sampling: Sampling, constrain: Callable[[], Any] | None) -> list[Request]:
        """One for each choice. They share the prompt's pages through the prefix cache."""
        tokens, fields = np.frombuffer(self.tokens, np.int32), sampling._asdict()
        requests = [
            Request(tokens, self.limit, seed=(self.seed + index) % 2**64, salt=self.salt, media=self.media, **fields)
            for index in range(count)
        ]
        for index, request in enumerate(requests):
            request.prompt_logprobs = None if index else request.prompt_logprobs
            request.constraint = constrain() if constrain else None
        return requests

    def search(self, asked: BeamSearchParams, end_tokens: Collection[int], token_limit: int) -> BeamSearch:
        return BeamSearch(self.requests(1, Sampling(), None)[0], asked, end_tokens, token_limit)
