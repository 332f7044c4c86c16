"""Compile a grammar from a large body once in a process that can be killed, before the engine's process is given it."""

import functools
import os
import resource
import signal

import psutil
from tokenizers import Tokenizer, decoders, models

from fusee.errors import RequestError
from fusee.inputs.tokenizer import BYTE_OF_LETTER

SECONDS, BYTES = 10, 2**31


@functools.lru_cache(maxsize=16)
def try_grammar(grammar: str) -> None:
    """Only running out of time, memory or stack counts here. The engine reports what else is wrong with it."""
    if not (child := os.fork()):
        try:
            os.close(2)
            limit = psutil.Process().memory_info().vms + BYTES
            for kind, most in ((resource.RLIMIT_AS, limit), (resource.RLIMIT_CORE, 0)):
                resource.setrlimit(kind, (most, most))
            signal.alarm(SECONDS)
            _compile_for_bytes(grammar)
        finally:
            os._exit(0)
    if os.waitpid(child, 0)[1]:
        raise RequestError(f"structured_outputs is too complex to compile in {SECONDS} s and {BYTES >> 30} GiB.")


def _compile_for_bytes(grammar: str) -> None:
    """A vocabulary of single bytes is made at once, and the costly steps do not depend on it."""
    import llguidance

    tokenizer = Tokenizer(models.BPE(dict(BYTE_OF_LETTER), []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    llguidance.LLMatcher(llguidance.LLTokenizer(tokenizer.to_str(), 257, 256), grammar, log_level=0).compute_bitmask()
