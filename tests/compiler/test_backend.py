from unittest import mock

import pytest
import torch
from torch import nn

from fusee.compiler import backend_product
from fusee.compiler.backend import backend
from tests.support.accuracy import DEVICE


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(48) + 0.5)
        self.first, self.second, self.down = nn.Linear(48, 70), nn.Linear(70, 70, bias=False), nn.Linear(70, 48)

    def forward(self, x):
        normed = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))
        hidden = self.second(nn.functional.silu(self.first(normed)))
        return x + 0.5 * self.down(hidden.cumsum(-2) * 0.1).tanh(), hidden.sum()  # these go to Inductor


@pytest.fixture
def products():
    """The fused products that are compiled."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with mock.patch("fusee.compiler.backend.fused_product", wraps=backend_product.fused_product) as spy:
        yield lambda: list({call.args[2].name: call.args[0] for call in spy.call_args_list}.values())


@torch.no_grad()
def test_norms_and_pointwise_work_join_the_products_at_any_shape(products):
    module = Block().to(DEVICE)
    compiled = torch.compile(module, backend=backend)
    for shape in ((2, 5, 48), (3, 9, 48), (4, 7, 48), (1, 48)):
        x = torch.randn(shape[::-1], device=DEVICE).permute(*reversed(range(len(shape))))
        torch.testing.assert_close(compiled(x), module(x), rtol=1e-4, atol=1e-4)
        module.first.weight.mul_(1.1)  # the module's own weights are used, as they are now
    first, _, last = products()[:3]
    assert first.prologue.epsilon == 1e-5 and first.epilogue.expression.kind == "silu"
    assert last.epilogue.expression.operands("matrix") and not last.prologue.is_copy


def test_gradients_and_changes_in_place_are_left_to_inductor(products):
    linear, x = nn.Linear(4, 4).to(DEVICE), torch.randn(3, 4, device=DEVICE)
    torch.compile(linear, backend=backend)(x).sum().backward()
    torch.testing.assert_close(linear.weight.grad, x.sum(0).expand(4, 4))

    def changes_its_input(x):
        doubled = 2 * x
        x.add_(1)
        return linear(doubled)

    with torch.no_grad():
        torch.testing.assert_close(torch.compile(changes_its_input, backend=backend)(x.clone()), linear(2 * x))
    assert not products()


@pytest.mark.gpu
@torch.no_grad()
def test_16_bits_on_the_tensor_cores(products):
    module, x = Block().cuda(), torch.randn(2, 20, 48, device="cuda")
    exact, rounded = module(x)[0], module.bfloat16()(x.bfloat16())[0]
    ours = torch.compile(module, backend=backend)(x.bfloat16())[0]
    assert len(products()) == 3 and (ours - exact).norm() <= 1.5 * (rounded - exact).norm()
