import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fusee import LLM, FuseeError
from tests.support.accuracy import Reference, greedy_run, open_for_logits, random_prompts
from tests.support.checkpoints import write_checkpoint

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "a model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(path).items()}), path, {"format": "pt"})


DAMAGE = {
    "Cannot read .*config.json": lambda folder: (folder / "config.json").unlink(),
    "not valid JSON": lambda folder: (folder / "config.json").write_text('{"model_type": '),
    "neither model.safetensors nor": lambda folder: (folder / "model.safetensors").unlink(),
    "truncated or damaged": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"),
    "tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "model_type 'lama'": lambda folder: edit_config(folder, model_type="lama"),
    "quantised": lambda folder: edit_config(folder, quantization_config={"quant_method": "fp8"}),
    "lacks the tensor model.layers.2": lambda folder: edit_config(folder, num_hidden_layers=3),
    r"has the shape \(168, 96\)": lambda folder: edit_config(folder, intermediate_size=100),
    "stored as I8": lambda folder: edit_weights(folder, lambda old: {name: each.char() for name, each in old.items()}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(FuseeError, match=message):
        LLM(folder)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(write_checkpoint(tmp_path, "llama", shard_size="100KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FuseeError, match=f"{shard.name} is missing"):
        LLM(tmp_path)


def test_a_checkpoints_code_runs_only_when_trusted(folder):
    (folder / "custom.py").write_text("raise SystemError('the code ran')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(FuseeError, match="trust_remote_code"):
        LLM(folder)
    with pytest.raises(FuseeError, match="the code ran"):
        LLM(folder, trust_remote_code=True)


def test_a_stored_head_that_differs_wins_over_tying_as_in_transformers(folder):
    edit_config(folder, tie_word_embeddings=True)
    with open_for_logits(folder, dtype="float32") as llm:
        Reference(folder).check_fp32(greedy_run(llm, random_prompts([9]), 2))


def test_weights_do_not_change_when_their_file_does(folder):
    with open_for_logits(folder) as llm:
        ((_, before),) = greedy_run(llm, [[1, 2, 3]], 2)
        with open(folder / "model.safetensors", "r+b") as file:
            file.write(bytes((folder / "model.safetensors").stat().st_size))
        assert torch.equal(greedy_run(llm, [[1, 2, 3]], 2)[0][1], before)
