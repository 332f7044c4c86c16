"""The compiler's stages, in order."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator

from torch import fx

from fusee.compiler.build import build_kernels, warm_up_triton
from fusee.compiler.lineage import Lineage
from fusee.compiler.lower import lower
from fusee.compiler.plan import plan_program
from fusee.compiler.trace import trace
from fusee.compiler.verify import verify
from fusee.passes.order import enabled_passes
from fusee.program.job import Job
from fusee.program.program import Program
from fusee.torch_modes import full_precision

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Compilation:
    """A program, and how it came about."""

    job: Job
    progress: bool = False
    matches: list[tuple[str, int]] = dataclasses.field(default_factory=list)  # by pass
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # by stage
    program: Program = dataclasses.field(init=False)
    lineage: Lineage = dataclasses.field(init=False)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        logger.log(logging.INFO if self.progress else logging.DEBUG, "%s ...", name)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start


def compile_program(job: Job, tune: bool = False, progress: bool = False) -> Compilation:
    if job.target:
        warm_up_triton()
    compilation = optimize(job, progress)
    if job.target is None:
        return compilation
    tuned = {}
    if tune:
        from fusee.compiler.tune import tune_tiles

        with compilation.stage("tune"):
            tuned = tune_tiles(compilation.program, job.target)
    with compilation.stage("plan"):
        plan = plan_program(compilation.program, job.target, tuned)
    with compilation.stage("build"):
        plan = dataclasses.replace(plan, binaries=build_kernels(plan.instructions, job.target))
    compilation.program = dataclasses.replace(compilation.program, plan=plan)
    return compilation


@full_precision()
def optimize(job: Job, progress: bool = False, observe: Callable[[fx.Graph], object] = id) -> Compilation:
    """The stages that do not depend on the kind of GPU. `observe` sees the traced graph, and each pass's."""
    compilation, passes = Compilation(job, progress), enabled_passes(job)
    with compilation.stage("trace"):
        traced = trace(job)
    with compilation.stage("passes"):
        compilation.lineage = Lineage(traced.graph)
        observe(traced.graph)
        for name, rewrite in passes:
            compilation.matches.append((name, rewrite(traced.graph)))
            traced.graph.lint()
            observe(traced.graph)
        verify(traced.graph)
        compilation.lineage.follow(traced.graph)
        compilation.program = lower(traced, job)
    return compilation
