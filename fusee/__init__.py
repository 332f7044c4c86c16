"""An LLM inference engine that compiles Hugging Face models into fused Triton kernels."""

from typing import TYPE_CHECKING, Any

from fusee import log
from fusee.errors import FuseeError
from fusee.outputs import CompletionOutput, Logprob, RequestOutput
from fusee.sampling_params import SamplingParams
from fusee.version import VERSION

if TYPE_CHECKING:
    from fusee.llm import LLM

__version__ = VERSION
__all__ = ["LLM", "CompletionOutput", "FuseeError", "Logprob", "RequestOutput", "SamplingParams", "TokensPrompt"]

TokensPrompt = dict  # vLLM's spelling of {"prompt_token_ids": [...]}

log.set_up()


def __getattr__(name: str) -> Any:
    """`LLM` brings in torch, which takes seconds, so it is imported on first use."""
    if name != "LLM":
        raise AttributeError(f"module 'fusee' has no attribute {name!r}")
    from fusee.llm import LLM

    return LLM
