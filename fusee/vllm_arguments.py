"""The arguments of vLLM that fusee does not implement: which it may ignore, and which it must refuse."""

import logging
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from fusee.errors import FuseeError, RequestError, SettingsError

logger = logging.getLogger(__name__)


class Unimplemented(NamedTuple):
    owner: str
    error: type[FuseeError]
    harmless: frozenset[str]  # no value of these changes a result
    neutral: Mapping[str, tuple[Any, ...]]  # besides None, the values that ask for what fusee does anyway

    def screen(self, arguments: Mapping[str, Any]) -> None:
        """Refuse by name whatever could change a result, and log one line for the harmless rest."""
        refused = [name for name, value in arguments.items() if not self._allows(name, value)]
        if refused:
            listed = ", ".join(f"{name}={arguments[name]!r:.60}" for name in refused)
            raise self.error(f"{self.owner} does not support {listed}.")
        if ignored := sorted(self.harmless.intersection(arguments)):
            logger.warning("Ignoring %s: no effect on results in fusee.", ", ".join(ignored))

    def _allows(self, name: str, value: Any) -> bool:
        return name in self.harmless or (name in self.neutral and (value is None or value in self.neutral[name]))


ENGINE = Unimplemented(
    "fusee",
    SettingsError,
    frozenset(
        {
            "async_scheduling",
            "attention_backend",
            "block_size",
            "compilation_config",
            "cudagraph_capture_sizes",
            "disable_cascade_attn",
            "disable_chunked_mm_input",
            "disable_log_stats",
            "disable_mm_preprocessor_cache",
            "distributed_executor_backend",
            "enable_chunked_prefill",
            "guided_decoding_backend",
            "long_prefill_token_threshold",
            "max_cudagraph_capture_size",
            "max_num_partial_prefills",
            "max_parallel_loading_workers",
            "max_seq_len_to_capture",
            "mm_encoder_attn_backend",
            "mm_encoder_tp_mode",
            "mm_processor_cache_gb",
            "mm_processor_cache_type",
            "num_scheduler_steps",
            "optimization_level",
            "performance_mode",
            "prefix_caching_hash_algo",
            "safetensors_load_strategy",
            "skip_mm_profiling",
            "stream_interval",
            "swap_space",
            "use_tqdm_on_load",
        }
    ),
    MappingProxyType(
        {
            "calculate_kv_scales": (False,),
            "cpu_offload_gb": (0,),
            "data_parallel_size": (1,),
            "device": ("auto", "cuda"),
            "enable_lora": (False,),
            "enable_mm_embeds": (False,),
            "kv_cache_dtype": ("auto",),
            "model_impl": ("auto", "vllm", "transformers"),
            "pipeline_parallel_size": (1,),
            "runner": ("auto", "generate"),
            "scheduling_policy": ("fcfs",),
            "skip_tokenizer_init": (False,),
            "speculative_config": (),
            "task": ("auto", "generate"),
        }
    ),
)

SERVER = Unimplemented(
    "fusee serve",
    SettingsError,
    frozenset(
        {
            "api_server_count",
            "disable_access_log_for_endpoints",
            "disable_fastapi_docs",
            "disable_frontend_multiprocessing",
            "disable_log_requests",
            "disable_uvicorn_access_log",
            "enable_request_id_headers",
            "enable_server_load_tracking",
            "log_error_stack",
            "uvicorn_log_level",
        }
    ),
    MappingProxyType(
        {
            "enable_log_outputs": (False,),
            "lora_modules": (),
            "response_role": ("assistant",),
        }
    ),
)

HTTP = Unimplemented(
    "fusee",
    RequestError,
    frozenset(
        {
            "guided_decoding_backend",
            "metadata",
            "prompt_cache_key",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    ),
    MappingProxyType(
        {
            **dict.fromkeys(("audio", "function_call", "prompt_embeds", "structural_tag", "web_search_options"), ()),
            **dict.fromkeys(("kv_transfer_params", "repetition_detection", "thinking_token_budget"), ()),
            **dict.fromkeys(("functions", "logits_processors", "logprob_token_ids"), ([],)),
            **dict.fromkeys(("media_io_kwargs", "vllm_xargs"), ({},)),
            **dict.fromkeys(("return_assistant_tokens_mask", "return_prompt_text", "return_token_offsets"), (False,)),
            "modalities": (["text"],),
            "priority": (0,),
            "spaces_between_special_tokens": (True, False),  # tokenizers in Rust add none either way
            "suffix": ("",),
        }
    ),
)

SAMPLING = Unimplemented(
    "SamplingParams",
    RequestError,
    frozenset(),
    MappingProxyType(
        {
            "detokenize": (True,),
            "logits_processors": ([],),
            "spaces_between_special_tokens": (True,),
            "truncate_prompt_tokens": (),
        }
    ),
)

CALL = Unimplemented(
    "LLM",
    RequestError,
    frozenset({"concurrency_limit", "priority"}),
    MappingProxyType(
        {
            "lora_request": (),
            "mm_processor_kwargs": ({},),
            "tokenization_kwargs": ({},),
        }
    ),
)
