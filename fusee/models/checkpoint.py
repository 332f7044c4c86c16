"""Find a checkpoint, on disk or on the hub, and read its config and tensor headers."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from fusee.config import MISTRAL, PLAIN, PROCESSOR, TEKKEN, Settings
from fusee.errors import CheckpointError, SettingsError, summary
from fusee.models import mistral_layout
from fusee.models.families import modality_of
from fusee.program.job import TensorHeader

WEIGHTS, GENERATION = "model.safetensors", "generation_config.json"
SAMPLING_DEFAULTS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"
ROPE, NOT_SCALING = ("rope_scaling", "rope_parameters"), ("rope_theta", "partial_rotary_factor")
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
LONGEST_HEADER = 100_000_000  # the safetensors format's own limit, in bytes


class Location(NamedTuple):
    file: Path
    offset: int


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Mapping[str, Any]
    headers: Mapping[str, TensorHeader]
    locations: Mapping[str, Location]  # by tensor
    generation: Mapping[str, Any]  # generation_config.json
    tokenizer_folder: Path
    tokenizer_kind: str = PLAIN

    @property
    def end_tokens(self) -> frozenset[int]:
        sources = self.config, self.generation or self.config.get("text_config") or {}
        ends = [source.get("eos_token_id") for source in sources]
        tokens = [token for end in ends for token in (end if isinstance(end, list) else [end])]
        return frozenset(each for each in tokens if isinstance(each, int))

    def sampling_defaults(self, settings: Settings) -> dict[str, Any]:
        """Under the names of `SamplingParams`."""
        source, overrides = settings.generation_config, settings.override_generation_config or {}
        if unknown := [name for name in overrides if name not in SAMPLING_DEFAULTS]:
            raise SettingsError(f"override_generation_config has {unknown[0]!r}. It may set {SAMPLING_DEFAULTS}.")
        own = self.generation if source == "auto" else {} if source == "vllm" else _read_json(Path(source, GENERATION))
        given = {**own, **overrides}
        return {name.replace("_new", ""): given[name] for name in SAMPLING_DEFAULTS if given.get(name) is not None}


def open_checkpoint(settings: Settings, headers_only: bool = False) -> Checkpoint:
    """With `headers_only`, weights are not downloaded, and a weights file may end after its header."""
    folder = Path(settings.model).expanduser()
    if not settings.model or folder.is_file():
        raise CheckpointError(f"The model must be a hub name or a checkpoint's folder, not {settings.model!r}.")
    headers: dict[str, TensorHeader] = {}
    if not folder.is_dir():
        folder, headers = _from_hub(settings, headers_only)
    is_mistrals, locations = _is_in_mistrals_layout(folder, settings), {}
    config = (
        mistral_layout.config_of(_read_json(folder / mistral_layout.PARAMETERS)) if is_mistrals else _config(folder)
    )
    for file in () if headers else _weight_files(folder, settings):
        for name, (header, location) in _read_headers(folder / file, headers_only).items():
            headers[name], locations[name] = header, location
    if is_mistrals:
        headers, locations = mistral_layout.renamed_headers(headers, config), mistral_layout.renamed(locations)
    generation = _read_json(folder / GENERATION) if (folder / GENERATION).exists() else {}
    config, texts = _overridden(config, settings.hf_overrides or {}), _tokenizer_folder(settings, folder)
    kind = PROCESSOR if modality_of(config) and any(texts.glob("*processor_config.json")) else PLAIN
    suits_tekken = (texts / TEKKEN).exists() and (is_mistrals or not (texts / "tokenizer.json").exists())
    if settings.tokenizer_mode == "mistral" or (settings.tokenizer_mode != "hf" and suits_tekken):
        kind = MISTRAL
    return Checkpoint(folder, config, headers, locations, generation, texts, kind)


def _is_in_mistrals_layout(folder: Path, settings: Settings) -> bool:
    """A repository may hold both layouts, and then Hugging Face's is the default."""
    has_no_other = (folder / mistral_layout.PARAMETERS).exists() and not (folder / "config.json").exists()
    return "mistral" in (settings.config_format, settings.load_format) or has_no_other


def _config(folder: Path) -> dict[str, Any]:
    config = _read_json(folder / "config.json")
    for method, name in (("gptq", "quantize_config.json"), ("awq", "quant_config.json")):  # older checkpoints
        if not config.get("quantization_config") and (folder / name).exists():
            config["quantization_config"] = {"quant_method": method} | _read_json(folder / name)
    return config


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rope has two spellings, and an override in either must replace the checkpoint's in either."""
    result = {**config, **overrides}
    for name, value in overrides.items():
        if name.endswith("_config") and isinstance(value, Mapping) and isinstance(config.get(name), Mapping):
            result[name] = _overridden(config[name], value)
    if overrides.keys() & {*ROPE, "rope_theta"}:
        old, new = (
            next((each[name] for name in ROPE if each.get(name)), dict[str, Any]()) for each in (config, overrides)
        )
        if not isinstance(new, Mapping):
            raise SettingsError(f"rope_scaling and rope_parameters in hf_overrides must be dicts, not {new!r}.")
        kept = {name: each for name, each in old.items() if name in NOT_SCALING or not overrides.keys() & ROPE}
        rope = kept | {name: overrides[name] for name in NOT_SCALING if name in overrides} | dict(new)
        result = {name: each for name, each in result.items() if name not in ROPE} | {"rope_parameters": rope}
    return result


def _tokenizer_folder(settings: Settings, own: Path) -> Path:
    name = str(settings.tokenizer or settings.model)
    if name == settings.model and not settings.tokenizer_revision:
        return own
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    from fusee.models import hub

    source = dataclasses.replace(settings, model=name, revision=settings.tokenizer_revision)
    return hub.download(source, _small_files(settings))


def _small_files(settings: Settings) -> list[str]:
    return [*SMALL_FILES, *(["*.py"] if settings.trust_remote_code else [])]


def _from_hub(settings: Settings, headers_only: bool) -> tuple[Path, dict[str, TensorHeader]]:
    """The local folder, and the headers of the weights if those were left on the hub."""
    from fusee.models import hub

    # The index comes first, since a repository may hold the same weights in several layouts.
    folder = hub.download(settings, patterns := _small_files(settings))
    single, index = _weight_names(folder, settings)
    files = _weight_files(folder, settings) if (folder / index).exists() else [single]
    if all((folder / file).exists() for file in files):
        return folder, {}
    if not headers_only:
        return hub.download(settings, [*patterns, *files]), {}
    return folder, {name: header for file in files for name, header in hub.remote_headers(settings, file).items()}


def _weight_names(folder: Path, settings: Settings) -> tuple[str, str]:
    """Of the one file, and of the index that lists several."""
    single = mistral_layout.WEIGHTS if _is_in_mistrals_layout(folder, settings) else WEIGHTS
    return single, f"{single}.index.json"


def _weight_files(folder: Path, settings: Settings) -> list[str]:
    single, index = _weight_names(folder, settings)
    if (folder / single).exists():
        return [single]
    if (folder / index).exists():
        files = _read_json(folder / index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError(f"{folder / index} has no weight_map from tensors to files.")
        return sorted(set(files.values()))
    if any(folder.glob("pytorch_model*")) or any(folder.glob("*.pt")) or any(folder.glob("*.pth")):
        raise CheckpointError(
            f"{folder} has only pickled weights, which fusee does not load because they can run code. "
            "If you trust them, convert them to safetensors with transformers' from_pretrained and save_pretrained."
        )
    raise CheckpointError(
        f"{folder} has neither {single} nor {index}. fusee reads safetensors only, and never pickled weights."
    )


def _read_headers(path: Path, headers_only: bool) -> dict[str, tuple[TensorHeader, Location]]:
    if not path.is_file():
        raise CheckpointError(f"The weights file {path} is missing.")
    try:
        if not headers_only:
            with safe_open(path, "numpy"):  # checks the header against the file, but does not give offsets
                pass
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length if length <= LONGEST_HEADER else 0))
        return {
            name: (
                TensorHeader(tuple(each["shape"]), each["dtype"]),
                Location(path, 8 + length + each["data_offsets"][0]),
            )
            for name, each in entries.items()
            if name != "__metadata__"
        }
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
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
