"""Fetch a checkpoint's files from the Hugging Face hub."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from fusee.config import Settings
from fusee.errors import CheckpointError, summary
from fusee.program.job import TensorHeader


def download(settings: Settings, patterns: Sequence[str]) -> Path:
    """Top-level files only. With no network, this finds what was downloaded before."""
    with _explained(settings):
        folder = huggingface_hub.snapshot_download(
            settings.model,
            revision=settings.revision,
            cache_dir=settings.download_dir,
            allow_patterns=list(patterns),
            ignore_patterns="*/*",
        )
    return Path(folder)


def remote_headers(settings: Settings, file: str) -> dict[str, TensorHeader]:
    """Without downloading the weights."""
    with _explained(settings):
        metadata = huggingface_hub.parse_safetensors_file_metadata(settings.model, file, revision=settings.revision)
    return {name: TensorHeader(tuple(tensor.shape), tensor.dtype) for name, tensor in metadata.tensors.items()}


@contextlib.contextmanager
def _explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{settings.model} is gated. Ask for access on its page, and set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{settings.model} has no revision {settings.revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{settings.model!r} is neither a folder nor a model on the hub. For a private model, set HF_TOKEN."
        ) from error
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        raise CheckpointError(
            f"{settings.model!r} is not a folder, and fetching it from the hub failed: {summary(error)}"
        ) from error
