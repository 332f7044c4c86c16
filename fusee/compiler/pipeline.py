"""The compiler's stages, in order."""

import dataclasses
import itertools

from fusee.compiler.build import build_kernels
from fusee.compiler.lower import lower
from fusee.compiler.plan import plan_program
from fusee.compiler.trace import trace
from fusee.compiler.verify import refuse_mutation, verify
from fusee.passes.order import PASSES
from fusee.program.job import Job
from fusee.program.program import Program


def compile_program(job: Job) -> Program:
    program = optimize(job)
    if job.target is None:
        return program
    plan = plan_program(program, job.target)
    binaries = build_kernels(itertools.chain(*plan.bodies.values(), *plan.tails.values()), job.target)
    return dataclasses.replace(program, plan=dataclasses.replace(plan, binaries=binaries))


def optimize(job: Job) -> Program:
    """The stages that do not depend on the kind of GPU."""
    traced = trace(job)
    refuse_mutation(traced.graph)
    for rewrite in PASSES:
        rewrite(traced.graph)
    verify(traced.graph)
    return lower(traced, job)
