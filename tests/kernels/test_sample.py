import pytest
import torch

from fusee.kernels import step_inputs as fields
from fusee.kernels.feed import Feed
from fusee.kernels.sample import Sample
from fusee.kernels.values import SAMPLES, TOKENS, Value
from tests.support.operations import Case


def sampling_case(logits, temperatures):
    rows, vocabulary = logits.shape
    case = Case({SAMPLES: rows})
    case.given(fields.TEMPERATURES, temperatures)
    case.given(fields.NOISE_KEYS, torch.randint(-(2**31), 2**31, (rows, 2)))
    case.given(fields.SAMPLE_SEATS, torch.randperm(rows))
    case.given(fields.LAST_SAMPLED, torch.zeros(rows + 1))
    return case, Sample(case.given(Value("logits", (1, SAMPLES, vocabulary), torch.float32), logits[None]))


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
