import pytest
import torch

from fusee.kernels.expression import FUNCTIONS, VALUE, Expression, leaf
from fusee.kernels.rowwise import Rowwise
from fusee.kernels.values import TOKENS, Value
from tests.support.operations import DTYPES, Case


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 37, 2100])
def test_gather_norm_and_expression(dtype, width):
    case, shape = Case({TOKENS: 5}), (1, TOKENS, width)
    table = case.random("table", (11, width), dtype)
    picks = case.given(Value("picks", (1, TOKENS), torch.int32), [[10, 0, 3, 3, 7]])
    scaled = Expression("mul", (VALUE, leaf("vector", case.random("gain", (width,), dtype))))
    expression = Expression("add", (scaled, leaf("matrix", case.random("residual", shape, dtype))))
    for operation in (Rowwise(table, picks), Rowwise(table, picks, 1e-2, expression)):
        case.check(operation, Value("output", shape, dtype))


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_each_function_agrees_with_pytorch(kind):
    case, shape = Case({TOKENS: 2}), (1, TOKENS, 2500)
    source = case.random("source", shape, torch.float32, scale=3)
    if kind == "rsqrt":
        case.tensors["source"].abs_()
    arguments = (VALUE, leaf("constant", -1.5)) if "{1}" in FUNCTIONS[kind][1] else (VALUE,)
    case.check(Rowwise(source, expression=Expression(kind, arguments)), Value("output", shape, torch.float32))
