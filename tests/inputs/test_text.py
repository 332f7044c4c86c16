import itertools

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as some
from tokenizers import decoders, models

from fusee.errors import RequestError
from fusee.inputs.chat import render_chat
from fusee.inputs.detokenizer import Detokenizer
from fusee.inputs.output_text import OutputText
from fusee.inputs.tokenizer import Tokenizer, load_tokenizer
from tests.support.checkpoints import BEGIN, byte_tokenizer

BYTES = Tokenizer(byte_tokenizer().backend_tokenizer, {}, {"bos_token": "<s>"}, 258)


def sentencepiece_like():
    """It strips a leading space, and spells unknown characters as bytes, as Llama 2's does."""
    pieces = ["▁", "▁a", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend, {}, {}, len(pieces))


@pytest.mark.parametrize("tokenizer", [BYTES, sentencepiece_like()], ids=["byte level", "byte fallback"])
@given(prompt=some.text("a é漢🦩", min_size=1), answer=some.text("a é漢字🦩"))
def test_streamed_text_is_the_whole_text_with_no_broken_character(tokenizer, prompt, answer):
    prompt_tokens, tokens = tokenizer.encode([prompt, answer], add_special_tokens=False)
    stream = Detokenizer(tokenizer, prompt_tokens)
    pieces = [stream.push([token]) for token in tokens]
    assert "".join(pieces) == answer == Detokenizer(tokenizer, prompt_tokens).push(tokens, last=True)


def test_half_a_character_is_flushed_at_the_end():
    stream, (tokens,) = Detokenizer(BYTES, [BEGIN]), BYTES.encode(["a漢"], add_special_tokens=False)
    assert [stream.push(tokens[:1]), stream.push(tokens[1:3]), stream.push([], last=True)] == ["a", "", "\ufffd"]


def test_endless_broken_or_hidden_tokens_take_linear_work():
    tokenizer = Pieces([b"", b"\xe6", b"a"])
    stream = Detokenizer(tokenizer, [0], hidden={0})
    pieces = [stream.push([token]) for token in [0] * 5000 + [1] * 5000 + [2]]
    assert "".join(pieces) + stream.push([], last=True) == "\ufffd" * 5000 + "a"
    assert tokenizer.decoded < 20 * 5000


def test_a_text_gets_one_begin_token():
    assert [tokens.count(BEGIN) for tokens in BYTES.encode(["a", "<s>a"], add_special_tokens=True)] == [1, 1]


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == "skip" %}{% continue %}{% elif message.role == "bad" %}{{ raise_exception("No.") }}{% endif %}
    {% generation %}[{{ message.content | trim if trims else message.content }}] {% endgeneration %}
{% endfor %}
{{ tools | tojson(indent=1) }} {{ documents is none }} {{ strftime_now("%%") }}"""


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("continues", [False, True])
def test_chat_templates_render_as_in_transformers(trims, continues):
    chat = [{"role": "skip", "content": "a"}, {"role": "user", "content": "<é> {{ 1 }} "}]
    options = dict(tools=[{"z": "<é&>", "a": 1}], continue_final_message=continues, trims=trims)
    expected = byte_tokenizer().apply_chat_template(chat, chat_template=TEMPLATE, tokenize=False, **options)
    assert render_chat(BYTES, chat, TEMPLATE, **options).text == expected


@pytest.mark.parametrize(("template", "reason"), [(TEMPLATE, "No."), ("{{ ''.__class__.__mro__ }}", "unsafe")])
def test_a_template_that_fails_or_reaches_into_python_is_refused(template, reason):
    with pytest.raises(RequestError, match=reason):
        render_chat(BYTES, [{"role": "bad", "content": "a"}], template)


def test_truncation_saved_in_a_tokenizer_is_not_applied(tmp_path):
    saved = byte_tokenizer()
    saved.backend_tokenizer.enable_truncation(4)
    saved.save_pretrained(tmp_path)
    assert len(load_tokenizer(tmp_path, "plain", False).encode(["x" * 50], add_special_tokens=False)[0]) == 50


class Pieces:
    """A tokenizer whose tokens are the given byte strings."""

    def __init__(self, pieces):
        self.pieces, self.decoded = pieces, 0

    def decode(self, tokens, skip_special_tokens):
        self.decoded += len(tokens)
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")


@given(some.text("ab漢", min_size=1), some.lists(some.text("ab漢", min_size=1, max_size=4), max_size=3), some.data())
def test_text_is_cut_before_the_first_stop_string_wherever_tokens_end(whole, stops, data):
    raw = whole.encode()
    cuts = sorted(data.draw(some.sets(some.integers(0, len(raw)))) | {0, len(raw)})
    pieces = [b"", *(raw[start:end] for start, end in itertools.pairwise(cuts))]
    text = OutputText(Detokenizer(Pieces(pieces), [0]), stops, keep_stop=False, min_tokens=0)
    any(text.push(token) for token in range(1, len(pieces)))
    text.finish([])
    end, start = min(
        [(whole.find(each) + len(each), whole.find(each)) for each in stops if each in whole], default=(0, None)
    )
    assert ("".join(text.pieces), text.stop) == (whole[:start], whole[start:end] or None)
    assert start is None or cuts[text.count - 1] < len(whole[:end].encode()) <= cuts[text.count]
