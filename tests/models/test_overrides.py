"""Rope scaling under either spelling, in config.json and in hf_overrides."""

import json
import shutil

import pytest
import torch

from fusee.errors import SettingsError
from tests.support.accuracy import Reference, greedy_run, open_for_logits, random_prompts
from tests.support.checkpoints import LLAMA3_ROPE, write_checkpoint
from tests.support.programs import program_of

THETA = 5e5
SCALINGS = {
    "yarn": dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64),
    "linear": dict(rope_type="linear", factor=4.0),
    "llama3": {name: each for name, each in LLAMA3_ROPE.items() if name != "rope_theta"}
    | dict(original_max_position_embeddings=16),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    rope = dict(rope_type="default", rope_theta=THETA)
    return write_checkpoint(tmp_path_factory.mktemp("plain"), "llama", max_position_embeddings=64, rope_parameters=rope)


def with_rope(plain, folder, **fields):
    config = json.loads((shutil.copytree(plain, folder) / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


@pytest.mark.parametrize("kind", SCALINGS)
def test_every_spelling_gives_the_same_table(plain, tmp_path, kind):
    scaling = SCALINGS[kind]
    oldest = {name.replace("rope_type", "type"): each for name, each in scaling.items()}
    other = with_rope(plain, tmp_path / "other", rope_theta=THETA, rope_scaling=dict(type="dynamic", factor=2.0))
    programs = [
        program_of(with_rope(plain, tmp_path / "new", rope_parameters=scaling | dict(rope_theta=THETA))),
        program_of(with_rope(plain, tmp_path / "old", rope_theta=THETA, rope_scaling=oldest)),
        program_of(plain, hf_overrides=dict(rope_scaling=oldest)),
        program_of(other, hf_overrides=dict(rope_parameters=scaling)),
    ]
    (first,), *others = (each.constants.values() for each in programs)
    assert len(first) == (64 if kind == "llama3" else 256) and all(torch.equal(first, each) for (each,) in others)


def test_an_override_turns_yarn_on_past_the_original_length(plain, tmp_path):
    with pytest.raises(SettingsError, match="at most 64"):
        open_for_logits(plain, max_model_len=256)
    reference = Reference(
        with_rope(plain, tmp_path / "yarn", rope_parameters=SCALINGS["yarn"] | dict(rope_theta=THETA))
    )
    settings = dict(dtype="float32", max_model_len=256, max_num_seqs=1, max_num_batched_tokens=128)
    with open_for_logits(plain, hf_overrides=dict(rope_scaling=SCALINGS["yarn"]), **settings) as llm:
        reference.check_fp32(greedy_run(llm, random_prompts([250]), 6))
