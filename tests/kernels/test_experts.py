import pytest
import torch

from fusee.kernels.epilogue import Epilogue
from fusee.kernels.experts import Experts
from fusee.kernels.expression import SECOND_VALUE, VALUE, Expression, leaf
from fusee.kernels.routing import Route
from fusee.kernels.values import TOKENS, Value
from tests.support.operations import DTYPES, GPU, TOLERANCES, Case, assert_close

GATED = Expression("mul", (Expression("silu", (VALUE,)), SECOND_VALUE))
# Tokens, experts, chosen, width, inner width. The rows that an expert gets decide the tile.
SHAPES = [(1, 5, 2, 40, 24), (7, 6, 3, 72, 40), (90, 3, 1, 64, 128)]
SHAPES += [
    (1, 128, 8, 2048, 768),
    (64, 128, 8, 2048, 768),
    (70, 8, 2, 512, 896),
    (300, 8, 2, 512, 896),
    (2048, 8, 2, 512, 896),
] * bool(GPU)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "count", "chosen", "width", "inner"), SHAPES)
def test_both_forms_and_the_reference_equal_the_plain_sum(tokens, count, chosen, width, inner, dtype):
    case, scores = Case({TOKENS: tokens}), torch.rand(tokens, count)
    scores[:, 1] = -1  # one expert gets nothing
    weights, experts = scores.topk(chosen)
    source, residual = (case.random(name, (1, TOKENS, width), dtype) for name in ("source", "residual"))
    first = case.random("first", (count * 2 * inner, width), dtype, width**-0.5)
    second = case.random("second", (count * width, inner), dtype, inner**-0.5)
    routes = case.given(
        Value("routes", (1, TOKENS, 2 * chosen), torch.float32), torch.cat((experts, weights), -1)[None]
    )
    operation = Experts(
        source, routes, first, second, GATED, Epilogue(None, Expression("add", (VALUE, leaf("matrix", residual))))
    )
    rows, expected = (case.tensors[name][0].float().clone() for name in ("source", "residual"))
    for expert, (up, down) in enumerate(
        zip(*(case.tensors[name].chunk(count) for name in ("first", "second")), strict=True)
    ):
        both = rows @ up.float().T
        mixed = (both[:, 0::2] * both[:, 0::2].sigmoid() * both[:, 1::2]) @ down.float().T
        expected += (weights * (experts == expert)).sum(1, keepdim=True) * mixed
    output = Value("output", source.shape, dtype)
    plans = [operation.plan_with(as_vectors, output, case.bucket) for as_vectors in {False, tokens == 1}]
    for result in (case.by_reference(operation, output), *(case.by_kernels(each, output) for each in plans)):
        assert_close(result["output"], expected[None], TOLERANCES[dtype])


@pytest.mark.parametrize("normalizes", [True, False])
@pytest.mark.parametrize(("count", "chosen"), [(128, 8), (6, 2), (3, 3)])
def test_routes(count, chosen, normalizes):
    case = Case({TOKENS: 4})
    operation = Route(case.random("logits", (1, TOKENS, count), torch.float32, 3), chosen, normalizes)
    case.check(operation, output := Value("routes", (1, TOKENS, 2 * chosen), torch.float32))
    case.tensors["logits"][0, :3] = torch.tensor([torch.nan, 0, -torch.inf])[:, None]  # as a padding row may hold
    for experts in case.by_kernels(operation.plan(output, case.bucket), output)["routes"][0, :, :chosen].tolist():
        assert len(set(experts) & set(range(count))) == chosen
