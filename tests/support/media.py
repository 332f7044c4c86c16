"""Small random checkpoints of the families that take media, items to give them, and transformers' results for those."""

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoProcessor

from fusee.accuracy import using_cache
from tests.support.accuracy import DEVICE, Reference
from tests.support.checkpoints import BEGIN, END, TINY, byte_tokenizer, randomize

PLACEHOLDER = 258
TOWER = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
TEXT = TINY | dict(bos_token_id=BEGIN, eos_token_id=END, pad_token_id=None, max_position_embeddings=65536)
MARKERS = dict(idefics3="<image>", pixtral="[IMG]", mllama="<|image|>", qwen2_audio="<|AUDIO|>")
FAMILIES = list(MARKERS)
PARTS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}MARKER{% endif %}{% endfor %}"
    "{{ '\\n' }}{% endfor %}assistant:"
)


def _tokenizer(*special):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def _idefics3(text, tower):
    config = dict(text_config=text | dict(model_type="llama"), vision_config=tower | dict(image_size=32))
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, _tokenizer("<image>"), image_seq_len=16)
    return AutoConfig.for_model("idefics3", **config, scale_factor=2, image_token_id=PLACEHOLDER), processor


def _pixtral(text, tower):
    text, tower = dict(head_dim=32, sliding_window=None) | text, dict(image_size=64, hidden_act="silu") | tower
    parts = dict(text_config=text | dict(model_type="mistral"), vision_config=tower | dict(model_type="pixtral"))
    features = dict(image_token_index=PLACEHOLDER, vision_feature_layer=-1, vision_feature_select_strategy="full")
    images = transformers.PixtralImageProcessor(size={"longest_edge": tower["image_size"]})
    tokenizer = _tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    processor = transformers.PixtralProcessor(images, tokenizer, patch_size=tower["patch_size"])
    return AutoConfig.for_model("llava", **parts, **features), processor


def _mllama(text, tower):
    """As in the real model, the image's token comes right after the vocabulary."""
    text = text | dict(vocab_size=PLACEHOLDER, pad_token_id=END, num_hidden_layers=5, cross_attention_layers=[1, 3])
    tower = {name.replace("num_attention", "attention"): each for name, each in tower.items()}
    tower |= dict(image_size=28, num_hidden_layers=3, num_global_layers=1, intermediate_layers_indices=[0, 2])
    tower |= dict(vision_output_dim=3 * tower["hidden_size"])
    processor = transformers.MllamaProcessor(
        transformers.MllamaImageProcessor(size={"height": 28, "width": 28}), _tokenizer("<|image|>")
    )
    return AutoConfig.for_model(
        "mllama", text_config=text, vision_config=tower, image_token_index=PLACEHOLDER
    ), processor


def _qwen2_audio(text, tower):
    ear = dict(d_model=32, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=48, num_mel_bins=16)
    parts = dict(text_config=text | dict(model_type="qwen2"), audio_config=ear | dict(model_type="qwen2_audio_encoder"))
    tokenizer = _tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(feature_size=16), tokenizer)
    return AutoConfig.for_model("qwen2_audio", **parts, audio_token_index=PLACEHOLDER), processor


def model_class(config):
    names = dict(idefics3="Idefics3", llava="Llava", mllama="Mllama", qwen2_audio="Qwen2Audio")
    return getattr(transformers, f"{names[config.model_type]}ForConditionalGeneration")


def write_media_checkpoint(folder, family, tower=None, **text):
    config, processor = globals()[f"_{family}"](TEXT | text, TOWER | (tower or {}))
    with torch.device(DEVICE):
        torch.manual_seed(0)
        model = model_class(config)._from_config(config, dtype=torch.bfloat16)
    randomize(model, config.text_config).save_pretrained(folder)
    if family != "qwen2_audio":  # whose processor brings its own
        processor.chat_template = PARTS_TEMPLATE.replace("MARKER", MARKERS[family])
    processor.save_pretrained(folder)
    return folder


def item(family, seed):
    """Of a size that depends on the seed."""
    generator = np.random.default_rng(seed)
    if family == "qwen2_audio":
        times = np.arange(9000 + 17011 * (seed % 3)) / 16000
        sweep = np.sin(2 * np.pi * generator.uniform(100, 2000) * times * (1 + times))
        return (0.3 * sweep + 0.02 * generator.normal(size=len(times))).astype(np.float32), 16000
    height, width = [(44, 36), (20, 70), (24, 24), (90, 50)][seed % 4]
    return Image.fromarray(generator.integers(256, size=(height, width, 3), dtype=np.uint8))


def media_prompt(family, seeds, between=("Look at ", ", then ", "", " and tell me what differs.")):
    """The first item has text before it, and the third follows the second at once."""
    text = "".join(words + MARKERS[family] for words, _ in zip(between, seeds, strict=False)) + between[-1]
    modality = "audio" if family == "qwen2_audio" else "image"
    return {"prompt": text, "multi_modal_data": {modality: [item(family, seed) for seed in seeds]}}


class MediaReference(Reference):
    """`prompts` are those whose runs will be checked, in any order."""

    def __init__(self, folder, prompts, dtype=torch.float32, like_meta=True):
        self.processor, self._like_meta = AutoProcessor.from_pretrained(folder), like_meta
        self._inputs = [self.inputs(prompt) for prompt in prompts]
        super().__init__(folder, dtype)

    def load(self, folder, dtype):
        model = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=dtype).to(DEVICE)
        return _like_meta(model) if model.config.model_type == "mllama" and self._like_meta else model

    def inputs(self, prompt):
        data, text = prompt.get("multi_modal_data", {}), prompt["prompt"]
        media = {"images": [data["image"]]} if data.get("image") else {}
        media |= (
            {"audio": [samples for samples, _ in data["audio"]], "sampling_rate": 16000} if data.get("audio") else {}
        )
        options = dict(add_special_tokens=False, return_tensors="pt", **prompt.get("mm_processor_kwargs", {}))
        return self.processor(text=f"<s>{text}", **media, **options).to(DEVICE)

    def logits(self, model, run):
        tokens, prompt = run.tokens[:-1], run.tokens[: -len(run.logits)]
        (inputs,) = [each for each in self._inputs if each["input_ids"][0].tolist() == prompt]
        inputs = {name: each.to(model.dtype) if each.is_floating_point() else each for name, each in inputs.items()}
        seen = inputs.get("cross_attention_mask")
        start, cached = 0, using_cache(model, transformers.DynamicCache())
        while PLACEHOLDER not in prompt[start : start + 2049] and len(prompt) > start + 2049:  # to bound the memory
            model(inputs["input_ids"][:, start : start + 2048], **cached)
            start += 2048
        inputs["input_ids"] = inputs["input_ids"][:, start:]
        result = model(**inputs, **cached)
        rows = [result.logits[0, -1]]
        for token in tokens[len(prompt) :]:  # one by one, since a generated placeholder is only text
            seen = None if seen is None else torch.cat((seen, seen[:, -1:]), 1)
            more = {} if seen is None else {"cross_attention_mask": seen}
            result = model(torch.tensor([[token]], device=DEVICE), **cached, **more)
            rows.append(result.logits[0, -1])
        return torch.stack(rows).float().cpu()


def _like_meta(model):
    """Meta's reference lists the inputs of the tower's layers, and masks the attention of rows that see no image."""
    tower, inputs = model.model.vision_model.transformer, []

    def keep(_, arguments, keywords):
        inputs.append(arguments[0] if arguments else keywords.get("hidden_state", keywords.get("hidden_states")))

    def swap(_, __, output):
        output.hidden_states, inputs[:] = tuple(inputs), []

    def mask(layer, _, keywords):
        layer.cross_attn.rows = keywords["full_text_row_masked_out_mask"][:, 0]

    for layer in tower.layers:
        layer.register_forward_pre_hook(keep, with_kwargs=True)
    tower.register_forward_hook(swap)
    for layer in model.model.language_model.layers:
        if hasattr(layer, "cross_attn"):
            layer.register_forward_pre_hook(mask, with_kwargs=True)
            layer.cross_attn.register_forward_hook(lambda attention, _, output: (output[0] * attention.rows, output[1]))
    return model
