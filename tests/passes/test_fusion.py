"""A pattern that stops matching fails silently, so what each family compiles to is pinned here."""

from collections import Counter

import pytest

from fusee.compiler.plan import plan_program
from fusee.kernels.instructions import Call
from fusee.program.program import BodyBucket
from tests.support.interpreter import H100
from tests.support.programs import optimized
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
