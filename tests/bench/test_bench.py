import dataclasses
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from fusee.bench.cases import cases
from fusee.bench.floors import Ceilings, Work
from fusee.bench.kernels import measure
from fusee.bench.plot import plot
from fusee.bench.profile import profile_step
from fusee.cli import main
from fusee.compiler.plan import plan_program
from fusee.errors import EngineError
from fusee.program.testbed import Testbed as Bed
from tests.support.architectures import write_shrunk
from tests.support.interpreter import InterpretedCard
from tests.support.media import FAMILIES, write_media_checkpoint
from tests.support.processes import are_gone
from tests.support.programs import planned, program_of
from tests.support.serving import ON_CPU, wait_for

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the commands themselves are run")
NAMES = [
    "rowwise gather 96",
    "product norm+160x96+rotary+kv",
    "attention 6/2x16",
    "product 96x96+residual",
    "product norm+336x96+gated",
    "product 96x168+residual",
    "product gather+norm+301x96",
    "sample",
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return planned(tmp_path_factory.mktemp("bench"), "llama", "float16")


@interpreted
@pytest.mark.parametrize(("rows", "prefill"), [(4, False), (16, True)])
def test_each_distinct_operation_is_checked_and_has_peers(program, rows, prefill, tmp_path, monkeypatch):
    monkeypatch.setattr("fusee.bench.cases.MOST_COPIES", 2)
    found = list(cases(program, InterpretedCard(), rows, 70, prefill))
    figures = [measure(case, ["eager", "library"], Ceilings(1e6, 1e9)) for case in found]
    assert [each["operation"] for each in figures] == NAMES
    assert [len(each["microseconds"]) for each in figures] == [2, 3, 3, 3, 3, 3, 3, 2]
    assert found[3].work == Work(2 * (96 * 96 + 3 * rows * 96), 2 * rows * 96 * 96)
    assert found[2].work.flops == 4 * 96 * (16 * 17 / 2 if prefill else 4 * 70)
    (eager, heads), (library, _) = found[2]._eager(), found[2]._library()
    torch.testing.assert_close(eager(*heads[0]).flatten(), library(*heads[0]).flatten(), rtol=0.01, atol=0.01)
    for action in (action for case in found for peer in ("eager", "library") for action in case.actions(peer)):
        action()
    plot(figures, "$a_model^$", tmp_path / "plot.svg")
    assert "cuBLAS or SDPA" in (tmp_path / "plot.svg").read_text()


@interpreted
def test_a_wrong_kernel_is_not_timed(program):
    case = list(cases(program, InterpretedCard(), 4, 70, False))[3]
    case.instructions = [each._replace(grid=(1, 1, 1)) for each in case.instructions]
    with pytest.raises(EngineError, match="differs from its reference"):
        measure(case, [], Ceilings(1, 1))


def test_a_profile_accounts_for_every_launch(program):
    _, _, *rows, total = profile_step(Bed(program, InterpretedCard(), 1, 70), Ceilings(1e3, 1e9)).splitlines()
    assert [row[:42].strip() for row in rows] == ["feed", *NAMES[:-1], "shapelogits", "sample"]
    assert rows[4][42:].split() == ["vector_product", "2", "1.0", "19.0", "2", "13%"]  # 96 x 99 x 2 bytes
    assert "15 us on the GPU" in total


def test_the_engine_bench_runs_workloads_and_says_which_it_skips(capsys, monkeypatch):
    monkeypatch.setattr("fusee.bench.engine.LENGTH", 600)
    assert main(["bench", "engine", "tiny", "--only", "prefill_512,prefill_8k", "--max-num-seqs", "1"]) == 0
    timed, skipped = map(json.loads, capsys.readouterr().out.splitlines())
    assert (timed["model"], timed["unit"]) == ("tiny", "ms") and timed["value"] > 0 and "too long" in skipped["skipped"]
    assert main(["bench", "engine", "tiny", "--only", "decode"]) == 1 and "decode_b1" in capsys.readouterr().err


def test_the_server_bench_starts_a_server_and_passes_it_flags(capsys):
    flags = "--max-num-seqs=2", "--max_model_len=640", "--max-num-batched-tokens=256"
    assert main(["bench", "serve", "tiny", "--users", "2", "--no-arrivals", "--long-prompt", "600", *flags]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["workload"], row["value"] > 0) for row in rows] == [
        ("start", True),
        ("http_c2", True),
        ("http_c2_ttft", True),
        ("long_prompt_ttft", True),
        ("long_prompt_pause", True),
    ]
    assert all("serve" not in each.cmdline() for each in psutil.Process().children())


@pytest.mark.parametrize(("kind", "number"), [("engine", signal.SIGINT), ("serve", signal.SIGTERM)])
def test_a_bench_that_is_stopped_leaves_no_checkpoint_and_no_server(tmp_path, kind, number):
    line = [sys.executable, "-m", "fusee", "bench", kind, "tiny"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, env=os.environ | ON_CPU | {"TMPDIR": str(tmp_path)}) as bench:
        bench.stdout.readline()
        (checkpoint,), children = tmp_path.glob("fusee-*"), psutil.Process(bench.pid).children(recursive=True)
        bench.send_signal(number)
        assert bench.wait(120) == 128 + number and not checkpoint.exists()
    wait_for(lambda: are_gone(children), 30)


@pytest.mark.gpu
def test_the_commands_on_a_gpu(tmp_path, capsys):
    small = ["tiny", "--max-num-seqs", "4", "--max-num-batched-tokens", "32"]
    sizes = ["--batches", "1", "3", "--prefills", "32", "--no-inductor"]
    assert main(["bench", "kernels", *small, *sizes, "--json", str(tmp_path / "figures.json")]) == 0
    rows = json.loads((tmp_path / "figures.json").read_text())["rows"]
    assert len(rows) == 24 and {row["step"] for row in rows} == {"decode 1", "decode 4", "prefill 32"}
    assert main(["bench", "kernels", *small, "--batches", "2", "--prefills", "--json", str(tmp_path / "all.json")]) == 0
    assert all(row["microseconds"]["inductor"] > 0 for row in json.loads((tmp_path / "all.json").read_text())["rows"])
    assert main(["profile", *small, "--prefill", "20"]) == 0 and "Prefill of 32 tokens" in capsys.readouterr().out


@interpreted
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("mllama", "cross-attention 6/2x16"),
        ("pixtral", "mergemedia"),
        ("qwen3_moe", "experts"),
        ("gemma3_text", "splitheads"),
    ],
)
def test_the_operations_of_other_families_are_checked_too(family, name, tmp_path):
    program = program_of(
        (write_media_checkpoint if family in FAMILIES else write_shrunk)(tmp_path, family), dtype="float16"
    )
    program = dataclasses.replace(program, plan=plan_program(program, InterpretedCard.target))
    (case,) = [each for each in cases(program, InterpretedCard(), 1, 70, False) if each.name == name]
    assert case.check() < 0.002 and case.work.bytes > 0
