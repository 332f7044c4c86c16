"""Every kernel builds for each target. That runs in a new process, since here Triton may be interpreting."""

import importlib
import itertools
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from torch.utils._pytree import tree_leaves

import fusee.kernels
from fusee.compiler.build import compile_kernels, fits
from fusee.compiler.plan import plan_program
from fusee.kernels.instructions import Target
from fusee.program.cubin_launcher import UNUSED_SCRATCH_POINTERS
from fusee.program.targets import named_target
from tests.support.checkpoints import write_checkpoint
from tests.support.media import write_media_checkpoint
from tests.support.programs import optimized, program_of
from tests.support.quantized import write_quantized

TARGETS = {
    **{name: named_target(name) for name in ("sm_80", "sm_86", "sm_90")},
    "gfx942": Target("hip", "gfx942", 304, 65536, dependent_launch=False),
}
SHAPES = dict(num_hidden_layers=1, hidden_size=1024, intermediate_size=4352, num_attention_heads=8, head_dim=128)


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_builds_within_the_shared_memory(target):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-m", __name__, target], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    unused = {"merge_attention"} if target == "gfx942" else set()  # only NVIDIA's tiles cut a context so finely
    assert set(result.stdout.split()) == launched_functions() - unused


def launched_functions():
    """A kernel, unlike a helper, is a Triton function that lets the next launch start."""
    modules = [
        importlib.import_module(f"fusee.kernels.{name}") for _, name, _ in pkgutil.iter_modules(fusee.kernels.__path__)
    ]
    functions = [each.fn for module in modules for each in vars(module).values() if hasattr(each, "fn")]
    return {function.__name__ for function in functions if "start_next_launch" in function.__code__.co_names}


def build_all(target, folder):
    quantized, _ = write_quantized(write_checkpoint(folder / "source", "qwen2", **SHAPES), folder, "awq", 128)
    for program, rows in (
        (program_of(folder / "source"), None),
        (optimized(folder / "unfused", "qwen3", disable_pass=["fuse_qkv"], **SHAPES), [1]),
        (
            optimized(folder / "experts", "qwen3_moe", **SHAPES, num_experts=16, moe_intermediate_size=256),
            [1, 16, 8192],
        ),
        (program_of(quantized, tensor_parallel_size=4), [1, 8, 8192]),
        (program_of(write_media_checkpoint(folder / "cross", "mllama", hidden_size=768)), [1, 512]),
        (program_of(write_media_checkpoint(folder / "merged", "pixtral")), [1]),
    ):
        plan = plan_program(program, target)
        bodies = [body for bucket, body in plan.bodies.items() if not rows or bucket.tokens in rows]
        for kernel, built in compile_kernels(itertools.chain(*bodies, plan.tails[1], plan.scoring), target).items():
            assert fits(built, target) and built.kernel.startswith(b"\x7fELF")
            if target.backend == "cuda":  # the launcher passes exactly these
                parameters = built.asm["ptx"].partition(".entry")[2].partition("{")[0].count(".param")
                assert parameters == len(tree_leaves(kernel.types)) + UNUSED_SCRATCH_POINTERS
                assert built.metadata.global_scratch_size == 0
            print(built.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build_all(TARGETS[sys.argv[1]], Path(scratch))
