"""A folder of files with a key, a format version and checksums. A cache entry and an artifact are each one."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fusee.cache.keys import Key
from fusee.errors import ArtifactError

FORMAT_VERSION = 1
MANIFEST, SUMS = "manifest.json", "SHA256SUMS"


class Entry(NamedTuple):
    key: Key
    files: Mapping[str, bytes]
    model: str  # what it was first made from, for listings


class OtherVersion(ArtifactError):
    """Sound, but in a format that this release does not read."""


def entry_files(entry: Entry) -> dict[str, bytes]:
    """All that the folder holds, the checksums last."""
    manifest = {"format_version": FORMAT_VERSION, "model": entry.model, "key": entry.key, "files": sorted(entry.files)}
    files = {**entry.files, MANIFEST: json.dumps(manifest, indent=1, sort_keys=True).encode()}
    return files | {SUMS: b"".join(_sum_line(name, files[name]) for name in sorted(files))}


def read_entry(folder: Path) -> Entry:
    """Everything is read once and checked in memory, so a later change on disk cannot reach the result."""
    manifest = read_manifest(folder)
    files = {name: _read(folder, name) for name in sorted([*manifest["files"], MANIFEST])}
    sums, lines = _read(folder, SUMS), {name: _sum_line(name, content) for name, content in files.items()}
    if sums != b"".join(lines.values()):
        wrong = [name for name, line in lines.items() if line not in sums]
        raise ArtifactError(f"{wrong[0] if len(wrong) == 1 else SUMS} fails its checksum")
    del files[MANIFEST]
    return Entry(manifest["key"], files, manifest["model"])


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(content := _read(folder, MANIFEST))
        version = manifest["format_version"]
        if version != FORMAT_VERSION:
            error = OtherVersion if _sum_line(MANIFEST, content) in _read(folder, SUMS) else ArtifactError
            raise error(f"it has format version {version!r}, and this fusee reads version {FORMAT_VERSION}")
        names = [name for name in manifest["files"] if Path(name).name == name and "\0" not in name]
        return {"key": dict(manifest["key"]), "model": str(manifest["model"]), "files": names}
    except (ValueError, LookupError, TypeError) as cause:
        raise ArtifactError(f"{MANIFEST} is damaged") from cause


def check_replaceable(folder: Path, own: Iterable[str]) -> list[Path]:
    """The files in an output folder, all of which must match our own patterns: a user's are never overwritten."""
    if folder.exists() and not folder.is_dir():
        raise ArtifactError(f"{folder} is a file. The output must be a folder.")
    ours = {path for pattern in own for path in folder.glob(pattern)}
    found = [path for path in folder.rglob("*") if not path.is_dir()]
    for path in found:
        if path not in ours:
            raise ArtifactError(
                f"{folder} holds {path.relative_to(folder)}, which fusee did not write. Name a new folder."
            )
    return found


def write_folder(folder: Path, files: Mapping[str, bytes], own: Iterable[str] = ()) -> None:
    """Replace what an earlier run wrote. This works in place, since the folder may be a mount point."""
    try:
        for path in check_replaceable(folder, own):
            path.unlink()
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except ArtifactError:
        raise
    except OSError as error:
        raise ArtifactError(f"Cannot write to {folder}: {error.strerror}.") from error


def _read(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except OSError as error:
        raise ArtifactError(f"cannot read {name}: {error.strerror}") from error


def _sum_line(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n".encode()
