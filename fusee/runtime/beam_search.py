"""Beam search, as rounds of one-token requests that share the engine with all other traffic."""

import heapq
from collections.abc import Collection

import msgspec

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
        self._ends = frozenset(() if asked.ignore_eos else ends)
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
        scores, self._length = [request.scores.pop() for request in self.requests], self._length + 1
        parents: list[Beam | None] = [*self._live] or [None]
        bases = [beam.logprob for beam in self._live] or [0.0]
        candidates = [each.tokens.tolist() for each in scores]  # from place 1 on, the likeliest first

        def total(row: int, place: int) -> float:
            return bases[row] + scores[row].values.item(place)

        ended = [
            Beam(parents[row], total(row, place), self._length - 1, scores[row], place, True)
            for row, tokens in enumerate(candidates if self._ends else ())
            if not self._ends.isdisjoint(tokens)
            for place, token in enumerate(tokens)
            if place and token in self._ends
        ]
        if ended:
            self._ended = self._best([*self._ended, *ended])
        # The card idles meanwhile. Merging the sorted rows looks at few candidates, and is quicker than array calls.
        heads = sorted((-total(row, 1), row, 1) for row in range(len(scores)))
        self._live, chosen = [], list[tuple[int, int]]()
        while heads and len(chosen) < self.asked.beam_width:
            cost, row, place = heapq.heappop(heads)
            if (token := candidates[row][place]) not in self._ends:
                self._live.append(Beam(parents[row], -cost, self._length, scores[row], place))
                chosen.append((row, token))
            if place + 1 < len(candidates[row]):
                heapq.heappush(heads, (-total(row, place + 1), row, place + 1))
        if self._length == self._limit or not chosen:
            self.finish_reason = "length"
            return []
        return chosen

    def result(self) -> list[Beam]:
        return self._best([*self._ended, *self._live])

    def _best(self, beams: list[Beam]) -> list[Beam]:
        ranked = sorted(beams, key=lambda beam: -beam.logprob / beam.length**self.asked.length_penalty)
        return ranked[: self.asked.beam_width]
