"""Draw the figures of `fusee bench kernels`: one panel a step, one bar an implementation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LABELS = (("fusee", "fusee"), ("eager", "eager PyTorch"), ("inductor", "Inductor"), ("library", "cuBLAS or SDPA"))


def plot(rows: Sequence[dict[str, Any]], title: str, path: Path) -> None:
    steps = list(dict.fromkeys(row["step"] for row in rows))
    figure = Figure(figsize=(9, 1 + 0.5 * len(rows)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, step in enumerate(steps):
        panel, shown = figure.add_subplot(len(steps), 1, number + 1), [row for row in rows if row["step"] == step]
        for place, (name, label) in enumerate(LABELS):
            bars = {index + 0.2 * place: row["microseconds"].get(name) for index, row in enumerate(shown)}
            if bars := {at: time for at, time in bars.items() if time}:
                panel.barh(list(bars), list(bars.values()), 0.2, color=f"C{place}", label=None if number else label)
        panel.set_yticks([index + 0.3 for index in range(len(shown))], [row["operation"] for row in shown])
        panel.set(title=step, xscale="log", xlabel="microseconds (lower is better)", xlim=(1, None))
        panel.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(LABELS))
    figure.savefig(path)
