"""`fusee bench kernels`: each operation's kernels beside eager PyTorch, Inductor, and cuBLAS or SDPA."""

import importlib.util
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusee.bench.cases import PEERS, Case, cases
from fusee.bench.floors import Ceilings, measure_ceilings
from fusee.bench.programs import bucket_for, program_for
from fusee.config import Settings
from fusee.errors import SettingsError
from fusee.program.targets import require_gpu
from fusee.program.testbed import Card

HEADER = (
    f"{'operation':<42}{'step':<14}{'fusee us':>9}{'eager':>9}{'Inductor':>9}{'library':>9}{'rate':>14}{'ceiling':>9}"
)


def bench_kernels(
    settings: Settings,
    batches: Sequence[int],
    prefills: Sequence[int],
    context: int,
    inductor: bool,
    json_file: Path | None,
    plot_file: Path | None,
) -> None:
    _check_outputs(json_file, plot_file)
    target = require_gpu("fusee bench kernels")
    program, rows = program_for(settings, target), []
    steps = [(size, False) for size in batches] + [(size, True) for size in prefills]
    buckets = dict.fromkeys(bucket_for(program, *step) for step in steps)
    peers = [each for each in PEERS if inductor or each != "inductor"]
    with Card(target) as card, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Inductor's advice is for its users
        card.load(program.plan.binaries if program.plan else {})
        ceilings = measure_ceilings(card)
        print(f"{ceilings} The library is cuBLAS's bare product, or SDPA.\n{HEADER}")
        for size, decode_only, _ in buckets:
            for case in cases(program, card, size, context, not decode_only):
                rows.append(measure(case, peers, ceilings))
                print(_line(rows[-1]), flush=True)
    if json_file:
        json_file.write_text(json.dumps({"model": settings.model, "context": context, "rows": rows}, indent=1))
    if plot_file:
        from fusee.bench.plot import plot

        plot(rows, settings.model, plot_file)


def measure(case: Case, peers: Sequence[str], ceilings: Ceilings) -> dict[str, Any]:
    testbed, error, times = case.testbed, case.check(), {}
    for name in ("fusee", *peers):
        if actions := case.actions(name):
            times[name] = testbed.card.microseconds(actions) / case.count
    return {
        "operation": case.name,
        "step": f"prefill {testbed.context}" if testbed.prefill else f"decode {testbed.requests}",
        "microseconds": times,
        "error": error,
        "terabytes_per_second": case.work.bytes / times["fusee"] / 1e6,
        "teraflops": case.work.flops / times["fusee"] / 1e6,
        "bound_by": "memory" if case.work.bytes / ceilings.bytes >= case.work.flops / ceilings.flops else "arithmetic",
        "share_of_ceiling": ceilings.floor(case.work) / times["fusee"],
    }


def _line(row: dict[str, Any]) -> str:
    times = [f"{row['microseconds'][name]:.1f}" if name in row["microseconds"] else "-" for name in ("fusee", *PEERS)]
    by_memory = row["bound_by"] == "memory"
    rate = f"{row['terabytes_per_second']:.2f} TB/s" if by_memory else f"{row['teraflops']:.0f} TFLOP/s"
    cells = "".join(f"{each:>9}" for each in times)
    return f"{row['operation']:<42}{row['step']:<14}{cells}{rate:>14}{row['share_of_ceiling']:>9.0%}"


def _check_outputs(json_file: Path | None, plot_file: Path | None) -> None:
    """Before the minutes of measuring, not after."""
    for path in filter(None, (json_file, plot_file)):
        if path.is_dir() or not path.parent.is_dir():
            raise SettingsError(f"Cannot write {path}: it must name a file in a folder that exists.")
    if plot_file and plot_file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SettingsError(f"The plot's name must end in .png, .svg or .pdf, not {plot_file.name!r}.")
    if plot_file and importlib.util.find_spec("matplotlib") is None:
        raise SettingsError("--plot needs matplotlib: pip install matplotlib")
