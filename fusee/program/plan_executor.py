"""Give a plan its memory, and run each step on the buckets that fit it."""

import bisect
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fusee.kernels import step_inputs as fields
from fusee.kernels.instructions import LONG, SHARED, Bucket, Instruction
from fusee.kernels.score import Score
from fusee.kernels.values import SAMPLES, TOKENS, Step
from fusee.program.binding import Action, Launcher, Piece, as_bytes, bind, shaped
from fusee.program.prefixes import PrefixFinder
from fusee.program.program import BodyBucket, Plan, Program
from fusee.program.step_layout import StepLayout

type Inputs = Mapping[str, np.ndarray]

LONG_CONTEXT = 2048
FEWEST_CUT_ROWS = 512  # of a step whose ending leaves rows out. With fewer, moving the others costs as much.
WHOLE, START, ENDING, TAIL = "whole", "start", "ending", "tail"


class Section(NamedTuple):
    """Instructions that are launched together: a part of a body, or the tail for a number of samples."""

    part: str
    bucket: BodyBucket | int


class PlanExecutor:
    def __init__(self, program: Program, plan: Plan, launcher: Launcher, device: torch.device) -> None:
        self._program, self._plan, self._launcher = program, plan, launcher
        self._layouts = {bucket: StepLayout(program, bucket) for bucket in plan.bodies}
        self._sizes = {only: [size for size, *kind in plan.bodies if kind == [only, ""]] for only in (True, False)}
        cuts = plan.ending is not None and program.max_tokens >= FEWEST_CUT_ROWS
        endings = [self._for_long_contexts(BodyBucket(size, True)) for size in self._sizes[True]] * cuts
        self._endings = {bucket.tokens: (bucket, StepLayout(program, bucket, whole=False)) for bucket in endings}
        self._prefixes = PrefixFinder(program)
        shares = not (any(program.windows) or program.cross_groups)
        self._most_split_rows = min(program.max_sequences, fields.TILE_ROWS) * shares
        self.actions: dict[Section, list[Action]] = {}
        capacity = max(layout.capacity for layout in self._layouts.values())
        self.inputs = torch.zeros(capacity, dtype=torch.int32, device=device)
        arena = torch.zeros(plan.arena_bytes, dtype=torch.uint8, device=device)
        self._memory = {name: arena[offset:] for name, offset in plan.offsets.items()}
        most = {TOKENS: program.max_tokens, SAMPLES: program.max_sequences}
        carried = plan.ending.carried if plan.ending else ()
        self.sampled = shaped(self._memory, fields.SAMPLED, most)
        self.logits = shaped(self._memory, program.logits, most)[0]
        self._carried = [shaped(self._memory, each, most).view(program.max_tokens, -1) for each in carried]
        offsets = next(iter(self._layouts.values())).offsets
        self._sample_rows, self._sample_seats = (
            self.inputs[offsets[each.name] :][: program.max_sequences]
            for each in (fields.SAMPLE_ROWS, fields.SAMPLE_SEATS)
        )

    def prepare(self, tensors: Mapping[str, torch.Tensor], capture: Callable[[list[Piece]], list[Action]]) -> None:
        """`tensors` are those that outlive a step: the weights, the KV cache and the last sampled tokens."""
        self._memory |= {name: as_bytes(tensor) for name, tensor in tensors.items()}
        # Large ones come first, so that the small reuse their graphs' memory.
        for section, instructions, layout, sizes in reversed(list(self._sections())):
            inputs = {name: as_bytes(self.inputs[start:]) for name, start in layout.offsets.items()}
            self.actions[section] = capture(bind(instructions, self._memory | inputs, sizes, self._launcher))

    def run_body(self, inputs: Inputs, staging: Sequence[torch.Tensor]) -> None:
        """`staging` is two host buffers like `self.inputs`, which must be left alone until the step has ended."""
        body, inputs = self._choose(inputs)
        self._send(self._layouts[body], inputs, staging[0])
        if not self._is_cut(body):
            return self._run(WHOLE, body)
        self._run(START, body)
        if inputs[fields.SCORES_PROMPTS.name].item():
            self._run(ENDING, body)
        elif samples := inputs[fields.SAMPLE_ROWS.name].size:
            for rows in self._carried:
                rows[:samples] = rows.index_select(0, self._sample_rows[:samples])
            bucket, layout = self._endings[self._padded(samples, True)]
            alone = _as_decoding(inputs, inputs[fields.SAMPLE_ROWS.name])
            self._send(layout, {**alone, fields.SAMPLE_ROWS.name: np.arange(samples, dtype=np.int32)}, staging[1])
            self._run(ENDING, bucket)

    def run_tail(self, samples: int) -> None:
        if samples:
            self._run(TAIL, self._padded(samples, True))

    def logits_of(self, rows: torch.Tensor) -> torch.Tensor:
        """After a step that scores prompts: run the tail again on other rows, and sample nothing."""
        self._sample_rows[: len(rows)].copy_(rows)
        self._sample_seats.fill_(-1)
        self.run_tail(len(rows))
        return self.logits[: len(rows)]

    def score(self, operation: Score, step: Step) -> torch.Tensor:
        output, bucket = operation.output, Bucket(self._plan.target, step.sizes, self._program.max_sequences)
        result = self.inputs.new_empty(output.sized(step.sizes))
        given = {name: as_bytes(each) for name, each in (*step.tensors.items(), (output.name, result))}
        (piece,) = bind(operation.plan(output, bucket), ChainMap(given, self._memory), step.sizes, self._launcher)
        for action in piece.actions:
            action()
        return result

    def _sections(self) -> Iterator[tuple[Section, Sequence[Instruction], StepLayout, dict[str, int]]]:
        lengths = self._plan.ending.lengths if self._plan.ending else {}
        for bucket, layout in self._endings.values():
            ending = self._plan.bodies[bucket][-lengths[bucket] :]
            yield Section(ENDING, bucket), ending, layout, {TOKENS: bucket.tokens}
        for bucket, layout in self._layouts.items():
            body = self._plan.bodies[bucket]
            parts = {WHOLE: body}
            if self._is_cut(bucket):
                parts = {ENDING: body[-lengths[bucket] :], START: body[: -lengths[bucket]]}
            yield from ((Section(part, bucket), some, layout, {TOKENS: bucket.tokens}) for part, some in parts.items())
        for samples, tail in self._plan.tails.items():  # it picks its rows from a body's result, of any length
            yield Section(TAIL, samples), tail, layout, {TOKENS: self._program.max_tokens, SAMPLES: samples}

    def _choose(self, inputs: Inputs) -> tuple[BodyBucket, Inputs]:
        positions, prefills = inputs[fields.POSITIONS.name], inputs[fields.PREFILL_TILES.name]
        # A few prefill tiles are too few programs to read a long context. As decoding rows they split it, and share it.
        if len(prefills) and positions.size <= self._most_split_rows and prefills[:, 2].max() >= LONG_CONTEXT:
            inputs = _as_decoding(inputs, np.arange(positions.size))
        decode_only = inputs[fields.PREFILL_TILES.name].size == 0
        body = BodyBucket(self._padded(positions.size, decode_only), decode_only)
        shared, long = body._replace(contexts=SHARED), self._for_long_contexts(body)
        if shared in self._layouts and (prefixes := self._prefixes.find(inputs, body.tokens)):
            return shared, {**inputs, **prefixes}
        return long if long != body and positions.max() >= LONG_CONTEXT else body, inputs

    def _padded(self, rows: int, decode_only: bool) -> int:
        sizes = self._sizes[decode_only]
        return sizes[bisect.bisect_left(sizes, rows)]

    def _for_long_contexts(self, body: BodyBucket) -> BodyBucket:
        return long if (long := body._replace(contexts=LONG)) in self._layouts else body

    def _is_cut(self, body: BodyBucket) -> bool:
        return bool(self._endings) and not body.decode_only and body.tokens >= FEWEST_CUT_ROWS

    def _send(self, layout: StepLayout, inputs: Inputs, staging: torch.Tensor) -> None:
        length = layout.pack(inputs, staging.numpy())
        self.inputs[:length].copy_(staging[:length], non_blocking=True)

    def _run(self, part: str, bucket: BodyBucket | int) -> None:
        for action in self.actions[Section(part, bucket)]:
            action()


def _as_decoding(inputs: Inputs, rows: np.ndarray) -> Inputs:
    """With a decode tile for each of these rows, which are numbered anew, and no other tile."""
    tiles = np.vstack([inputs[each.name] for each in fields.OWN_TILES[1:]])
    tiles = tiles[tiles[:, 0].argsort()]
    own = tiles[tiles[:, 0].searchsorted(rows, "right") - 1]
    own[:, 0], own[:, 1], own[:, 2] = np.arange(len(rows)), 1, inputs[fields.POSITIONS.name][0, rows]
    described = np.array([len(rows), 0], np.int32), own, own[:0]
    return {**inputs, **{value.name: array for value, array in zip(fields.OWN_TILES, described, strict=True)}}
