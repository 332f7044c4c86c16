"""The dump's index.html. The template escapes all that it is given, and the page has no script."""

import difflib
import itertools
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from fusee.compiler.dump.drawing import lay_out
from fusee.compiler.pipeline import Compilation
from fusee.compiler.printing import instruction_name, operation_name, show
from fusee.kernels.instructions import Bucket
from fusee.kernels.values import SAMPLES, TOKENS, values_in

HUES = (215, 30, 140, 290, 355, 180, 60)


class Row(NamedTuple):
    """One statement, at batch 1."""

    launches: str
    operation: str
    absorbed: list[str]
    hue: int


def page(title: str, compilation: Compilation, graphs: Sequence[str]) -> str:
    program, lineage, target = compilation.program, compilation.lineage, compilation.job.target
    statements, layer = program.body + program.tail, lineage.layer_statements()
    bucket = target and Bucket(target, {TOKENS: 1, SAMPLES: 1}, program.max_sequences, decode_only=True)
    rows = {}
    for (output, operation), hue in zip(statements, itertools.cycle(HUES)):
        names = map(instruction_name, operation.plan(output, bucket)) if bucket else [operation_name(operation)]
        rows[output.name] = Row(" + ".join(names), show(operation), lineage.absorbed[output.name], hue)
    owners = {name: output for output in reversed(rows) for name in rows[output].absorbed}
    before = {name: traced.inputs for name, traced in lineage.traced.items() if lineage.in_layer(name)}
    after = {
        output.name: [value.name for value in values_in(each)] for output, each in statements if output.name in layer
    }
    diffs = [
        list(difflib.unified_diff(earlier.splitlines(), later.splitlines(), n=1, lineterm=""))[2:]
        for earlier, later in itertools.pairwise(graphs)
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8")).render(
        title=title,
        target=f"sm_{target.architecture}" if target else "the CPU",
        layer=lineage.layer,
        traced=lineage.traced,
        rows=rows,
        owners=owners,
        before=lay_out(before, (76, 15), (8, 6)),
        after=lay_out(after, (300, 62), (20, 80)) if len(after) < 9 else lay_out(after, (220, 34), (10, 12)),
        passes=[(*match, diff) for match, diff in zip(compilation.matches, diffs, strict=True)],
    )
