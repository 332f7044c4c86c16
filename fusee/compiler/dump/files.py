"""The files of a dump."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from fusee.compiler.dump.kernels import kernel_files
from fusee.compiler.dump.page import page
from fusee.compiler.pipeline import optimize
from fusee.compiler.plan import plan_program
from fusee.compiler.printing import instruction_name, show, show_graph, show_type
from fusee.kernels.instructions import Instruction, Kernel, Launch
from fusee.kernels.values import SAMPLES, TOKENS, values_in
from fusee.program.binding import stretches
from fusee.program.job import Job
from fusee.program.program import Plan

LISTING = "dump_files.txt"


def own_files(folder: Path) -> list[str]:
    """What an earlier dump wrote into the folder."""
    with contextlib.suppress(OSError, ValueError):
        names = (folder / LISTING).read_text().split()
        return [LISTING, *(name for name in names if not Path(name).is_absolute())]
    return []


def dump_files(job: Job, title: str) -> dict[str, str]:
    graphs: list[str] = []
    compilation = optimize(job, observe=lambda graph: graphs.append(show_graph(graph)))
    program, names = compilation.program, ["traced", *(name for name, _ in compilation.matches)]
    files = {f"graphs/{index:02}_{name}.py": graphs[index] for index, name in enumerate(names)}
    files["program.py"] = "".join(
        f"# The {part}\n"
        + "".join(f"{output.name}: {show_type(output)} = {show(each)}\n" for output, each in statements)
        for part, statements in (("body", program.body), ("tail", program.tail))
    )
    if job.target:
        plan = plan_program(program, job.target)
        labels, kernels = kernel_files(plan)
        for (tokens, decode_only, contexts), instructions in plan.bodies.items():
            name = f"buckets/{'decode' if decode_only else 'mixed'}_{tokens:05}{contexts and '_'}{contexts}.txt"
            files[name] = _bucket(instructions, {TOKENS: tokens}, plan, labels)
        for samples, instructions in plan.tails.items():
            sizes = {TOKENS: program.max_tokens, SAMPLES: samples}
            files[f"buckets/tail_{samples:05}.txt"] = _bucket(instructions, sizes, plan, labels)
        files |= kernels
    files["index.html"] = page(title, compilation, graphs)
    return {LISTING: "".join(f"{name}\n" for name in sorted(files)), **files}


def _bucket(
    instructions: Sequence[Instruction], sizes: Mapping[str, int], plan: Plan, labels: Mapping[Kernel, str]
) -> str:
    lines = []
    for number, (capturable, piece) in enumerate(stretches(instructions), 1):
        lines.append(f"# Piece {number}: {'one CUDA graph' if capturable else 'outside any graph'}")
        for each in piece:
            name = f"{labels[each.kernel]}{list(each.grid)}" if isinstance(each, Launch) else instruction_name(each)
            lines.append(f"{name}({', '.join(dict.fromkeys(value.name for value in values_in(each)))})")
    lines += ["", f"# Memory: places in the arena of {plan.arena_bytes} bytes", f"{'offset':>12} {'bytes':>12}  value"]
    for value in dict.fromkeys(value for value in values_in(instructions) if value.name in plan.offsets):
        lines.append(f"{plan.offsets[value.name]:>12} {value.bytes(sizes):>12}  {value.name}: {show_type(value)}")
    return "\n".join(lines) + "\n"
