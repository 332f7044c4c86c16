"""Run one operation by its kernels and by its reference: on the GPU if there is one, else in the interpreter."""

import torch

from fusee.compiler.build import build_kernels
from fusee.kernels.instructions import SCRATCH, Bucket
from fusee.kernels.values import Step, Value, values_in
from fusee.program.binding import as_bytes, bind
from fusee.program.targets import find_target
from tests.support.interpreter import SMALL_CARD, interpret

GPU = find_target()
# The interpreter multiplies bfloat16 wrongly.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if GPU else [])]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}  # a few roundings, relative L2


class Case:
    def __init__(self, sizes, max_sequences=8):
        torch.manual_seed(0)
        self.tensors, self.bucket = {}, Bucket(GPU or SMALL_CARD, sizes, max_sequences)

    def random(self, name, shape, dtype, scale=1.0):
        value = Value(name, shape, dtype)
        return self.given(value, torch.randn(value.sized(self.bucket.sizes)) * scale)

    def given(self, value, content):
        self.tensors[value.name] = torch.as_tensor(content).to(value.dtype).contiguous()
        return value

    def by_reference(self, operation, output):
        tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}
        return tensors | {output.name: operation.reference(Step(tensors, self.bucket.sizes)).to(output.dtype)}

    def by_kernels(self, instructions, output):
        device = "cuda" if GPU else "cpu"
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self.tensors.items()}
        poison = torch.nan if output.dtype.is_floating_point else -7
        tensors[output.name] = torch.full(output.sized(self.bucket.sizes), poison, dtype=output.dtype, device=device)
        memory = {name: as_bytes(tensor) for name, tensor in tensors.items()}
        for value in sorted(set(values_in(instructions)), key=lambda value: str(value.shape)):
            if value.name.startswith(SCRATCH) and value.bytes({}) > len(memory.get(value.name, ())):
                memory[value.name] = torch.zeros(value.bytes({}), dtype=torch.uint8, device=device)
        for piece in bind(instructions, memory, self.bucket.sizes, _launcher(instructions)):
            for action in piece.actions:
                action()
        assert not memory.get("scratch_arrivals", torch.zeros(1)).any()
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    def check(self, operation, output, instructions=None):
        """The output is equal, and so is every tensor that the operation may have written."""
        expected = self.by_reference(operation, output)
        actual = self.by_kernels(instructions or operation.plan(output, self.bucket), output)
        coarsest = max(TOLERANCES.get(tensor.dtype, 0) for tensor in expected.values())
        for name, tensor in expected.items():
            assert_close(actual[name], tensor, coarsest)


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    if not expected.is_floating_point():
        assert actual.tolist() == expected.tolist()
        return
    assert torch.equal(actual.isnan(), expected.isnan())
    actual, expected = actual.double().nan_to_num(), expected.double().nan_to_num()
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def _launcher(instructions):
    if not GPU:
        return interpret
    from fusee.program.cubin_launcher import CubinLauncher

    launcher = CubinLauncher(torch.cuda.current_stream(), GPU.dependent_launch)
    launcher.load(build_kernels(instructions, GPU))
    return launcher
