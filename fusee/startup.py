"""From settings to a running engine. This is the one place where the compiler and the runtime meet."""

from typing import NamedTuple

from fusee.config import Settings
from fusee.inputs.prompts import PromptReader
from fusee.inputs.tokenizer import load_tokenizer
from fusee.kernels.instructions import Target
from fusee.models.checkpoint import Checkpoint, open_checkpoint
from fusee.program.job import Job
from fusee.program.program import Program
from fusee.runtime.cpu_runner import CpuRunner
from fusee.runtime.device import find_target
from fusee.runtime.engine import Engine
from fusee.runtime.runner import Runner

MOST_STEP_TOKENS = 65536  # keeps grids and 32-bit offsets in range; a longer prompt just takes more steps


class Started(NamedTuple):
    engine: Engine
    reader: PromptReader


def start(settings: Settings) -> Started:
    checkpoint = open_checkpoint(settings)
    tokenizer = load_tokenizer(checkpoint.folder, settings.trust_remote_code)
    from fusee.compiler.pipeline import compile_program

    program = compile_program(make_job(checkpoint, settings, find_target()))
    runner = make_runner(program, checkpoint, settings)
    own_end = tokenizer.special_token_id("eos_token")
    engine = Engine(runner, settings, checkpoint.end_tokens | (set() if own_end is None else {own_end}))
    return Started(engine, PromptReader(tokenizer, program.logits.width, runner.capacity.max_model_len))


def make_job(checkpoint: Checkpoint, settings: Settings, target: Target | None) -> Job:
    sequences = settings.max_num_seqs or (256 if target else 64)
    tokens = min(settings.max_num_batched_tokens or max(sequences, 8192 if target else 2048), MOST_STEP_TOKENS)
    return Job(
        config=checkpoint.config,
        tensors=checkpoint.headers,
        dtype=settings.dtype,
        max_model_len=settings.max_model_len,
        max_sequences=min(sequences, tokens),
        max_tokens=tokens,
        target=target,
        remote_code=str(checkpoint.folder) if settings.trust_remote_code else None,
    )


def make_runner(program: Program, checkpoint: Checkpoint, settings: Settings) -> Runner:
    if program.plan is None:
        return CpuRunner(program, checkpoint, settings)
    from fusee.runtime.gpu_runner import GpuRunner

    return GpuRunner(program, program.plan, checkpoint, settings)
