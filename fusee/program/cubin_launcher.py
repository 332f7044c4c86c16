"""Load and launch cubins through the CUDA driver. This needs neither Triton's launcher nor a C compiler."""

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from cuda.bindings import driver

from fusee.errors import EngineError
from fusee.kernels.instructions import Kernel, Launch
from fusee.kernels.values import Value
from fusee.program.binding import Action, Memory
from fusee.program.program import Binary

DYNAMIC_SHARED_LIMIT = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
UNUSED_SCRATCH_POINTERS = 2  # Triton ends each kernel's parameters with these


class CubinLauncher:
    def __init__(self, stream: torch.cuda.Stream, dependent_launch: bool) -> None:
        self._stream = driver.CUstream(stream.cuda_stream)
        self._modules: list[Any] = []
        self._functions: dict[Kernel, tuple[Any, Binary]] = {}
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        self._attributes = [attribute] if dependent_launch else []

    def load(self, binaries: Mapping[Kernel, Binary]) -> None:
        for kernel, binary in binaries.items():
            if kernel in self._functions:
                continue
            self._modules.append(_checked(driver.cuModuleLoadData(binary.image)))
            function = _checked(driver.cuModuleGetFunction(self._modules[-1], binary.name.encode()))
            _checked(driver.cuFuncSetAttribute(function, DYNAMIC_SHARED_LIMIT, binary.shared_bytes))
            self._functions[kernel] = function, binary

    def __call__(self, launch: Launch, memory: Memory) -> Action:
        """Prepare a launch once, so that making it is one driver call."""
        function, binary = self._functions[launch.kernel]
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
        config.sharedMemBytes, config.hStream = binary.shared_bytes, self._stream
        config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        parameters = [*_parameters(launch.arguments, memory), *[(0, ctypes.c_void_p)] * UNUSED_SCRATCH_POINTERS]
        values_and_types = tuple(zip(*parameters, strict=True))
        return lambda: _checked(driver.cuLaunchKernelEx(config, function, values_and_types, 0))

    def close(self) -> None:
        self._functions.clear()
        while self._modules:
            driver.cuModuleUnload(self._modules.pop())


def _parameters(arguments: tuple[Any, ...], memory: Memory) -> Iterator[tuple[int, Any]]:
    for argument in arguments:
        if isinstance(argument, Value):
            yield memory[argument.name].data_ptr(), ctypes.c_void_p
        elif isinstance(argument, tuple):
            yield from _parameters(argument, memory)
        else:
            yield argument, ctypes.c_int


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise EngineError(f"The CUDA driver failed with {result[0].name}.")
    return result[-1]
