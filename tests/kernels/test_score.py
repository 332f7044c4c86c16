import pytest
import torch

from fusee.kernels.score import MOST_LAUNCHED, SCORED_TOKENS, Score
from fusee.kernels.values import SAMPLES, Value
from tests.support.operations import Case


def scored(logits, given, *asked):
    """Ranks, tokens and values: by the kernel, and by the reference."""
    case = Case({SAMPLES: len(logits)})
    case.given(SCORED_TOKENS, given)
    operation = Score(case.given(Value("logits", (1, SAMPLES, logits.shape[1]), torch.float32), logits[None]), *asked)
    output = operation.output
    results = case.by_kernels(operation.plan(output, case.bucket), output), case.by_reference(operation, output)
    return [
        (rows[:, 0], rows[:, 1::2], rows[:, 2::2].view(torch.float32)) for rows in (each["scores"] for each in results)
    ]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("vocabulary", "limit", "top"), [(9001, 8990, 7), (301, 301, 0), (20, 17, 20), (301, 290, MOST_LAUNCHED + 1)]
)
def test_scores_are_the_references(vocabulary, limit, top, normalize):
    torch.manual_seed(3)
    logits = 3 * torch.randn(4, vocabulary)
    logits[0, 3:9] += 20  # several of the likeliest in one block
    logits[1, -1] += 20  # in the padding
    actual, expected = scored(logits, [4, limit - 1, -1, vocabulary + 5], top, limit, normalize)
    torch.testing.assert_close(actual, expected)


def test_ties_are_listed_once_each_and_broken_logits_give_only_real_tokens():
    logits = torch.zeros(3, 5000)
    logits[0, [4500, 7, 9, 300]], logits[1], logits[2, 2:] = 1, torch.nan, -torch.inf
    (ranks, tokens, values), _ = scored(logits, [0, 0, 1], 6, 4990, False)
    assert tokens[0].tolist() == [0, 7, 9, 300, 4500, 0, 1] and values[0].tolist() == [0, 1, 1, 1, 1, 0, 0]
    assert tokens[1].min() >= 0 and tokens[1].max() < 4990
    assert tokens[2].tolist() == [1, 0, 1, 2, 3, 4, 5] and ranks[[0, 2]].tolist() == [5, 1]
