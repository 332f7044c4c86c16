"""Build kernels with Triton's compiler. This needs no GPU."""

import os
import pkgutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fusee.errors import UnsupportedModelError
from fusee.kernels.expression import Expression, to_triton
from fusee.kernels.instructions import Instruction, Kernel, Launch, Target
from fusee.program.program import Binary

TYPES = MappingProxyType(
    {
        torch.bfloat16: "*bf16",
        torch.float16: "*fp16",
        torch.float32: "*fp32",
        torch.int32: "*i32",
        torch.int64: "*i64",
        None: "i32",
    }
)


def build_kernels(instructions: Iterable[Instruction], target: Target) -> dict[Kernel, Binary]:
    built = compile_kernels(instructions, target)
    for each in built.values():
        if not fits(each, target):
            raise UnsupportedModelError(f"For this model, {each.name} needs more shared memory than the GPU has.")
    return {kernel: binary_of(each, target) for kernel, each in built.items()}


def compile_kernels(instructions: Iterable[Instruction], target: Target) -> dict[Kernel, Any]:
    """Triton's compiled kernels, each built once."""
    kernels = list(dict.fromkeys(each.kernel for each in instructions if isinstance(each, Launch)))
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))  # most of a build is outside Python's lock
    # Triton's own cache has no checksums and may be unwritable, so it gets a folder that lasts for this build.
    with tempfile.TemporaryDirectory(prefix="fusee-") as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        try:
            largest_first = sorted(kernels, key=lambda kernel: -kernel.warps)  # those take the assembler longest
            builds = {kernel: pool.submit(_compile, kernel, target) for kernel in largest_first}
            return {kernel: builds[kernel].result() for kernel in kernels}
        finally:
            pool.shutdown(cancel_futures=True)


def warm_up_triton() -> None:
    """Before its first build Triton hashes its own library, which can happen while a model is traced."""
    threading.Thread(target=triton.runtime.cache.triton_key).start()


def fits(built: Any, target: Target) -> bool:
    return bool(built.metadata.shared <= target.shared_bytes)


def binary_of(built: Any, target: Target) -> Binary:
    return Binary(built.name, built.kernel, built.metadata.num_warps * target.warp_size, built.metadata.shared)


def triton_constants(kernel: Kernel) -> dict[str, Any]:
    return {name: to_triton(each) if isinstance(each, Expression) else each for name, each in kernel.constants}


def _compile(kernel: Kernel, target: Target) -> Any:
    function, constants = pkgutil.resolve_name(kernel.function), triton_constants(kernel)
    signature = dict(zip(function.arg_names, _signature(kernel.types), strict=False))
    # Without a promise of alignment, Triton neither vectorises nor pipelines its loads.
    aligned = {path: [["tt.divisibility", 16]] for path in _pointer_paths(kernel.types, ())}
    source = ASTSource(function, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    return triton.compile(source, GPUTarget(target.backend, target.architecture, target.warp_size), options)


def _signature(types: Any) -> Any:
    return tuple(map(_signature, types)) if isinstance(types, tuple) else TYPES[types]


def _pointer_paths(types: Any, path: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if isinstance(types, tuple):
        for index, each in enumerate(types):
            yield from _pointer_paths(each, (*path, index))
    elif types is not None:
        yield path
