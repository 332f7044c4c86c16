import dataclasses

from fusee.compiler.pipeline import optimize
from fusee.compiler.plan import plan_program
from fusee.config import Settings
from fusee.kernels.attention import Attention
from fusee.kernels.instructions import Bucket, Launch
from fusee.kernels.values import TOKENS
from fusee.models.checkpoint import open_checkpoint
from fusee.models.jobs import make_job
from fusee.program.program import plan_statements
from tests.support.checkpoints import write_checkpoint
from tests.support.interpreter import H100, SMALL_CARD


def optimized(folder, family, dtype="auto", disable_pass=(), **changes):
    """The program of a tiny model for the H100, before planning."""
    return program_of(write_checkpoint(folder, family, **changes), dtype=dtype, disable_pass=disable_pass)


def program_of(folder, **given):
    settings = Settings(str(folder), **given)
    return optimize(make_job(open_checkpoint(settings, headers_only=True), settings, H100)).program


def planned(folder, family, dtype):
    """With a plan for the interpreter."""
    program = optimized(folder, family, dtype)
    return dataclasses.replace(program, plan=plan_program(program, SMALL_CARD))


def layer_launches(folder, dtype="bfloat16"):
    """At batch 1 on the H100, from one attention to the next: their number, and how many are not fusee's kernels."""
    program = program_of(folder, dtype=dtype)
    *_, start, end = (index for index, (_, each) in enumerate(program.body) if isinstance(each, Attention))
    instructions = plan_statements(program.body[start:end], Bucket(H100, {TOKENS: 1}, 1, decode_only=True))
    return len(instructions), sum(not isinstance(each, Launch) for each in instructions)
