"""From a checkpoint and the settings to the compiler's job."""

from collections import Counter

import torch

from fusee.config import Settings
from fusee.errors import SettingsError
from fusee.kernels.instructions import Target
from fusee.models.checkpoint import Checkpoint
from fusee.models.families import modality_of
from fusee.models.quantization import check_method
from fusee.program.job import STORED_DTYPES, Job

MOST_STEP_TOKENS = 65536  # keeps grids and 32-bit offsets in range; a longer prompt just takes more steps
# Fine-tunes differ in these. The compiler sees only their defaults, so none may be a number that models compute with,
# as some do with initializer_range.
IRRELEVANT_FIELDS = frozenset(
    {"_name_or_path", "bos_token_id", "dtype", "eos_token_id", "torch_dtype", "transformers_version", "use_cache"}
)


def make_job(checkpoint: Checkpoint, settings: Settings, target: Target | None, peers: bool = True) -> Job:
    """`peers` says whether the ranks' GPUs can reach each other's memory."""
    check_method(checkpoint.config, settings.quantization)
    ranks, modality = settings.tensor_parallel_size or 1, modality_of(checkpoint.config)
    indirect = ranks > 1 and (settings.disable_custom_all_reduce or not peers)
    sequences = settings.max_num_seqs or (256 if target else 64)
    tokens = min(settings.max_num_batched_tokens or max(sequences, 8192 if target else 2048), MOST_STEP_TOKENS)
    return Job(
        config={name: value for name, value in checkpoint.config.items() if name not in IRRELEVANT_FIELDS},
        tensors=checkpoint.headers,
        dtype=_own_dtype(checkpoint, target) if settings.dtype == "auto" else getattr(torch, settings.dtype),
        max_model_len=settings.max_model_len,
        max_sequences=min(sequences, tokens),
        max_tokens=tokens,
        target=target,
        disabled_passes=tuple(sorted({*settings.disable_pass, *["direct_collectives"] * bool(indirect)})),
        remote_code=checkpoint.folder if settings.trust_remote_code and "auto_map" in checkpoint.config else None,
        ranks=ranks,
        takes_media=not modality or settings.most_items(modality) > 0,
    )


def require_one_rank(settings: Settings, purpose: str) -> None:
    if (settings.tensor_parallel_size or 1) > 1:
        raise SettingsError(f"{purpose} times one GPU alone, so it cannot be used with --tensor-parallel-size.")


def _own_dtype(checkpoint: Checkpoint, target: Target | None) -> torch.dtype:
    """The config's dtype, else that of most tensors. A GPU takes bfloat16 for float32, as in vLLM."""
    counts = Counter(header.dtype for header in checkpoint.headers.values())
    commonest = STORED_DTYPES[max(STORED_DTYPES, key=counts.__getitem__)]
    declared = f"torch.{checkpoint.config.get('dtype') or checkpoint.config.get('torch_dtype')}"
    dtype = next((each for each in STORED_DTYPES.values() if str(each) == declared), commonest)
    return torch.bfloat16 if dtype == torch.float32 and target else dtype
