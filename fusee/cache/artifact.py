"""A movable artifact: a program's entry and its tokenizer's in one folder, with the checks on what it fits."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

from fusee.cache.codec import TABLE, TENSORS, decode
from fusee.cache.entry import MANIFEST, SUMS, Entry, check_replaceable, entry_files, read_entry, write_folder
from fusee.cache.keys import SOURCE, Key, differences
from fusee.config import Settings
from fusee.errors import ArtifactError
from fusee.program.program import Program

REPORT, TOKENIZER_KEY = "report.txt", "tokenizer_key.json"
OWN_FILES = (MANIFEST, SUMS, TABLE, TENSORS, REPORT, "kernel_*.cubin", "tokenizer*.json")
FLAGS = ("dtype", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "revision", "tensor_parallel_size")
DIRECT = "direct_collectives"


class Artifact(NamedTuple):
    program: Program
    tokenizer: Entry


def check_destination(folder: Path) -> None:
    """Names as common as tokenizer.json count as ours only in a folder that shows itself to be an artifact."""
    is_artifact = any((folder / name).exists() for name in (TABLE, TOKENIZER_KEY))
    check_replaceable(folder, OWN_FILES if is_artifact else ())


def write_artifact(folder: Path, program: Entry, tokenizer: Entry) -> None:
    files = {TOKENIZER_KEY: json.dumps(tokenizer.key, sort_keys=True).encode(), **program.files, **tokenizer.files}
    check_destination(folder)
    write_folder(folder, entry_files(program._replace(files=files)), OWN_FILES)


def open_artifact(folder: Path, wanted: Key, settings: Settings) -> Artifact:
    """`wanted` is the key that a start without the artifact would use."""
    remedy = f"Build it with: {_command(folder, settings, wanted)}"
    try:
        entry = read_entry(folder)
    except ArtifactError as error:
        raise ArtifactError(f"Cannot use the artifact {folder}: {error}. {remedy}") from error
    if entry.key.get(SOURCE) != wanted[SOURCE]:
        raise ArtifactError(f"The artifact {folder} was made by another release of fusee. {remedy}")
    program = decode(entry.files)
    built = entry.key | {"max_model_len": program.max_model_len}
    misfits = [text for name, text in differences(built, wanted).items() if _matters(name, built, wanted, settings)]
    if misfits:
        raise ArtifactError(f"The artifact {folder} does not fit (built -> needed): {', '.join(misfits)}. {remedy}")
    return Artifact(program, Entry(json.loads(entry.files[TOKENIZER_KEY]), entry.files, entry.model))


def _matters(factor: str, built: Key, wanted: Key, settings: Settings) -> bool:
    """Libraries only made the program. A setting that was left out is taken from the artifact."""
    if factor == "target.shared_bytes":
        return bool(built["target"] == wanted["target"] and built[factor] > wanted[factor])
    if factor.startswith(("library ", "target.")):
        return False
    if factor == "tensor_parallel_size" or (
        factor == "disable_pass" and DIRECT in {*wanted[factor]} - {*built[factor]}
    ):
        return True  # these are set by the machine
    return factor not in (*FLAGS, "disable_pass") or getattr(settings, factor) not in (None, "auto", (), [])


def _command(folder: Path, settings: Settings, wanted: Key) -> str:
    words = [
        "fusee",
        "compile",
        settings.model,
        "-o",
        str(folder),
        *["--trust-remote-code"] * bool(settings.trust_remote_code),
        *["--language-model-only"] * wanted["language_model_only"],
    ]
    for name in (*FLAGS, "config_format", "load_format", "tokenizer_mode"):
        if getattr(settings, name) not in (None, "auto"):
            words += [f"--{name.replace('_', '-')}", str(getattr(settings, name))]
    if settings.hf_overrides:
        words += ["--hf-overrides", json.dumps(settings.hf_overrides)]
    return shlex.join([*words, *(word for name in wanted["disable_pass"] for word in ("--disable-pass", name))])
