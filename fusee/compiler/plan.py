"""Choose each statement's kernels for every bucket, and place their buffers."""

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from fusee.compiler.arena import plan_arena
from fusee.compiler.buckets import body_buckets, decode_sizes
from fusee.kernels.instructions import Bucket, Instruction, Target
from fusee.kernels.values import SAMPLES, TOKENS
from fusee.program.program import BodyBucket, Plan, Program, Statement, plan_statements


def plan_program(program: Program, target: Target, tuned: Mapping[Hashable, Any] | None = None) -> Plan:
    """A plan with no binaries yet."""

    def plan(statements: Iterable[Statement], sizes: dict[str, int], kind: BodyBucket) -> tuple[Instruction, ...]:
        bucket = Bucket(target, sizes, program.max_sequences, kind.decode_only, tuned or {}, kind.contexts)
        return plan_statements(statements, bucket)

    bodies = {
        bucket: plan(program.body, {TOKENS: bucket.tokens}, bucket)
        for bucket in body_buckets(program.max_sequences, program.max_tokens)
    }
    tails = {
        samples: plan(program.tail, {TOKENS: program.max_tokens, SAMPLES: samples}, BodyBucket(samples, False))
        for samples in decode_sizes(program.max_sequences)
    }
    offsets, size = plan_arena(program, itertools.chain(*bodies.values(), *tails.values()))
    return Plan(target, bodies, tails, offsets, size, binaries={}, tuned=tuned or {})
