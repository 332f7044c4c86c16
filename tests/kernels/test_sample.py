import pytest
import torch

from fusee.kernels import step_inputs as fields
from fusee.kernels.feed import Feed
from fusee.kernels.sample import Sample
from fusee.kernels.shape_logits import EXTRA_COLUMNS, ShapeLogits
from fusee.kernels.values import SAMPLES, TOKENS, Value
from fusee.runtime.shaping import Shaping
from tests.support.operations import Case


def sampling_case(logits, temperatures, shapings=(), limit=None):
    rows, vocabulary = logits.shape
    case = Case({SAMPLES: rows})
    case.given(fields.TEMPERATURES, temperatures)
    case.given(fields.NOISE_KEYS, torch.randint(-(2**31), 2**31, (rows, 2)))
    case.given(fields.SAMPLE_SEATS, torch.randperm(rows))
    case.given(fields.LAST_SAMPLED, torch.zeros(rows + 1))
    case.given(fields.TOKEN_LIMIT, [limit or vocabulary])
    case.given(fields.SHAPING, [each.row() if each else [0] * 8 for each in shapings or [None] * rows])
    case.given(fields.seat_counts(vocabulary), torch.randint(8, (rows, vocabulary)) * (torch.rand(vocabulary) < 0.5))
    case.given(
        fields.seat_biases(vocabulary), torch.randn(rows, vocabulary).where(torch.rand(vocabulary) < 0.8, -torch.inf)
    )
    case.given(fields.sample_masks(vocabulary), torch.randint(-(2**31), 2**31, (rows, -(-vocabulary // 32))))
    logits = case.given(Value("logits", (1, SAMPLES, vocabulary), torch.float32), logits[None])
    shaped = Value("shaped", (SAMPLES, vocabulary + EXTRA_COLUMNS), torch.float32)
    case.given(
        shaped, case.by_reference(ShapeLogits(logits), shaped)["shaped"].where(case.tensors["shaping"][:, :1] > 0, 0)
    )
    return case, Sample(logits, shaped)


SHAPINGS = [
    Shaping(top_k=1),
    Shaping(top_k=7),
    Shaping(top_p=0.9),
    Shaping(top_p=1e-9),
    Shaping(min_p=0.05),
    Shaping(min_p=0.01, top_k=20, top_p=0.6),
    Shaping(min_p=0.5, top_k=100),
    Shaping(penalties=(1.7, 0.5, -0.3), biases={0: 0}, top_p=0.8),
    Shaping(biases={0: 0}, top_k=290),
    Shaping(masked=True, top_p=0.7),
    None,
]


def kept_by_definition(scores, temperature, shaping):
    chances = (scores.double() / temperature).softmax(0)
    chances[chances < shaping.min_p * chances.max()] = 0
    above = scores[None] > scores[:, None]  # [token, the tokens likelier than it]
    chances[above.sum(1) >= (shaping.top_k or len(scores))] = 0
    return (chances > 0) & ((above * chances).sum(1) < shaping.top_p * chances.sum() if shaping.top_p < 1 else True)


@pytest.mark.parametrize("rounded", [False, True], ids=["distinct", "with ties"])
@pytest.mark.parametrize(("vocabulary", "limit"), [(301, 301), (17001, 2500)])
def test_the_cutoff_keeps_exactly_the_tokens_of_the_definitions(vocabulary, limit, rounded):
    torch.manual_seed(2)
    logits = 2 * torch.randn(len(SHAPINGS), vocabulary)
    case, operation = sampling_case(logits.round() if rounded else logits, [0.7] * len(SHAPINGS), SHAPINGS, limit)
    shaping, expected = ShapeLogits(operation.logits), case.tensors["shaped"]
    actual = case.by_kernels(shaping.plan(operation.shaped, case.bucket), operation.shaped)["shaped"]
    torch.testing.assert_close(actual[:-1, :limit], expected[:-1, :limit])
    for row, asked in enumerate(SHAPINGS[:-1]):
        for result in (actual[row], expected[row]):
            scores = result[:limit]
            assert torch.equal(
                (scores >= result[vocabulary]) & scores.isfinite(), kept_by_definition(scores, 0.7, asked)
            )
    case.check(operation, fields.SAMPLED)


def test_broken_or_wholly_barred_logits_give_no_token_when_shaped():
    logits = torch.zeros(4, 301)
    logits[0, 7], logits[1, 300], logits[2] = torch.nan, torch.inf, -torch.inf
    case, operation = sampling_case(logits, [1] * 4, [Shaping(top_k=3, top_p=0.5)] * 4)
    instructions = ShapeLogits(operation.logits).plan(operation.shaped, case.bucket) + operation.plan(
        fields.SAMPLED, case.bucket
    )
    tokens = case.by_kernels(instructions, fields.SAMPLED)["sampled"].tolist()
    assert tokens == case.by_reference(operation, fields.SAMPLED)["sampled"].tolist() and tokens[:3] == [-1] * 3


@pytest.mark.parametrize("vocabulary", [3, 301, 9001])
def test_the_kernel_draws_the_tokens_of_the_reference(vocabulary):
    torch.manual_seed(1)
    case, operation = sampling_case(torch.randn(6, vocabulary), [0, 0.3, 1, 1, 5, 0])
    case.check(operation, fields.SAMPLED)


def test_ties_go_to_the_lowest_token_and_broken_logits_give_none():
    logits = torch.zeros(4, 9001)
    logits[0, [5000, 4500, 8999]] = 1
    logits[1, 7000], logits[2, 9000], logits[3, :17] = torch.nan, torch.inf, -torch.inf
    case, operation = sampling_case(logits, [0, 1, 0, 0])
    assert case.by_reference(operation, fields.SAMPLED)["sampled"].tolist() == [4500, -1, -1, 17]
    case.check(operation, fields.SAMPLED)


def test_draws_follow_the_softmax():
    logits, draws = torch.tensor([2.0, 1.0, 0.0, -1.0, 1.5]), 8000
    case, operation = sampling_case(logits.expand(draws, -1), [0.8] * draws)
    counts = case.by_reference(operation, fields.SAMPLED)["sampled"].bincount()
    expected = draws * (logits / 0.8).softmax(0)
    assert ((counts - expected) ** 2 / expected).sum() < 18.47  # chi-squared with 4 degrees of freedom, at 0.999


def test_the_feed_resolves_seats():
    case = Case({TOKENS: 5})
    case.given(fields.LAST_SAMPLED, [40, -1, 42])
    operation = Feed(case.given(fields.FED_TOKENS, [[7, -3, 0, -1, -2]]))
    output = Value("output", (1, TOKENS), torch.int32)
    assert case.by_reference(operation, output)["output"].tolist() == [[7, 42, 0, 40, 0]]
    case.check(operation, output)
