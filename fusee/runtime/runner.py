"""What the engine asks of a device, and the parts that all devices share."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from fusee.kernels.score import SCORED_TOKENS, Score
from fusee.kernels.step_inputs import LAST_SAMPLED, sample_masks, shaping_state
from fusee.kernels.values import ANY, SAMPLES, Step, Value
from fusee.program.program import Program
from fusee.program.reference_executor import Outcome
from fusee.runtime.media_pages import MediaWork
from fusee.runtime.page_tables import Capacity, Copies
from fusee.runtime.scores import Scoring
from fusee.runtime.shaping import Masks, RowEdit

CACHE = "whole_cache"  # all storages as one tensor
COPIED_BYTES = 2**27


class StepResult(NamedTuple):
    tokens: np.ndarray  # [samples]
    scores: np.ndarray | None = None  # as `Score` gives them, if asked for
    prompt_scores: np.ndarray | None = None

    @classmethod
    def of(cls, tokens: torch.Tensor, scored: Sequence[torch.Tensor | None]) -> "StepResult":
        return cls(tokens.numpy(), *(each if each is None else each.numpy() for each in scored))


class Runner(Protocol):
    capacity: Capacity
    on_gpu: bool

    def run_body(self, inputs: Mapping[str, np.ndarray], page_copies: Copies, media: MediaWork | None) -> None:
        """Start a step. Pages are first copied, and then items are encoded."""

    def run_tail(
        self, edits: Sequence[RowEdit], masks: Masks | None, scoring: Scoring | None
    ) -> Callable[[], StepResult]:
        """Go on with the step, and return a call that waits for it. At most two steps may be unwaited."""

    def drain(self) -> None:
        """Wait for whatever was launched."""

    def close(self) -> None:
        """Free everything. Safe to repeat."""


def allocate_state(program: Program, pages: int, device: torch.device) -> dict[str, torch.Tensor]:
    """The tensors that steps hand to each other. None is cleared: nothing unwritten decides a result."""
    first = program.storages[0]
    cache = torch.empty(len(program.storages), *first.sized({ANY: pages}), dtype=first.dtype, device=device)
    state = {CACHE: cache, **{each.name: part for each, part in zip(program.storages, cache, strict=True)}}
    for each in shaping_state(program.logits.width):
        state[each.name] = torch.empty(each.sized({ANY: program.max_sequences}), dtype=each.dtype, device=device)
    return state | {LAST_SAMPLED.name: torch.zeros(program.max_sequences, dtype=torch.int32, device=device)}


def seat_bytes(program: Program) -> int:
    return sum(each.bytes({ANY: program.max_sequences}) for each in shaping_state(program.logits.width))


def copy_pages(tensors: Mapping[str, torch.Tensor], copies: Copies) -> None:
    """In order, since a page may be given out again once it has been read; and a few at a time, to bound the memory."""
    if copies:
        storages, count = tensors[CACHE].shape[:2]
        # Wide elements copy faster. With one index for storage and page, torch does not split the launch.
        pages = tensors[CACHE].view(storages * count, -1).view(torch.int64)
        pairs = (np.array(copies)[:, None] + count * np.arange(storages)[:, None]).reshape(-1, 2)
        for some in upload(pairs, pages.device).split(max(COPIED_BYTES // pages[0].nbytes, 1)):
            pages[some[:, 1]] = pages[some[:, 0]]


def apply_edits(tensors: Mapping[str, torch.Tensor], edits: Sequence[RowEdit], masks: Masks | None) -> None:
    for name, seat, fill, tokens, values in edits:
        row = tensors[name][seat].fill_(fill)
        row.index_copy_(0, upload(tokens, row.device), upload(values, row.device))
    if masks is not None:
        rows = tensors[sample_masks(0).name][: masks.shape[0]]
        staged = torch.empty(masks.shape, dtype=rows.dtype, pin_memory=rows.is_cuda)  # torch reuses pinned memory
        masks.write(staged.numpy())
        rows.copy_(staged.to(rows.device, non_blocking=True)[:, : rows.shape[1]])


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without waiting for the step in flight."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def score_step(
    scoring: Scoring, outcome: Outcome, most_rows: int, run: Callable[[Score, Step], torch.Tensor]
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The samples' scores, and the prompts'. For those the tail runs again, on at most `most_rows` rows at a time."""

    def score(tokens: torch.Tensor, logits: torch.Tensor, top: int) -> torch.Tensor:
        source = Value("scored_logits", (1, SAMPLES, logits.shape[1]), torch.float32)
        step = Step({SCORED_TOKENS.name: tokens, source.name: logits[None]}, {SAMPLES: len(tokens)})
        return run(Score(source, top, scoring.token_limit, scoring.normalize), step)

    scores = score(outcome.tokens, outcome.logits, scoring.top) if scoring.top >= 0 else None
    if not len(scoring.prompt_rows):
        return scores, None
    rows, targets = (
        upload(each, outcome.tokens.device).split(most_rows) for each in (scoring.prompt_rows, scoring.prompt_targets)
    )
    pairs = zip(rows, targets, strict=True)
    return scores, torch.cat(
        [score(following, outcome.logits_of(some), scoring.prompt_top) for some, following in pairs]
    )
