"""Media through chat templates, the command and the server."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import soundfile
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from fusee import LLM, SamplingParams
from fusee.cli import main
from fusee.config import PLAIN
from fusee.inputs.chat import render_chat
from fusee.inputs.tokenizer import load_tokenizer
from tests.support.accuracy import DEVICE
from tests.support.checkpoints import TEMPLATE
from tests.support.media import PARTS_TEMPLATE, MediaReference, item
from tests.support.serving import serving
from tests.support.web_host import web_host

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALL = "--dtype=float32", "--max-model-len=1024", "--max-num-seqs=4", "--max-num-batched-tokens=128"


def file_of(source):
    file = io.BytesIO()
    source.save(file, "PNG") if isinstance(source, Image.Image) else soundfile.write(
        file, *source, "FLOAT", format="WAV"
    )
    return file.getvalue()


def inline(source):
    return base64.b64encode(file_of(source)).decode()


def image_part(source):
    return {
        "type": "image_url",
        "image_url": {"url": source if isinstance(source, str) else f"data:image/png;base64,{inline(source)}"},
    }


def asking(*parts):
    return [
        {
            "role": "user",
            "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts],
        }
    ]


# Like those of Llama 3.2 Vision and the first Qwen2-Audio: parts only from the user, and an item known by its key.
EITHER = (
    "{% for m in messages %}{% if m.role == 'system' or m.content is string %}{{ m.content | trim }}{% else %}"
    "{% for part in m.content %}{{ 'ITEM' if 'image' in part else part.text }}{% endfor %}{% endif %}|{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "form", "expected"),
    [
        (PARTS_TEMPLATE, "auto", "<s>system: Bebrief.\nuser: SeeMARKERthis.\nassistant:"),
        (TEMPLATE, "auto", "<s>system: Be\nbrief.\nuser: See\n<item>\nthis.\nassistant:"),
        (EITHER, "auto", "Be\nbrief.|SeeITEMthis.|"),
        (EITHER, "string", "Be\nbrief.|See\n<item>\nthis.|"),
    ],
    ids=range(4),
)
def test_a_template_gets_parts_only_where_it_reads_them(tiny_llama, template, form, expected):
    tokenizer = load_tokenizer(tiny_llama, PLAIN, False)
    chat = [asking("Be", "brief.")[0] | {"role": "system"}, *asking("See", image_part("data:,"), "this.")]
    assert render_chat(tokenizer, chat, template, "<item>", form)[:2] == (expected, [("image", "data:,")])
    continued = render_chat(tokenizer, chat, template, "<item>", form, continue_final_message=True)
    assert continued.text == expected[: expected.index("this.") + 5]


def test_clips_over_http_in_llm_and_in_the_command(checkpoint_of, tmp_path, capfd):
    folder, clips = checkpoint_of("qwen2_audio"), [item("qwen2_audio", seed) for seed in (0, 1)]
    reference, paths = MediaReference(folder, []), [tmp_path / name for name in ("first.wav", "second.wav")]
    for path, clip in zip(paths, clips, strict=True):
        path.write_bytes(file_of(clip))
    chat = asking(
        {"type": "input_audio", "input_audio": {"data": inline(clips[0]), "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": paths[1].as_uri()}},
        "Compare.",
    )
    text = reference.processor.apply_chat_template(
        asking(*[{"type": "audio"}] * 2, "Compare."), add_generation_prompt=True
    )
    given = reference.processor(
        text=text, audio=[each for each, _ in clips], add_special_tokens=False, return_tensors="pt"
    )
    options = dict(max_new_tokens=6, do_sample=False, suppress_tokens=list(range(261, 301)))
    expected = reference.exact.generate(**given.to(DEVICE), **options)[0].tolist()
    with serving(folder, *SMALL, "--allowed-local-media-path", tmp_path) as server:
        _, reply = server.call(
            "/v1/chat/completions", dict(messages=chat, temperature=0, max_tokens=6, return_token_ids=True)
        )
        assert reply["prompt_token_ids"] + reply["choices"][0]["token_ids"] == expected
        assert server.call("/tokenize", dict(messages=chat))[1]["tokens"] == reply["prompt_token_ids"]
        server.process.terminate()
        assert server.process.wait(60) == 0 and "leaked" not in server.log
    with LLM(
        folder,
        dtype="float32",
        max_model_len=1024,
        max_num_seqs=4,
        max_num_batched_tokens=128,
        allowed_local_media_path=tmp_path,
    ) as llm:
        (result,) = llm.chat(chat, SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
    assert result.prompt_token_ids + result.outputs[0].token_ids == expected
    capfd.readouterr()
    assert (
        main(["generate", str(folder), "Compare.", *SMALL, "--max-tokens=6", *(f"--audio={each}" for each in paths)])
        == 0
    )
    assert capfd.readouterr().out == result.outputs[0].text + "\n"
    assert main(["generate", str(folder), "Compare.", *SMALL, f"--audio={tmp_path}/absent.wav"]) == 1
    assert "absent.wav' cannot be read: No such file" in capfd.readouterr().err


def test_bad_media_beside_good_over_http(checkpoint_of):
    image = item("mllama", 0)
    with web_host({"/a.png": file_of(image)}) as inner:
        answers = {"/a.png": file_of(image), "/inward": f"{inner.url}/a.png", "/page": b"<html>"}
        flags = "--allowed-media-domains=127.0.0.2", "--limit-mm-per-prompt=image=2"
        with web_host(answers, "127.0.0.2") as outer, serving(checkpoint_of("mllama"), *SMALL, *flags) as server:

            def ask(parts, **more):
                body = dict(messages=asking(*parts), temperature=0, max_tokens=8, logprobs=True, **more)
                return server.call("/v1/chat/completions", body)

            bad = {
                "not among allowed_media_domains": [image_part(f"{outer.url}/inward")],
                "not an image": [image_part(f"{outer.url}/page")],
                "needs allowed_local_media_path": [image_part("file:///a.png")],
                "has 3 image items, and limit_mm_per_prompt is 2": [image_part(f"{outer.url}/unasked")] * 3,
                "has 1 image items, but 2 placeholders": [image_part(image), "<|image|>"],
                "this model takes image input": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}],
                "must be text, images or audio": [{"type": "video_url", "video_url": {"url": "data:,"}}],
            }
            good = [["See ", image_part(each)] for each in (image, f"{outer.url}/a.png")]
            with ThreadPoolExecutor(9) as threads:
                first, *refused, last = threads.map(ask, [good[0], *bad.values(), good[1]])
            for message, (status, reply) in zip(bad, refused, strict=True):
                assert status == 400 and message in reply["error"]["message"]
            scores = [
                [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
                for _, reply in (first, last, ask(good[0]))
            ]
            assert scores[0] == pytest.approx(scores[1], abs=1e-3) == scores[2]
            assert len(ask(good[0], use_beam_search=True, n=2)[1]["choices"]) == 2
            assert ask(good[0], prompt_logprobs=0)[0] == 200
            assert not inner.asked and "/unasked" not in outer.asked and server.is_idle()


def drawn(shape, color):
    image = Image.new("RGB", (320, 240), "white")
    getattr(ImageDraw.Draw(image), shape)((90, 50, 230, 190), fill=color)
    return image


def test_smolvlm_answers_as_transformers_does_through_the_openai_client():
    """With one tile an image, and once with three: the default of 17 takes minutes on a CPU."""
    processor, model = (
        AutoProcessor.from_pretrained(SMOL),
        AutoModelForImageTextToText.from_pretrained(SMOL, dtype=torch.float32),
    )
    one_tile, thin = {"do_image_splitting": False}, drawn("rectangle", "green").resize((320, 150))
    cases = [
        ([drawn("ellipse", "red")], "What color is the circle?", one_tile, "red"),
        ([drawn("ellipse", "blue")], "What color is the circle?", one_tile, "blue"),
        ([thin], "What color is the rectangle?", {"size": {"longest_edge": 1024}}, "green"),
        ([drawn("ellipse", "red"), drawn("rectangle", "blue")], "Describe the images.", one_tile, ""),
        ([], "What is the capital of France?", {}, "paris"),
    ]
    with web_host({"/a.png": file_of(thin)}) as host, serving(SMOL, "--dtype=float32", "--max-num-seqs=4") as server:
        for images, question, options, word in cases:
            asked = dict(
                messages=asking(*map(image_part, images), question), extra_body={"mm_processor_kwargs": options}
            )
            reply = server.client.chat.completions.create(model=SMOL, temperature=0, max_tokens=12, **asked)
            text = processor.apply_chat_template(
                asking(*[{"type": "image"}] * len(images), question), add_generation_prompt=True
            )
            given = processor(text=text, images=images or None, return_tensors="pt", **options)
            length, answer = given["input_ids"].shape[1], reply.choices[0].message.content
            tokens = model.generate(**given, max_new_tokens=12, do_sample=False)[0, length:]
            assert (answer, reply.usage.prompt_tokens) == (processor.decode(tokens, skip_special_tokens=True), length)
            assert word in answer.lower()
        with pytest.raises(openai.BadRequestError, match="neither public nor among"):
            server.client.chat.completions.create(model=SMOL, messages=asking(image_part(f"{host.url}/a.png")))
        assert not host.asked
