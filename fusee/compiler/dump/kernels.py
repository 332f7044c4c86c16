"""Each kernel's Triton source, its PTX, and what it takes of the GPU."""

import inspect
import pkgutil
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from triton.backends.nvidia.compiler import get_ptxas

from fusee.compiler.build import compile_kernels, triton_constants
from fusee.compiler.printing import show
from fusee.kernels.instructions import Kernel
from fusee.program.program import Plan


def kernel_files(plan: Plan) -> tuple[dict[Kernel, str], dict[str, str]]:
    """A label for each kernel, and the files."""
    built = compile_kernels(plan.instructions, plan.target)
    labels = {kernel: f"{index:03}_{each.name}" for index, (kernel, each) in enumerate(built.items())}
    with ThreadPoolExecutor() as pool:
        usages = list(pool.map(_registers_and_spills, (each.asm["ptx"] for each in built.values())))
    files, table = {}, ["kernel\twarps\tstages\tregisters\tspilled_bytes\tshared_bytes"]
    for (kernel, each), usage in zip(built.items(), usages, strict=True):
        files[f"kernels/{labels[kernel]}.py"] = _source(kernel)
        files[f"kernels/{labels[kernel]}.ptx"] = each.asm["ptx"]
        table.append("\t".join(map(str, (labels[kernel], kernel.warps, kernel.stages, *usage, each.metadata.shared))))
    return labels, files | {"kernels/resources.tsv": "\n".join(table) + "\n"}


def _source(kernel: Kernel) -> str:
    """The constants, the kernel, the expressions generated for it, and every helper that it calls."""
    generated = [each for each in triton_constants(kernel).values() if hasattr(each, "fn")]
    functions = [each.fn for each in (pkgutil.resolve_name(kernel.function), *generated)]
    for function in functions:  # grows as helpers are found
        called: list[Any] = [function.__globals__.get(name) for name in function.__code__.co_names]
        functions += [each.fn for each in called if _is_ours(each) and each.fn not in functions]
    constants = "".join(f"# {name} = {show(value)}\n" for name, value in kernel.constants)
    return "\n\n".join([constants, *map(inspect.getsource, dict.fromkeys(functions))])


def _is_ours(candidate: Any) -> bool:
    return hasattr(candidate, "fn") and candidate.fn.__module__.startswith("fusee.")


def _registers_and_spills(ptx: str) -> tuple[int, int]:
    """Only the assembler reports these without a GPU."""
    name, number = re.findall(r"^\.target (sm_(\d+)\w*)", ptx, re.MULTILINE)[0]
    with tempfile.TemporaryDirectory(prefix="fusee-") as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [get_ptxas(int(number)).path, "-v", f"--gpu-name={name}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return int(re.findall(r"Used (\d+) registers", log)[0]), int(re.findall(r"(\d+) bytes spill stores", log)[0])
