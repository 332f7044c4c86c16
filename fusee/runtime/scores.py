"""Log-probabilities, for the steps in which a request asks for them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fusee.runtime.request import Request, Scores
from fusee.runtime.scheduler import Batch, Scheduler

BLOCK = 128  # tokens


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


def score(tokens: torch.Tensor, logits: torch.Tensor, top: int, scoring: Scoring) -> tuple[torch.Tensor, ...]:
    """Token ids and their values [rows, 1 + top], the given token first; and its rank [rows]."""
    values = logits.log_softmax(-1) if scoring.normalize else logits
    given = tokens.clamp(min=0).long()[:, None]
    ids = torch.cat((given, _likeliest(values[:, : max(scoring.token_limit, top)], top)), -1)  # not the padding
    last = values.shape[1] - 1  # an image's token may lie past it
    chosen = values.gather(-1, ids.clamp(max=last)).masked_fill_(ids > last, -torch.inf)
    return ids, chosen, 1 + (values[:, : scoring.token_limit] > chosen[:, :1]).sum(-1, dtype=torch.int32)


def _likeliest(values: torch.Tensor, top: int) -> torch.Tensor:
    """They lie in the blocks with the greatest maxima, or in the rest of the row. That saves most of a full search."""
    whole = values.shape[1] // BLOCK * BLOCK
    if not 0 < top * BLOCK * 4 < whole:
        return values.topk(top).indices
    best = values[:, :whole].unflatten(1, (-1, BLOCK)).amax(2).topk(top, sorted=False).indices
    columns = torch.arange(values.shape[1], device=values.device)
    among = torch.cat((columns[:whole].view(-1, BLOCK)[best].flatten(1), columns[whole:].expand(len(best), -1)), 1)
    return among.gather(1, values.gather(1, among).topk(top).indices)


def record_scores(scheduler: Scheduler, batch: Batch, scores: Sequence[np.ndarray]) -> None:
    samples, seats = scheduler.current(batch)
    tops = scheduler.logprobs[seats]
    for top in set(tops.tolist()) - {-1}:
        for seat, row in zip(seats[tops == top].tolist(), _rows(scores, samples[tops == top], top), strict=True):
            scheduler.running[seat].scores.append(row)


def record_prompt_scores(scoring: Scoring, scores: Sequence[np.ndarray]) -> None:
    """After a preemption a request's first positions come again, and are skipped."""
    row = 0
    for request, start, count in scoring.prompt_spans:
        fresh = np.arange(row + len(request.prompt_scores) - start, row + count)
        request.prompt_scores += _rows(scores, fresh, request.prompt_logprobs or 0)
        row += count


def _rows(scores: Sequence[np.ndarray], rows: np.ndarray, top: int) -> Iterator[Scores]:
    """Copies, which hold neither the device's buffer nor the columns that only other requests asked for."""
    tokens, values, ranks = scores
    return map(Scores, tokens[rows, : top + 1], values[rows, : top + 1], ranks[rows].tolist())
