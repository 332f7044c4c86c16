import pytest

from tests.support.checkpoints import byte_tokenizer

PIECES = ["<think>", "</think>", "Hm.", "Sure.\n", '{"name": "f", ', '"arguments": {"a": 1}}']


@pytest.fixture(scope="session")
def tokenizer_of_pieces(tmp_path_factory):
    """For the tiny model, with a token for each piece of a reasoning model's tool call."""
    tokenizer, folder = byte_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    tokenizer.add_tokens(PIECES)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer, folder


@pytest.fixture(scope="session")
def tiny(tiny_llama, tokenizer_of_pieces):
    """The arguments of a small, quick server."""
    sizes = "--max-num-seqs=16", "--max-num-batched-tokens=64", "--dtype=float32"
    return tiny_llama, "--tokenizer", tokenizer_of_pieces[1], "--served-model-name=tiny", *sizes
