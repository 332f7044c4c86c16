"""Beam search, as rounds of one-token requests that share the engine with all other traffic."""

from collections.abc import Collection

import msgspec
import numpy as np

from fusee.runtime.request import ListedScores, Request, Scores
from fusee.sampling_params import BeamSearchParams


class Beam(msgspec.Struct, gc=False):
    """A sequence, as its last token and a link to the rest."""

    parent: "Beam | None"
    logprob: float  # of the whole sequence
    length: int  # with the prompt, and without an end token
    among: Scores  # the candidates for its last token
    place: int  # of that token in `among`, which is its rank
    ended: bool = False

    @property
    def token(self) -> int:
        return int(self.among.tokens[self.place])

    def scores(self) -> ListedScores:
        tokens, values, _ = self.among.listed()
        tokens[0], values[0] = tokens[self.place], values[self.place]
        return tokens, values, self.place

    def path(self) -> list["Beam"]:
        """One beam for each generated token."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


class BeamSearch:
    """The search for one prompt."""

    def __init__(self, first: Request, asked: BeamSearchParams, ends: Collection[int], token_limit: int) -> None:
        """`first` has the prompt and the limit."""
        self.first, self.asked, self._limit = first, asked, first.limit
        self.label = -1  # for the caller
        self._ends = () if asked.ignore_eos else tuple(ends)
        first.limit, first.logprobs = first.prompt_length + 1, min(2 * asked.beam_width, token_limit)
        first.ignore_eos, first.search = True, self
        self.requests, self._length = [first], first.prompt_length
        self._live, self._ended = list[Beam](), list[Beam]()
        self.finish_reason: str | None = None

    def select(self) -> list[tuple[int, int]]:
        """After a round: each next beam's parent among `requests`, and its token. None are left at the end."""
        if any(request.finish_reason != "length" for request in self.requests):
            self.finish_reason = "error"
            return []
        scores, width = [request.scores.pop() for request in self.requests], self.asked.beam_width
        tokens = np.array([each.tokens for each in scores])[:, 1:]  # [beams, candidates]
        totals = np.array([each.values for each in scores], np.float64)[:, 1:]
        totals += np.array([beam.logprob for beam in self._live] or [0])[:, None]
        ends = [each for end in self._ends for each in np.flatnonzero(tokens == end).tolist()]
        parents: list[Beam | None] = [*self._live] or [None]
        self._length += 1

        def child(row: int, column: int, ended: bool = False) -> Beam:
            return Beam(parents[row], totals.item(row, column), self._length - ended, scores[row], column + 1, ended)

        if ends:
            places = (divmod(each, tokens.shape[1]) for each in sorted(ends))
            self._ended = self._best([*self._ended, *(child(row, column, True) for row, column in places)])
        best = (-totals).ravel().argsort(kind="stable")[: width + len(ends)].tolist()
        chosen = [divmod(each, tokens.shape[1]) for each in best if each not in ends][:width]
        self._live = [child(*each) for each in chosen]
        if self._length == self._limit or not chosen:
            self.finish_reason = "length"
            return []
        return [(row, tokens.item(row, column)) for row, column in chosen]

    def result(self) -> list[Beam]:
        return self._best([*self._ended, *self._live])

    def _best(self, beams: list[Beam]) -> list[Beam]:
        ranked = sorted(beams, key=lambda beam: -beam.logprob / beam.length**self.asked.length_penalty)
        return ranked[: self.asked.beam_width]
