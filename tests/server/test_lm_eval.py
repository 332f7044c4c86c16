"""lm-eval scores a task through the server as it does through transformers."""

import json

import pytest

from tests.support.accuracy import DEVICE
from tests.support.serving import REAL_MODEL, serving

lm_eval = pytest.importorskip("lm_eval")
TaskManager = pytest.importorskip("lm_eval.tasks").TaskManager

WINDOW = 32  # tokens; the first story takes several
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Rome", "Paris", "a small café"], "answer": 1},
    {"text": "One, two, three,", "choices": ["four", "nine", "漢字"], "answer": 0},
    {"text": "Water freezes at zero degrees", "choices": ["of freedom", "north", "Celsius"], "answer": 2},
    {"text": "The opposite of hot is", "choices": ["cold", "warm", "hot"], "answer": 0},
]
STORIES = [
    {"text": "A fusee is a cone that evens out the pull of a clock's spring as it runs down. " * 4},
    {"text": "Crème brûlée, 🦩 and\n\n  odd   spacing."},
]
ANSWERS = [{"text": each["text"], "answer": " " + each["choices"][each["answer"]]} for each in QUESTIONS]
UNTIL = {"until": [",", ".", "\n"], "max_gen_toks": 8, "do_sample": False}
TASKS = {
    "multiple_choice": (QUESTIONS, dict(doc_to_choice="choices")),
    "loglikelihood_rolling": (STORIES, dict(doc_to_text="", doc_to_target="text")),
    "generate_until": (ANSWERS, dict(generation_kwargs=UNTIL)),
}


def evaluate(folder, model, /, **arguments):
    """By task: the metrics, and the model's response to each request."""
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    done = lm_eval.simple_evaluate(model, arguments, tasks=[*TASKS], task_manager=manager, bootstrap_iters=0)
    metrics = {name: each for task in TASKS for name, each in done["results"][task].items() if type(each) is not str}
    responses = [[each for sample in done["samples"][task] for (each,) in sample["resps"]] for task in TASKS]
    return {name: each for name, each in metrics.items() if name.endswith(",none")}, *responses


def test_local_completions_scores_as_hf_does(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # or it reports each load to the hub
    for kind, (items, fields) in TASKS.items():
        (data := tmp_path / f"{kind}.jsonl").write_text("\n".join(map(json.dumps, items)))
        files = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "datasets")}
        task = dict(task=kind, output_type=kind, dataset_path="json", dataset_kwargs=files, test_split="test")
        task |= dict(doc_to_text="text", doc_to_target="answer") | fields
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))
    sizes = "--max-model-len=2K", "--max-num-seqs=8", "--max-num-batched-tokens=64", "--kv-cache-memory-bytes=256M"
    with serving(REAL_MODEL, "--dtype=float32", *sizes) as server:
        # This model's windows are two tokens shorter than its max_length.
        given = dict(model=REAL_MODEL, base_url=f"{server.url}/v1/completions", max_length=WINDOW + 2, batch_size=4)
        metrics, choices, stories, answers = evaluate(tmp_path, "local-completions", **given)
    given = dict(pretrained=REAL_MODEL, dtype="float32", device=str(DEVICE), max_length=WINDOW)
    expected_metrics, expected_choices, expected_stories, expected_answers = evaluate(tmp_path, "hf", **given)
    assert [score for score, _ in choices] == pytest.approx([score for score, _ in expected_choices], abs=1e-3)
    assert [greedy for _, greedy in choices] == [greedy for _, greedy in expected_choices]
    assert stories == pytest.approx(expected_stories, abs=1e-3)
    assert answers == expected_answers
    assert len(metrics) == 6 and metrics == pytest.approx(expected_metrics, rel=1e-4)
