import itertools

from fusee.compiler.buckets import body_buckets
from fusee.compiler.plan import plan_program
from fusee.kernels.values import SAMPLES, TOKENS, values_in
from tests.support.interpreter import H100
from tests.support.programs import optimized


def test_values_that_live_together_never_overlap_and_the_rest_share(tmp_path):
    program = optimized(tmp_path, "qwen3", disable_pass=["fuse_qkv"], head_dim=16, num_hidden_layers=4)
    plan, statements = plan_program(program, H100), program.body + program.tail
    sizes = {TOKENS: program.max_tokens, SAMPLES: program.max_sequences}
    for index, (output, _) in enumerate(statements):
        live = {value for value, _ in statements[: index + 1]}.intersection(values_in(statements[index:]))
        spans = sorted((plan.offsets[value.name], value.bytes(sizes)) for value in live)
        assert output in live and sum(spans[-1]) <= plan.arena_bytes
        assert all(sum(first) <= second[0] for first, second in itertools.pairwise(spans))
    assert plan.arena_bytes < sum(output.bytes(sizes) for output, _ in statements) / 4


def test_buckets_reach_the_limits_with_little_padding():
    for decode_only, most in ((True, 300), (False, 9000)):
        sizes = [tokens for tokens, *kind in body_buckets(300, 9000) if kind == [decode_only, ""]]
        assert sizes == sorted(set(sizes)) and sizes[-1] == most
        assert all(second <= 1.25 * first for first, second in itertools.pairwise(sizes) if first >= 128)
