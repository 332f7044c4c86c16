"""Requests with two images each, through fusee's `LLM`, its server and transformers' batched `generate`, on one GPU.

    python benchmarks/media_generate.py FOLDER

If FOLDER does not exist, it is first filled with random weights of Pixtral-12B's shape, which take 25 GB.
Each is timed from images to tokens, after one run on other images, and no image is used twice. The server gets
PNG files as data URLs, and the others PIL images.
"""

import argparse
import base64
import io
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from fusee import LLM, SamplingParams
from fusee.bench.serve import SERVED_NAME, launched_server

TEXT = dict(
    model_type="mistral",
    hidden_size=5120,
    intermediate_size=14336,
    num_hidden_layers=40,
    head_dim=128,
    vocab_size=131072,
    max_position_embeddings=131072,
    rope_theta=1e9,
    sliding_window=None,
)
TOWER = dict(model_type="pixtral", hidden_act="silu")  # transformers' defaults are Pixtral-12B's
SIZES = (640, 480), (480, 640), (512, 512), (500, 375), (400, 300)
PROMPT = "What differs between [IMG] and [IMG] ?"
TEMPLATE = "{{ messages[0].content }}"


def write_pixtral(folder):
    words = ["<pad>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    words += [f"word{index}" for index in range(len(words), TEXT["vocab_size"])]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[-1]))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(words[:4])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    transformers.PixtralProcessor(transformers.PixtralImageProcessor(), tokenizer).save_pretrained(folder)
    features = dict(image_token_index=1, vision_feature_layer=-1, vision_feature_select_strategy="full")
    config = transformers.LlavaConfig(text_config=TEXT, vision_config=TOWER, **features)
    with torch.device("cuda"):
        transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def measure(name, generate, options, encode=lambda image: image):
    def seconds(seed):
        noise, shapes = (
            np.random.default_rng(seed),
            [SIZES[index % len(SIZES)] for index in range(2 * options.requests)],
        )
        pixels = (noise.integers(256, size=(height, width, 3), dtype=np.uint8) for width, height in shapes)
        images = [encode(Image.fromarray(each)) for each in pixels]
        start = time.perf_counter()
        lengths = generate([images[index : index + 2] for index in range(0, len(images), 2)])
        assert lengths == [options.tokens] * options.requests
        return time.perf_counter() - start

    first, *later = map(seconds, range(options.repeats + 1))
    print(
        f"{name}: {statistics.median(later):.2f} s (runs: {np.round(later, 2)}; the first took {first:.2f})", flush=True
    )
    return statistics.median(later)


def with_fusee(options):
    parameters = SamplingParams(temperature=0, max_tokens=options.tokens, ignore_eos=True)
    with LLM(options.folder) as llm:

        def generate(pairs):
            prompts = [{"prompt": PROMPT, "multi_modal_data": {"image": each}} for each in pairs]
            return [len(each.outputs[0].token_ids) for each in llm.generate(prompts, parameters, use_tqdm=False)]

        return measure("fusee", generate, options)


def as_part(image):
    image.save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
    }


def with_server(options):
    fields = dict(model=SERVED_NAME, temperature=0, max_tokens=options.tokens, extra_body={"ignore_eos": True})

    def ask(pair):
        content = [{"type": "text", "text": "What differs between"}, *pair]
        reply = client.chat.completions.create(messages=[{"role": "user", "content": content}], **fields)
        return reply.usage.completion_tokens

    with launched_server("fusee", options.folder, [f"--chat-template={TEMPLATE}"]) as (url, server):
        client = openai.OpenAI(base_url=url + "v1", api_key="unused", max_retries=0)
        while not answers(client):
            assert server.poll() is None, "the server did not start"
            time.sleep(0.2)
        with ThreadPoolExecutor(options.requests) as users:
            measure("fusee serve", lambda pairs: list(users.map(ask, pairs)), options, as_part)


def answers(client):
    try:
        return bool(client.models.list().data)
    except openai.APIConnectionError:
        return False


def with_transformers(options):
    processor = transformers.AutoProcessor.from_pretrained(options.folder, padding_side="left")
    model = transformers.AutoModelForImageTextToText.from_pretrained(options.folder).to("cuda")
    lengths = dict(min_new_tokens=options.tokens, max_new_tokens=options.tokens)

    def generate(pairs):
        inputs = processor(text=[PROMPT] * len(pairs), images=pairs, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs.to("cuda", model.dtype), do_sample=False, pad_token_id=0, **lengths)
        return [len(each) for each in tokens[:, inputs["input_ids"].shape[1] :].tolist()]

    return measure("transformers", generate, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    if not options.folder.exists():
        write_pixtral(options.folder)
    with_server(options)
    ours = with_fusee(options)
    print(f"fusee is {with_transformers(options) / ours:.2f} times as fast.")
