"""Beam search, as rounds of one-token requests that share the engine with all other traffic.

A beam's request finds its parent's pages in the prefix cache, and copies only the last, partly filled one.
So beams need no place of their own in the scheduler, and a page that was evicted is simply computed again.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from fusee.runtime.request import Request, Scores
from fusee.sampling_params import BeamSearchParams


class Beam(NamedTuple):
    tokens: np.ndarray  # with the prompt
    logprob: float
    history: tuple[Scores, ...]
    page_keys: list[bytes]
    ended: bool = False


class BeamSearch:
    """The search for one prompt."""

    def __init__(
        self, prompt: np.ndarray, asked: BeamSearchParams, limit: int, ends: Collection[int], token_limit: int
    ) -> None:
        self._asked, self._limit, self._token_limit = asked, limit, token_limit
        self._ends = [] if asked.ignore_eos else list(ends)
        self._live, self._ended = [Beam(prompt, 0.0, (), [])], list[Beam]()
        self.requests: list[Request] = []
        self.failed = False

    def begin_round(self) -> list[Request]:
        """The next requests to run, or none if the search is over."""
        live = [beam for beam in self._live if len(beam.tokens) < self._limit and not self.failed]
        top = min(2 * self._asked.beam_width, self._token_limit)
        self.requests = [
            Request(
                each.tokens,
                len(each.tokens) + 1,
                ignore_eos=True,
                logprobs=top,
                forks=True,
                page_keys=each.page_keys[:],
            )
            for each in live
        ]
        return self.requests

    def end_round(self) -> None:
        if any(request.finish_reason != "length" for request in self.requests):
            self.failed = True
            return
        tokens = np.stack([request.scores[0].tokens[1:] for request in self.requests])  # [beams, candidates]
        totals = np.stack([request.scores[0].values[1:] for request in self.requests]).astype(np.float64)
        totals += np.array([beam.logprob for beam in self._live])[:, None]
        ends = np.isin(tokens, self._ends)

        def child(parent: int, place: int) -> Beam:
            beam, request = self._live[parent], self.requests[parent]
            ids, values, _ = request.scores[0]
            chosen = Scores(np.append(ids[place + 1], ids[1:]), np.append(values[place + 1], values[1:]), place + 1)
            grown = np.append(beam.tokens, tokens[parent, place].astype(np.int32))
            return Beam(
                grown, float(totals[parent, place]), (*beam.history, chosen), request.page_keys, ends[parent, place]
            )

        self._ended = self._best([*self._ended, *(child(*each) for each in np.argwhere(ends).tolist())])
        going_on = np.flatnonzero(~ends & (tokens < self._token_limit))
        best = going_on[np.argsort(-totals.ravel()[going_on], kind="stable")[: self._asked.beam_width]]
        self._live = [child(*divmod(each, tokens.shape[1])) for each in best.tolist()]

    def result(self) -> list[Beam]:
        return self._best([*self._ended, *self._live])

    def _best(self, beams: list[Beam]) -> list[Beam]:
        """As in vLLM, a beam's length counts its prompt, and not its end token."""
        penalty = self._asked.length_penalty
        ranked = sorted(beams, key=lambda beam: -beam.logprob / (len(beam.tokens) - int(beam.ended)) ** penalty)
        return ranked[: self._asked.beam_width]
