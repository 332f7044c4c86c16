import dataclasses

from fusee.compiler.pipeline import optimize
from fusee.compiler.plan import plan_program
from fusee.config import Settings
from fusee.models.checkpoint import open_checkpoint
from fusee.models.jobs import make_job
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
