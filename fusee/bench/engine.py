"""`fusee bench engine`: the fixed workloads on fusee or on vLLM, one JSON line a figure."""

import contextlib
import importlib
import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from fusee.bench.shapes import is_named_shape, write_checkpoint
from fusee.bench.workloads import FURTHER, SUITE, Workloads
from fusee.config import Settings
from fusee.errors import SettingsError, summary
from fusee.models.checkpoint import open_checkpoint

LENGTH = 32768
WORKLOADS = {**SUITE, **FURTHER}


def bench_engine(engine: str, model: str, only: Sequence[str] | None, options: dict[str, Any]) -> None:
    names = [name.strip() for name in only] if only else list(SUITE)
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise SettingsError(f"There is no workload {unknown[0]!r}. Those that exist are: {', '.join(WORKLOADS)}.")
    try:
        package, parameters = (importlib.import_module(each) for each in (engine, f"{engine}.sampling_params"))
    except ImportError as error:
        raise SettingsError(f"Cannot import {engine}: {summary(error)}") from error
    with checkpoint_of(model) as folder:
        length = length_for(folder, options)
        workloads = Workloads(package.LLM(folder, **{"max_model_len": length, **options}), parameters, seed=0)
        for name in names:
            row = {"engine": engine, "model": Path(model).name, "workload": name, **_figure(name, workloads)}
            print(json.dumps(row | {"options": options}), flush=True)


def _figure(name: str, workloads: Workloads) -> dict[str, Any]:
    unit, repeats, run = WORKLOADS[name]
    try:
        _, *values = (run(workloads) for _ in range(1 + repeats))
    except (ValueError, AttributeError) as error:  # the model is too short, or the engine lacks the feature
        return {"skipped": summary(error)}
    except AssertionError:
        return {"skipped": "The outputs were not of the length or form that the workload asks for."}
    return {"value": round(statistics.median(values), 2), "unit": unit}


def length_for(model: str, options: dict[str, Any]) -> int:
    locating = {name: options[name] for name in ("revision", "download_dir") if name in options}
    config = open_checkpoint(Settings(model, **locating), headers_only=True).config
    return int(min(LENGTH, config.get("max_position_embeddings", LENGTH)))


@contextlib.contextmanager
def checkpoint_of(model: str) -> Iterator[str]:
    if not is_named_shape(model):
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="fusee-") as folder:
        # In another process, so that the engine finds the GPU untouched.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_checkpoint, model, Path(folder)).result()
        yield folder
