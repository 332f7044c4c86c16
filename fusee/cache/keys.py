"""A key is a flat dict of readable factors: everything that can change what is stored under it, and no more."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from fusee.errors import CheckpointError
from fusee.program.job import Job

type Key = dict[str, Any]

SOURCE = "fusee's source"
# All that transformers may read for a tokenizer. It looks in config.json for the class and for known faults.
TOKENIZER_FILES = (
    "*token*.json",
    "*processor_config.json",
    "*vocab*",
    "*.model*",
    "*.tiktoken",
    "*.py",
    "additional_chat_templates/*",
    "chat_template*",
    "config.json",
    "merges.txt",
    "tekken.json",
)


def program_key(job: Job) -> Key:
    target = job.target
    key = {
        **{f"config.{name}": value for name, value in job.config.items()},
        "tensor names, shapes and dtypes": digest(job.tensors),
        "dtype": str(job.dtype).removeprefix("torch."),
        "max_model_len": job.max_model_len,
        "max_num_seqs": job.max_sequences,
        "max_num_batched_tokens": job.max_tokens,
        "tensor_parallel_size": job.ranks,
        "language_model_only": not job.takes_media,
        "disable_pass": job.disabled_passes,
        "target": f"sm_{target.architecture}" if target else "cpu",
        **{f"target.{name}": value for name, value in (vars(target) if target else {}).items()},
        **(_file_digests(job.remote_code, ["*.py"]) if job.remote_code else {}),
        **_software("torch", "transformers", *(["triton"] if target else [])),
    }
    return dict(json.loads(json.dumps(key)))  # as it will be read back


def tokenizer_key(folder: Path, kind: str, trust_remote_code: bool) -> Key:
    files = _file_digests(folder, [each for each in TOKENIZER_FILES if trust_remote_code or each != "*.py"])
    return files | {"kind": kind} | _software("transformers", "tokenizers")


def digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def differences(old: Key, new: Key) -> dict[str, str]:
    """For each factor that differs, its two values."""
    shown = [{name: json.dumps(value, sort_keys=True) for name, value in key.items()} for key in (old, new)]
    pairs = {name: [side.get(name, "absent") for side in shown] for name in sorted({*old, *new})}
    return {name: f"{name} ({before:.80} -> {after:.80})" for name, (before, after) in pairs.items() if before != after}


@functools.cache
def source_digest(package: Path = Path(__file__).parents[1]) -> str:
    return digest(_file_digests(package, ["**/*.py"]))


def _software(*libraries: str) -> Key:
    """A version's local part, such as torch's +cpu and +cu130, changes nothing that is stored."""
    versions = {f"library {name}": metadata.version(name).partition("+")[0] for name in libraries}
    return {SOURCE: source_digest(), **versions}


def _file_digests(folder: Path, patterns: Iterable[str]) -> Key:
    digests = {}
    for path in {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}:
        try:
            digests[f"file {path.relative_to(folder)}"] = hashlib.sha256(path.read_bytes()).hexdigest()[:32]
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    return digests
