"""Find a checkpoint, on disk or on the hub, and read its config and tensor headers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fusee.config import Settings
from fusee.errors import CheckpointError, summary
from fusee.program.job import TensorHeader

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Mapping[str, Any]
    headers: Mapping[str, TensorHeader]
    files: Mapping[str, Path]  # by tensor
    end_tokens: frozenset[int]


def open_checkpoint(settings: Settings) -> Checkpoint:
    folder = Path(settings.model).expanduser()
    if not settings.model or folder.is_file():
        raise CheckpointError(f"The model must be a hub name or a checkpoint's folder, not {settings.model!r}.")
    if not folder.is_dir():
        folder = _download(settings)
    config = _read_json(folder / "config.json")
    headers, files = {}, {}
    for path in (folder / name for name in _weight_files(folder)):
        for name, header in _read_headers(path).items():
            headers[name], files[name] = header, path
    generation = folder / "generation_config.json"
    sources = [config, _read_json(generation)] if generation.exists() else [config]
    ends = [source.get("eos_token_id") for source in sources]
    tokens = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    return Checkpoint(folder, config, headers, files, frozenset(token for token in tokens if isinstance(token, int)))


def _download(settings: Settings) -> Path:
    from huggingface_hub import errors, snapshot_download

    def fetch(patterns: list[str]) -> Path:
        options: dict[str, Any] = {"revision": settings.revision, "cache_dir": settings.download_dir}
        return Path(snapshot_download(settings.model, allow_patterns=patterns, ignore_patterns="*/*", **options))

    try:
        # The index comes first, since a repository may hold the same weights in several layouts.
        folder = fetch([*SMALL_FILES, WEIGHTS, *(["*.py"] if settings.trust_remote_code else [])])
        return folder if (folder / WEIGHTS).exists() else fetch(_weight_files(folder))
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{settings.model} is gated. Ask for access on its page, and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{settings.model} has no revision {settings.revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{settings.model!r} is neither a folder nor a model on the hub. For a private model, set HF_TOKEN."
        ) from error
    except CheckpointError:
        raise
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise CheckpointError(
            f"{settings.model!r} is not a folder, and fetching it from the hub failed: {summary(error)}"
        ) from error


def _weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if (folder / INDEX).exists():
        files = _read_json(folder / INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError(f"{folder / INDEX} has no weight_map from tensors to files.")
        return sorted(set(files.values()))
    if any(folder.glob("pytorch_model*")) or any(folder.glob("*.pt")) or any(folder.glob("*.pth")):
        raise CheckpointError(
            f"{folder} has only pickled weights, which fusee does not load because they can run code. "
            "If you trust them, convert them to safetensors with transformers' from_pretrained and save_pretrained."
        )
    raise CheckpointError(
        f"{folder} has neither {WEIGHTS} nor {INDEX}. fusee reads safetensors only, and never pickled weights."
    )


def _read_headers(path: Path) -> dict[str, TensorHeader]:
    if not path.is_file():
        raise CheckpointError(f"The weights file {path} is missing.")
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: TensorHeader(tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"The weights file {path} is truncated or damaged: {summary(error)}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return content
