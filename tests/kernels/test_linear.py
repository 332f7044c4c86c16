import pytest
import torch

from fusee.kernels.cpu_product import cpu_product
from fusee.kernels.epilogue import Epilogue
from fusee.kernels.expression import SECOND_VALUE, VALUE, Expression, leaf
from fusee.kernels.kv_cache import LayerCache, PageForm
from fusee.kernels.linear import Linear
from fusee.kernels.linear_tiles import MatrixTile, SlicedTile, VectorTile, packed_tiles
from fusee.kernels.packed import Packing, pack_groups, pack_words, unpack
from fusee.kernels.rotary import Angles
from fusee.kernels.rowwise import Rowwise
from fusee.kernels.step_inputs import POSITIONS
from fusee.kernels.values import TOKENS, Value
from fusee.program.targets import named_target
from tests.support.operations import DTYPES, TOLERANCES, Case, assert_close

DEPTH = 200
TILES = {
    "vector": (3, VectorTile(columns=16, depth=256, warps=4)),
    "sliced": (7, SlicedTile(rows=8, columns=16, depth=256, warps=4, fused=True)),
    "sliced in stretches": (3, SlicedTile(rows=4, columns=8, depth=64, warps=2, fused=False)),
    "matrix": (21, MatrixTile(16, 64, 64, splits=1, stages=2, warps=4, transposed=False, prefetch=0)),
    "split": (19, MatrixTile(32, 64, 32, splits=4, stages=3, warps=4, transposed=True, prefetch=64, early=True)),
    "blas": (7, None),
}


def residual(case, dtype, depth=DEPTH):
    shape = (1, TOKENS, 75)
    added = Expression("add", (leaf("matrix", case.random("residual", shape, dtype)), VALUE))
    return Rowwise(case.random("source", (1, TOKENS, depth), dtype)), 75, Epilogue(None, added), 75


def normalized(case, dtype, depth=DEPTH):
    gain = Expression("mul", (leaf("vector", case.random("gain", (depth,), dtype)), VALUE))
    return Rowwise(case.random("source", (1, TOKENS, depth), dtype, scale=5), epsilon=1e-5, expression=gain)


def gated(case, dtype, depth=DEPTH):
    product = Expression("mul", (Expression("silu", (VALUE,)), SECOND_VALUE))
    return normalized(case, dtype, depth), 90, Epilogue(case.random("bias", (90,), dtype), product, paired=True), 45


def queries_keys_values(case, dtype, depth=DEPTH):
    rows, cache = case.bucket.sizes[TOKENS], LayerCache(0, 1, 2, None, PageForm(2, 8, 12), dtype)
    case.given(cache.storage, torch.full((6, 2, 2, 8, 12), torch.nan))
    case.given(cache.slots, torch.randperm(48)[:rows])
    positions = case.given(POSITIONS, torch.randint(50, (1, rows)))
    angles = Angles(case.random("table", (50, 12), torch.float32), positions)
    return (
        normalized(case, dtype, depth),
        120,
        Epilogue(case.random("bias", (120,), dtype), cache=cache, angles=angles),
        72,
    )


@pytest.mark.parametrize("form", [residual, gated, queries_keys_values])
@pytest.mark.parametrize(
    ("tile_name", "dtype"),
    [(name, dtype) for name in TILES for dtype in DTYPES if dtype.itemsize == 2 or name in ("vector", "blas")],
)
def test_each_kernel_with_each_fusion(form, tile_name, dtype):
    rows, tile = TILES[tile_name]
    case = Case({TOKENS: rows})
    prologue, columns, epilogue, width = form(case, dtype)
    operation = Linear(prologue, case.random("weight", (columns, DEPTH), dtype, scale=0.1), epilogue)
    output = Value("output", (1, TOKENS, width), dtype)
    case.check(operation, output, operation.plan_with(tile, output, case.bucket))


def packed_product(case, form, group, reorders, dtype):
    prologue, columns, epilogue, width = form
    depth = prologue.source.width
    if reorders:
        prologue = prologue._replace(order=case.given(Value("order", (depth,), torch.int32), torch.randperm(depth)))
    codes, zeros = (torch.randint(16, (columns, each), dtype=torch.uint8) for each in (depth, depth // group))
    scales = (0.01 * torch.randn(zeros.shape)).half()
    words, groups = pack_words(codes, group), pack_groups(scales, zeros)
    dense = (codes.float() - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    assert torch.equal(unpack(words, groups), dense)
    words, groups = (
        case.given(Value(name, tuple(each.shape), each.dtype), each)
        for name, each in dict(words=words, groups=groups).items()
    )
    return Linear(prologue, words, epilogue, Packing(groups, dtype)), Value("output", (1, TOKENS, width), dtype)


PACKED_TILES = {
    "vector": (2, VectorTile(columns=16, depth=1024, warps=1)),
    "stretches": (1, VectorTile(columns=4, depth=1024, warps=1)),
    "matrix": (21, MatrixTile(32, 64, 128, splits=1, stages=2, warps=4, transposed=True, prefetch=256)),
    "split": (9, MatrixTile(16, 64, 256, splits=2, stages=3, warps=4, transposed=True, prefetch=0)),
    "idle split": (7, MatrixTile(8, 64, 256, splits=3, stages=3, warps=4, transposed=True, prefetch=1024, early=True)),
    "blas": (7, None),
}


@pytest.mark.parametrize(
    ("form", "group", "reorders"),
    [(residual, 128, False), (residual, 32, True), (gated, 64, True), (queries_keys_values, 128, False)],
)
@pytest.mark.parametrize(
    ("tile_name", "dtype"),
    [
        (name, dtype)
        for name in PACKED_TILES
        for dtype in DTYPES
        if dtype.itemsize == 2 or not isinstance(PACKED_TILES[name][1], MatrixTile)
    ],
)
def test_each_kernel_reads_packed_weights(form, group, reorders, tile_name, dtype):
    rows, tile = PACKED_TILES[tile_name]
    case, depth = Case({TOKENS: rows}), 2432 if tile_name == "stretches" else 384
    prologue, columns, epilogue, width = form(case, dtype, depth)
    prologue = prologue._replace(epsilon=None) if tile_name == "stretches" else prologue
    operation, output = packed_product(case, (prologue, columns, epilogue, width), group, reorders, dtype)
    case.check(operation, output, operation.plan_with(tile, output, case.bucket))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("depth", [128, 2048, 8192])
@pytest.mark.parametrize(("form", "group", "reorders"), [(residual, 32, False), (gated, 64, False), (gated, 128, True)])
def test_the_rules_packed_vector_tiles(form, group, reorders, depth, dtype):
    """Triton lays threads out by shape and dtype, which the interpreter cannot show."""
    case = Case({TOKENS: 1})
    case.check(*packed_product(case, form(case, dtype, depth), group, reorders, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [7, 200, 500])
@pytest.mark.parametrize(("columns", "depth"), [(8600, 4096), (2100, 16384)])
def test_the_rules_tiles_for_large_packed_weights(columns, depth, rows):
    case, dtype = Case({TOKENS: rows}), torch.float16
    form = Rowwise(case.random("source", (1, TOKENS, depth), dtype)), columns, Epilogue(), columns
    case.check(*packed_product(case, form, 128, False, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 8])
@pytest.mark.parametrize("depth", [24, 200, 896, 2048, 4864])
@pytest.mark.parametrize("form", [residual, queries_keys_values])
def test_the_rules_sliced_tiles(form, depth, rows):
    case, dtype = Case({TOKENS: rows}), torch.bfloat16
    prologue, columns, epilogue, width = form(case, dtype, depth)
    operation = Linear(prologue, case.random("weight", (columns, depth), dtype, scale=depth**-0.5), epilogue)
    output = Value("output", (1, TOKENS, width), dtype)
    assert isinstance(operation.choice(output, case.bucket).tile(case.bucket), SlicedTile)
    case.check(operation, output)


@pytest.mark.parametrize(("rows", "shape"), [(200, (37888, 3584)), (500, (37888, 3584)), (500, (3584, 18944))])
def test_the_h100s_tall_packed_tiles_on_a_small_weight(rows, shape):
    case, dtype = Case({TOKENS: rows}), torch.float16
    tile = packed_tiles(rows, *shape, False, dtype, named_target("sm_90"))[0]
    assert tile.columns == 128
    form = Rowwise(case.random("source", (1, TOKENS, 512), dtype)), 136, Epilogue(), 136
    operation, output = packed_product(case, form, 128, False, dtype)
    case.check(operation, output, operation.plan_with(tile, output, case.bucket))


def test_a_prologue_that_is_not_finite_at_zero_is_cleared_past_the_width():
    case = Case({TOKENS: 1})
    inverse = Expression("div", (leaf("constant", 1.0), VALUE))
    source = case.given(Value("source", (1, TOKENS, DEPTH), torch.float32), 1 + torch.rand(1, 1, DEPTH))
    operation = Linear(Rowwise(source, expression=inverse), case.random("weight", (8, DEPTH), torch.float32))
    case.check(operation, Value("output", (1, TOKENS, 8), torch.float32))


def test_padding_rows_leave_the_cache_alone():
    case = Case({TOKENS: 4})
    prologue, columns, epilogue, width = queries_keys_values(case, torch.float16)
    case.given(epilogue.cache.slots, [-1] * 4)
    operation = Linear(prologue, case.random("weight", (columns, DEPTH), torch.float16), epilogue)
    output = Value("output", (1, TOKENS, width), torch.float16)
    assert case.by_kernels(operation.plan(output, case.bucket), output)["cache_0"].isnan().all()


@pytest.mark.parametrize("dtype", list(TOLERANCES))
@pytest.mark.parametrize("rows", [1, 2, 5, 17, 300])
def test_the_cpu_product_in_each_regime(dtype, rows):
    torch.manual_seed(0)
    inputs, weight = torch.randn(1, rows, 700).to(dtype), torch.randn(1601, 700).to(dtype)
    assert_close(cpu_product(inputs, weight), inputs.double() @ weight.double().T, TOLERANCES[dtype])
