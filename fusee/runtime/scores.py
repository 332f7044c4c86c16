"""Log-probabilities, for the steps in which a request asks for them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fusee.runtime.request import Request, Scores
from fusee.runtime.scheduler import Batch, Scheduler


class Scoring(NamedTuple):
    """What a step is to score."""

    normalize: bool
    token_limit: int
    top: int  # the likeliest tokens to give for each sample; -1 to score none
    prompt_top: int
    prompt_rows: np.ndarray  # rows of the step
    prompt_targets: np.ndarray  # the token that follows each
    prompt_spans: list[tuple[Request, int, int]]  # whose those rows are: the first position, and the count


def plan_scoring(scheduler: Scheduler, batch: Batch, normalize: bool, token_limit: int) -> Scoring | None:
    top = int(scheduler.logprobs[batch.seats[batch.sampling]].max(initial=-1))
    spans, rows, targets = [], [], []
    for index in np.flatnonzero(scheduler.scores_prompt[batch.seats]).tolist():
        request, start = scheduler.running[int(batch.seats[index])], int(batch.starts[index])
        count = min(int(batch.counts[index]), request.prompt_length - 1 - start)
        if count > 0 and request.lacks_prompt_scores:
            spans.append((request, start, count))
            rows.append(batch.counts[:index].sum() + np.arange(count))
            targets.append(request.tokens[start + 1 : start + 1 + count])
    if top < 0 and not spans:
        return None
    prompt_top = max((request.prompt_logprobs or 0 for request, _, _ in spans), default=0)
    joined = (np.concatenate([np.empty(0), *each]).astype(np.int32) for each in (rows, targets))
    return Scoring(normalize, token_limit, top, prompt_top, next(joined), next(joined), spans)


def record_scores(scheduler: Scheduler, batch: Batch, scores: np.ndarray) -> None:
    samples, seats = scheduler.current(batch)
    tops = scheduler.logprobs[seats]
    for top in set(tops.tolist()) - {-1}:
        for seat, row in zip(seats[tops == top].tolist(), _rows(scores, samples[tops == top], top), strict=True):
            scheduler.running[seat].scores.append(row)


def record_prompt_scores(scoring: Scoring, scores: np.ndarray) -> None:
    """After a preemption a request's first positions come again, and are skipped."""
    row = 0
    for request, start, count in scoring.prompt_spans:
        fresh = np.arange(row + len(request.prompt_scores) - start, row + count)
        request.prompt_scores += _rows(scores, fresh, request.prompt_logprobs or 0)
        row += count


def _rows(scores: np.ndarray, rows: np.ndarray, top: int) -> Iterator[Scores]:
    """Copies, which hold neither the device's buffer nor the columns that only other requests asked for."""
    own = scores[rows, : 3 + 2 * top]
    return map(Scores, own[:, 1::2], own[:, 2::2].view(np.float32), own[:, 0].tolist())
