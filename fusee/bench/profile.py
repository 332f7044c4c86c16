"""`fusee profile`: where a step's time goes.

Launches overlap, so none has a duration of its own. A launch's time here is what it adds to the step: the step's
graph is timed up to each launch in turn, and the differences are averaged over the layers.
"""

import statistics
from collections import defaultdict

from fusee.bench.floors import Ceilings, Work, measure_ceilings, work_of
from fusee.bench.naming import describe
from fusee.bench.programs import bucket_for, program_for
from fusee.compiler.printing import instruction_name
from fusee.config import Settings
from fusee.kernels.instructions import Instruction, Product
from fusee.kernels.values import ANY, values_in
from fusee.program.program import Statement, plan_statements
from fusee.program.targets import require_gpu
from fusee.program.testbed import Card, Testbed


def profile(settings: Settings, rows: int, context: int, prefill: bool) -> str:
    target = require_gpu("fusee profile")
    program = program_for(settings, target)
    rows = bucket_for(program, rows, prefill).tokens
    with Card(target) as card:
        card.load(program.plan.binaries if program.plan else {})
        return profile_step(Testbed(program, card, rows, context, prefill), measure_ceilings(card))


def profile_step(testbed: Testbed, ceilings: Ceilings) -> str:
    program, card = testbed.program, testbed.card
    # The tail goes first, as it does between real steps: its weights push all others out of L2.
    actions = testbed.actions(plan_statements(program.tail, testbed.bucket))
    before = card.microseconds(actions)
    figures: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    for statement in program.body + program.tail:
        instructions = statement.operation.plan(statement.output, testbed.bucket)
        for instruction in instructions:
            actions += testbed.actions([instruction])
            after, work = card.microseconds(actions, repeats=3), _work(instruction, instructions, statement, testbed)
            figures[describe(statement), instruction_name(instruction)].append((after - before, ceilings.floor(work)))
            before = after
    total, floor = (sum(pair[part] for pairs in figures.values() for pair in pairs) for part in (0, 1))
    step = (
        f"Prefill of {testbed.context} tokens"
        if testbed.prefill
        else f"Decode of {testbed.requests} at context {testbed.context}"
    )
    lines = [
        str(ceilings),
        f"{'operation':<42}{'launch':<19}{'count':>6}{'us each':>9}{'floor':>9}{'us in all':>11}{'share':>7}",
    ]
    for (operation, launch), pairs in figures.items():
        time, least = (statistics.mean(part) for part in zip(*pairs, strict=True))
        spent = time * len(pairs)
        lines.append(
            f"{operation:<42}{launch:<19}{len(pairs):>6}{time:>9.1f}{least:>9.1f}{spent:>11.0f}{spent / total:>7.0%}"
        )
    return "\n".join([*lines, f"{step}: {total:.0f} us on the GPU, against a floor of {floor:.0f} us."])


def _work(instruction: Instruction, siblings: list[Instruction], statement: Statement, testbed: Testbed) -> Work:
    """One launch does a statement's main work. The others only move its rows, in and out."""
    attention = "prefill_attention" if testbed.prefill else "decode_attention"
    main = "vector_product", "sliced_product", "matrix_product", attention
    if len(siblings) == 1 or isinstance(instruction, Product) or instruction_name(instruction) in main:
        return work_of(statement, testbed)
    if instruction_name(instruction) == "decode_attention":
        return Work(0, 0)  # a prefill has no tiles for it
    values = {value for value in values_in(instruction) if value not in testbed.program.weights}
    return Work(sum(value.bytes({**testbed.bucket.sizes, ANY: 0}) for value in values), 0)
