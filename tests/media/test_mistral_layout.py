import json
import shutil
from importlib import resources

import pytest
import torch
from safetensors.torch import load_file, save_file

from fusee import LLM, SamplingParams
from fusee.config import Settings
from fusee.errors import UnsupportedModelError
from fusee.models.checkpoint import open_checkpoint
from tests.support.accuracy import DEVICE, greedy_run, on_ranks, open_for_logits
from tests.support.media import MediaReference, item, write_media_checkpoint

pytest.importorskip("mistral_common")
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

VOCABULARY, IMAGE = 1400, 10
SMALL = dict(
    dtype="float32", max_model_len=1024, max_num_seqs=4, max_num_batched_tokens=128, kv_cache_memory_bytes=2**25
)
CALL = {"name": "look", "arguments": '{"at": 1}'}
NAMES = {
    "language_model.model.embed_tokens": "tok_embeddings",
    "language_model.lm_head": "output",
    "language_model.model.": "",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"},
    "vision_tower": "vision_encoder",
    "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
}
TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, num_channels=3)
PARAMETERS = {
    **dict(dim=96, n_layers=2, head_dim=32, hidden_dim=168, n_heads=6, n_kv_heads=2),
    **dict(rope_theta=10000.0, norm_eps=1e-6, vocab_size=VOCABULARY),
    "vision_encoder": TOWER | dict(image_size=64, patch_size=4, rope_theta=10000.0, image_token_id=IMAGE),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The same weights in Hugging Face's layout and in Mistral's. The vocabulary is the start of Pixtral's own."""
    theirs, own = (tmp_path_factory.mktemp(name) for name in ("hugging_face", "mistral"))
    tensors = {}
    for name, tensor in load_file(
        write_media_checkpoint(theirs, "pixtral", vocab_size=VOCABULARY) / "model.safetensors"
    ).items():
        if "q_proj" in name or "k_proj" in name:  # channel i of a head is followed by channel i + half
            tensor = tensor.unflatten(0, (-1, 2, 8 if "vision" in name else 16)).transpose(1, 2).flatten(0, 2)
        for old, new in NAMES.items():
            name = name.replace(old, new)
        tensors[name] = tensor.contiguous()
    save_file(tensors, own / "consolidated.safetensors")
    (own / "params.json").write_text(json.dumps(PARAMETERS))
    tekken = json.loads((resources.files("mistral_common") / "data/tekken_240911.json").read_bytes())
    tekken["config"] |= dict(default_vocab_size=VOCABULARY, num_vocab_tokens=400)
    tekken |= dict(vocab=tekken["vocab"][:400], image=dict(image_patch_size=4, max_image_size=64))
    (own / "tekken.json").write_text(json.dumps(tekken))
    return theirs, own


class Tokenized(MediaReference):
    """For what mistral-common makes of each conversation."""

    def inputs(self, result):
        sizes, pixels = [each.shape[1:] for each in result.images], torch.zeros(len(result.images), 3, 64, 64)
        for canvas, image in zip(pixels, result.images, strict=True):
            canvas[:, : image.shape[1], : image.shape[2]] = torch.from_numpy(image)
        images = {"pixel_values": pixels, "image_sizes": torch.tensor(sizes)} if sizes else {}
        return {name: each.to(DEVICE) for name, each in {"input_ids": torch.tensor([result.tokens]), **images}.items()}

    def load(self, folder, dtype):
        model = super().load(folder, dtype)
        model.config.image_token_index = IMAGE
        return model


def conversation(images, spell):
    parts = [{"type": "text", "text": "Compare [INST] [IMG]"}, *map(spell, images), {"type": "text", "text": " them."}]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": parts[:2]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "abcdef123", "function": CALL}]},
        {"role": "tool", "content": '{"x": 2}', "tool_call_id": "abcdef123"},
        {"role": "assistant", "content": "With what? "},
        {"role": "user", "content": parts[2:] or "Nothing."},
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_equals_transformers_on_what_mistral_common_encodes(folders, ranks):
    tokenizer, lists = MistralTokenizer.from_file(folders[1] / "tekken.json"), [[], [0], [1, 2, 3]]
    images = [[item("pixtral", seed) for seed in seeds] for seeds in lists]
    requests = [
        ChatCompletionRequest(messages=conversation(each, lambda image: {"type": "image", "image": image}))
        for each in images
    ]
    encoded = [*map(tokenizer.encode_chat_completion, requests)]
    with open_for_logits(folders[1], tokenizer_mode="mistral", **SMALL | on_ranks(ranks)) as llm:
        chats = [conversation(each, lambda image: {"type": "image_pil", "image_pil": image}) for each in images]
        results = llm.chat(chats, SamplingParams(max_tokens=1), use_tqdm=False)
        assert [each.prompt_token_ids for each in results] == [each.tokens for each in encoded]
        prompts = [
            {"prompt_token_ids": each.tokens, "multi_modal_data": {"image": own}}
            for each, own in zip(encoded, images, strict=True)
        ]
        Tokenized(folders[0], encoded).check_fp32(greedy_run(llm, prompts, 5))
        plain = tokenizer.instruct_tokenizer.tokenizer.encode("the end, 日本", bos=True, eos=False)
        assert llm.generate("the end, 日本", use_tqdm=False)[0].prompt_token_ids == plain


def test_a_folder_with_both_layouts(folders, tmp_path):
    for each in folders:
        shutil.copytree(each, tmp_path, dirs_exist_ok=True)
    for given, file, kind in [
        ({}, "model.safetensors", "processor"),
        ({"tokenizer_mode": "mistral"}, "model.safetensors", "mistral"),
        ({"config_format": "mistral", "load_format": "mistral"}, "consolidated.safetensors", "mistral"),
    ]:
        checkpoint = open_checkpoint(Settings(str(tmp_path), **given))
        assert ({each.file.name for each in checkpoint.locations.values()}, checkpoint.tokenizer_kind) == ({file}, kind)


@pytest.mark.parametrize("more", [{"moe": {"num_experts": 8}}, {"yarn": {"factor": 4}}, {"quantization": {"a": 1}}])
def test_a_field_that_would_change_the_model_is_refused(tmp_path, more):
    (tmp_path / "params.json").write_text(json.dumps(PARAMETERS | more))
    with pytest.raises(UnsupportedModelError, match=f"params.json has '{next(iter(more))}'"):
        LLM(tmp_path)
