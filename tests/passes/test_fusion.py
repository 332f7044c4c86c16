"""A pattern that stops matching fails silently, so what each family compiles to is pinned here."""

from collections import Counter

import pytest

from fusee.compiler.plan import plan_program
from fusee.kernels.collectives import AllReduce
from fusee.kernels.instructions import Call
from fusee.program.program import BodyBucket
from tests.support.checkpoints import GROUPED, write_checkpoint
from tests.support.interpreter import H100
from tests.support.programs import optimized, program_of
from tests.support.quantized import write_quantized
from tests.support.uncapturable import UNCAPTURABLE


def names(instructions):
    return [each.kernel.function.split(":")[1] for each in instructions]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("qwen2", dict(tie_word_embeddings=True))])
def test_a_layer_is_five_launches_at_batch_one(tmp_path, family, changes, dtype):
    plan = plan_program(optimized(tmp_path, family, dtype, **changes), H100)
    layer = ["vector_product", "decode_attention", "vector_product", "vector_product", "vector_product"]
    assert names(plan.bodies[BodyBucket(1, True)]) == ["feed", "rowwise", *layer, *layer]
    assert names(plan.tails[1]) == ["vector_product", "shape_logits", "sample"]
    assert not any(isinstance(each, Call) for body in plan.bodies.values() for each in body)
    assert plan.bodies[BodyBucket(1, True)][2].kernel == plan.bodies[BodyBucket(1, True)][7].kernel  # one build


@pytest.mark.parametrize("quantized", [False, True])
def test_ranks_add_one_launch_after_each_sum_and_only_large_steps_are_cut(tmp_path, quantized):
    folder = write_checkpoint(tmp_path / "source", "qwen2", **GROUPED | dict(hidden_size=1024))
    program = program_of(write_quantized(folder, tmp_path, "awq")[0] if quantized else folder, tensor_parallel_size=2)
    plan, block = plan_program(program, H100), ["vector_product", "vector_product", "all_reduce"]
    layer = ["vector_product", "decode_attention", *block[1:], *block]
    assert names(plan.bodies[BodyBucket(1, True)]) == ["feed", "rowwise", "rowwise", "all_reduce", *layer, *layer]
    assert names(plan.tails[1]) == ["vector_product", "all_gather", "rowwise", "shape_logits", "sample"]
    sums = [each for _, each in program.body if isinstance(each, AllReduce)]
    assert [(bool(each.residual), bool(each.epsilon)) for each in sums] == [
        (False, True),
        *[(True, True)] * 3,
        (True, False),
    ]
    cuts = {bucket.tokens: sum(isinstance(each, Call) for each in body) for bucket, body in plan.bodies.items()}
    assert cuts == {tokens: 5 * (tokens > 4096) for tokens in cuts}


def test_another_activation_needs_no_other_launch(tmp_path):
    program = optimized(tmp_path, "llama", hidden_act="gelu_pytorch_tanh", mlp_bias=True)
    kinds = Counter(type(operation).__name__ for _, operation in program.body)
    assert kinds == {"Feed": 1, "Rowwise": 1, "Linear": 8, "Attention": 2}


def test_layers_are_grouped_by_window_into_equal_groups(tmp_path):
    changes = dict(num_hidden_layers=6, use_sliding_window=True, sliding_window=40, max_window_layers=2)
    program = optimized(tmp_path, "qwen2", **changes)
    assert program.windows == (None, 40, 40)
    assert [(cache.group, cache.storage_index) for cache in program.caches] == [divmod(layer, 2) for layer in range(6)]


def test_only_an_uncapturable_operator_cuts_the_program(tmp_path):
    body = plan_program(optimized(tmp_path, "llama", hidden_act=UNCAPTURABLE), H100).bodies[BodyBucket(1, True)]
    assert [each.capturable for each in body if isinstance(each, Call)] == [False, False]
