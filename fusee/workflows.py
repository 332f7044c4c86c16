"""The commands that work on compiled programs without serving: compile, dump, and the cache's upkeep."""

import datetime
from pathlib import Path

from fusee.cache.artifact import REPORT, check_destination, write_artifact
from fusee.cache.entry import check_replaceable, read_entry, read_manifest, write_folder
from fusee.cache.keys import SOURCE, source_digest
from fusee.cache.store import Store
from fusee.collector import collector_paused
from fusee.config import Settings
from fusee.errors import ArtifactError, SettingsError
from fusee.models.checkpoint import open_checkpoint
from fusee.models.jobs import make_job, require_one_rank
from fusee.program.targets import named_target, require_gpu
from fusee.startup import fetch_program, fetch_tokenizer


def compile_model(settings: Settings, output: Path | None, target_name: str | None, tune: bool) -> str:
    """Compile into the cache, and into `output` if given. Returns the report."""
    target = named_target(target_name)
    if tune:
        require_one_rank(settings, "--tune")
        card = require_gpu("--tune")
        if target is None or target.architecture != card.architecture:
            raise SettingsError(f"--tune measures on this GPU, an sm_{card.architecture}, so leave out --target.")
        target = card
    if output:
        check_destination(output)
    with collector_paused():
        checkpoint, store = open_checkpoint(settings, headers_only=True), Store()
        tokenizer = fetch_tokenizer(store, checkpoint, settings)
        program = fetch_program(store, make_job(checkpoint, settings, target), settings, tune, progress=True)
    if output:
        write_artifact(output, program, tokenizer)
    return program.files[REPORT].decode() + (f"{'Artifact':<12}{output}\n" if output else "")


def dump_model(settings: Settings, output: Path, target_name: str | None) -> None:
    from fusee.compiler.dump.files import dump_files, own_files

    check_replaceable(output, own_files(output))
    job = make_job(open_checkpoint(settings, headers_only=True), settings, named_target(target_name))
    files = {name: text.encode(errors="replace") for name, text in dump_files(job, settings.model).items()}
    write_folder(output, files, own_files(output))


def list_cache() -> list[str]:
    store = Store()
    lines = [f"{len(store.entries())} entries in {store.root}"]
    for folder in store.entries():
        try:
            manifest, facts = read_manifest(folder), [path.stat() for path in folder.iterdir()]
        except OSError as error:
            lines.append(f"{_name(folder)}  unreadable: {error}")
            continue
        key, made = manifest["key"], datetime.datetime.fromtimestamp(max(each.st_mtime for each in facts))
        notes = [key.get("target"), key.get("dtype"), key.get(SOURCE) != source_digest() and "(another release)"]
        size = sum(each.st_size for each in facts) / 2**20
        described = " ".join([repr(manifest["model"]), *(str(note) for note in notes if note)])
        lines.append(f"{_name(folder)}  {size:7.1f} MiB  {made:%Y-%m-%d %H:%M}  {described}")
    return lines


def verify_cache() -> str:
    entries, faults = Store().entries(), []
    for folder in entries:
        try:
            read_entry(folder)
        except ArtifactError as error:
            faults.append(f"\n{_name(folder)}  {error}")
    if faults:
        raise ArtifactError(f"{len(faults)} of {len(entries)} entries will be rebuilt when used:{''.join(faults)}")
    return f"All {len(entries)} entries are sound."


def _name(folder: Path) -> str:
    return f"{folder.parent.name:<9} {folder.name}"
