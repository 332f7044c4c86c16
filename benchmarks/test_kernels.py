"""The cases of `fusee bench kernels` under pytest-benchmark, to compare two commits. They need a GPU.

    pytest benchmarks --benchmark-save=before
    pytest benchmarks --benchmark-compare

A round runs a case `runs` times (see its extra_info) in one CUDA graph. FUSEE_BENCH_MODEL picks the model.
"""

import functools
import os

import pytest
import torch

from fusee.bench.cases import cases
from fusee.bench.programs import program_for
from fusee.config import Settings
from fusee.program.targets import find_target
from fusee.program.testbed import Card

STEPS = [(1, False), (16, False), (64, False), (256, False), (2048, True)]
CONTEXT = 1024


@functools.cache
def program_and_card():
    target = find_target()
    return program_for(Settings(os.environ.get("FUSEE_BENCH_MODEL", "llama-3.2-1b")), target), Card(target)


def pytest_generate_tests(metafunc):
    found = [
        (rows, prefill, case.name)
        for rows, prefill in (STEPS if torch.cuda.is_available() else [])
        for case in cases(*program_and_card(), rows, CONTEXT, prefill)
    ]
    names = [f"{'prefill' if prefill else 'decode'} {rows}: {name}" for rows, prefill, name in found]
    metafunc.parametrize(("rows", "prefill", "name"), found, ids=names)


@pytest.fixture(scope="module")
def card():
    program, card = program_and_card()
    with card:
        card.load(program.plan.binaries)
        yield card


@pytest.mark.benchmark(max_time=0.1)
def test_kernel(benchmark, card, rows, prefill, name):
    case = next(each for each in cases(*program_and_card(), rows, CONTEXT, prefill) if each.name == name)
    case.check()
    replay = card.replayer(case.actions("fusee"))
    benchmark.extra_info["runs"] = case.count
    benchmark(lambda: (replay(), torch.cuda.synchronize()))
