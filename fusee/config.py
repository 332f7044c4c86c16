"""The engine's settings, under vLLM's names where it has them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from types import MappingProxyType
from typing import Any

from fusee.errors import SettingsError, check_integer

DTYPES = MappingProxyType(
    {
        "auto": "auto",
        "bfloat16": "bfloat16",
        "float16": "float16",
        "half": "float16",
        "float32": "float32",
        "float": "float32",
    }
)
MOST_SEQUENCES, MOST_RANKS = 16384, 16
MOST_STEP_SECONDS = 2_000_000  # poll takes its milliseconds in 31 bits
MOST_ITEMS = 999  # in a prompt, as in vLLM
# Where a tokenizer and its template come from: transformers' tokenizer; its processor; or tekken.json.
PLAIN, PROCESSOR, MISTRAL, TEKKEN = "plain", "processor", "mistral", "tekken.json"
CONTENT_FORMATS = "auto", "string", "openai"  # how a chat template gets a message: as text, or as a list of parts
QUANTIZATIONS = "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors"
SWITCHES = (
    "disable_custom_all_reduce",
    "enable_prefix_caching",
    "enforce_eager",
    "language_model_only",
    "trust_remote_code",
)
CHOICES = MappingProxyType(
    {
        "tokenizer_mode": ("auto", "hf", "mistral"),
        "config_format": ("auto", "hf", "mistral"),
        "load_format": ("auto", "safetensors", "mistral"),
    }
)


@dataclass(frozen=True)
class Settings:
    """None leaves a setting to the model and the device. docs/usage.md describes each."""

    model: str
    dtype: str = "auto"
    max_model_len: int | None = None
    tensor_parallel_size: int | None = None
    device_ids: Sequence[int] | None = None
    disable_custom_all_reduce: bool | None = False
    step_timeout: int | None = None
    quantization: str | None = None
    hf_overrides: Mapping[str, Any] | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool | None = True
    enforce_eager: bool | None = False
    seed: int | None = None
    revision: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    tokenizer_revision: str | None = None
    tokenizer_mode: str | None = "auto"
    config_format: str | None = "auto"
    load_format: str | None = "auto"
    download_dir: str | None = None
    trust_remote_code: bool = False
    max_logprobs: int = 20
    logprobs_mode: str = "raw_logprobs"
    generation_config: str | os.PathLike[str] = "auto"
    override_generation_config: Mapping[str, Any] | None = None
    artifact: str | os.PathLike[str] | None = None
    disable_pass: Sequence[str] = ()
    limit_mm_per_prompt: Mapping[str, Any] | None = None
    language_model_only: bool | None = False
    mm_processor_kwargs: Mapping[str, Any] | None = None
    allowed_media_domains: Sequence[str] | None = None
    allowed_local_media_path: str | os.PathLike[str] | None = None

    def step_seconds(self, on_gpu: bool) -> int:
        """After which a step counts as hung."""
        return min(self.step_timeout or (60 if on_gpu else 1800), MOST_STEP_SECONDS)

    def most_items(self, modality: str) -> Any:
        limit = (self.limit_mm_per_prompt or {}).get(modality, MOST_ITEMS)
        return (
            0 if self.language_model_only else limit.get("count", MOST_ITEMS) if isinstance(limit, Mapping) else limit
        )

    def __post_init__(self) -> None:
        dtype = DTYPES.get(str(self.dtype).removeprefix("torch."))
        if dtype is None:
            raise SettingsError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")
        object.__setattr__(self, "dtype", dtype)
        for name, least, most in (
            ("max_model_len", 2, None),
            ("tensor_parallel_size", 1, MOST_RANKS),
            ("max_num_seqs", 1, MOST_SEQUENCES),
            ("max_num_batched_tokens", 1, None),
            ("kv_cache_memory_bytes", 1, None),
            ("step_timeout", 1, None),
            ("seed", -(2**63), 2**64 - 1),
        ):
            if getattr(self, name) is not None:
                check_integer(SettingsError, name, getattr(self, name), least, most)
                object.__setattr__(self, name, int(getattr(self, name)))
        for name in ("disable_pass", "allowed_media_domains"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, (getattr(self, name),))
        check_integer(SettingsError, "max_logprobs", self.max_logprobs, -1)
        for name in SWITCHES:
            if getattr(self, name) not in (True, False, None):  # the string "false" would count as true
                raise SettingsError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        share = self.gpu_memory_utilization
        if not isinstance(share, Real) or not 0 < share <= 1:
            raise SettingsError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}.")
        source = self.generation_config
        if source not in ("auto", "vllm") and not (isinstance(source, str | os.PathLike) and os.path.isdir(source)):
            raise SettingsError(f"generation_config must be auto, vllm or a folder, not {source!r}.")
        for name in ("hf_overrides", "override_generation_config", "limit_mm_per_prompt", "mm_processor_kwargs"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise SettingsError(f"{name} must be a dict, not {getattr(self, name)!r}.")
        for modality in self.limit_mm_per_prompt or ():
            check_integer(SettingsError, f"limit_mm_per_prompt[{modality!r}]", self.most_items(modality), 0)
        if (folder := self.allowed_local_media_path) and not os.path.isdir(os.path.expanduser(str(folder))):
            raise SettingsError(f"allowed_local_media_path must be a folder, and {str(folder)!r} is none.")
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise SettingsError(f"fusee does not support {name}={getattr(self, name)!r}, only {choices}.")
        if self.quantization not in (None, *QUANTIZATIONS):
            raise SettingsError(f"fusee does not support quantization={self.quantization!r}, only {QUANTIZATIONS}.")
        for device in self.device_ids or ():
            check_integer(SettingsError, "Each of device_ids", device, 0)
        if self.logprobs_mode not in ("raw_logprobs", "raw_logits"):
            raise SettingsError(f"logprobs_mode must be raw_logprobs or raw_logits, not {self.logprobs_mode!r}.")
