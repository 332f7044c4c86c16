"""Choose each statement's kernels for every bucket, and place their buffers."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

from fusee.compiler.arena import plan_arena
from fusee.compiler.buckets import body_buckets, decode_sizes
from fusee.compiler.ending import find_ending
from fusee.kernels.instructions import Bucket, Target
from fusee.kernels.score import Score
from fusee.kernels.values import SAMPLES, TOKENS
from fusee.program.program import Plan, Program, plan_statements


def plan_program(program: Program, target: Target, tuned: Mapping[Hashable, Any] | None = None) -> Plan:
    """A plan with no binaries yet."""
    most, tuned, score = program.max_sequences, tuned or {}, Score(program.logits)

    def for_samples(samples: int) -> Bucket:
        return Bucket(target, {TOKENS: program.max_tokens, SAMPLES: samples}, most, False, tuned)

    buckets = {
        kind: Bucket(target, {TOKENS: kind.tokens}, most, kind.decode_only, tuned, kind.contexts)
        for kind in body_buckets(most, program.max_tokens)
    }
    bodies = {kind: plan_statements(program.body, bucket) for kind, bucket in buckets.items()}
    tails = {samples: plan_statements(program.tail, for_samples(samples)) for samples in decode_sizes(most)}
    scoring = tuple(score.plan(score.output, for_samples(most)))
    offsets, size = plan_arena(program, itertools.chain(*bodies.values(), *tails.values(), scoring))
    return Plan(target, bodies, tails, find_ending(program, buckets), scoring, offsets, size, binaries={}, tuned=tuned)
