"""Place every activation and scratch buffer in one block of memory, so that no start needs a profiling run."""

from collections.abc import Iterable

from fusee.kernels.instructions import SCRATCH, Instruction, blocks
from fusee.kernels.values import SAMPLES, TOKENS, values_in
from fusee.program.program import Program

ALIGNMENT = 256


def plan_arena(program: Program, instructions: Iterable[Instruction]) -> tuple[dict[str, int], int]:
    """Offsets by name, and the total size. All buckets use the places that the largest needs."""
    scratch: dict[str, int] = {}
    for value in {value for each in instructions for value in values_in(each) if value.name.startswith(SCRATCH)}:
        scratch[value.name] = max(scratch.get(value.name, 0), value.bytes({}))
    offsets, start = {}, 0
    for name in sorted(scratch):  # never shared, since arrival counters must stay at zero between uses
        offsets[name], start = start, start + _aligned(scratch[name])

    statements, sizes = program.body + program.tail, {TOKENS: program.max_tokens, SAMPLES: program.max_sequences}
    last_use = {value.name: index for index, statement in enumerate(statements) for value in values_in(statement)}
    # To score a prompt the tail runs again, so all that it reads stays to the end.
    last_use |= {value.name: len(statements) for value in values_in(program.tail)}
    live: list[tuple[int, int, int]] = []  # offset, end, last use
    total = start
    for index, (output, _) in enumerate(statements):
        live = sorted(each for each in live if each[2] >= index)
        offset, size = start, _aligned(output.bytes(sizes))
        for taken, end, _ in live:  # the first gap that fits
            if offset + size <= taken:
                break
            offset = end
        live.append((offset, offset + size, last_use[output.name]))
        offsets[output.name], total = offset, max(total, offset + size)
    return offsets, total


def _aligned(size: int) -> int:
    return blocks(size, ALIGNMENT) * ALIGNMENT
