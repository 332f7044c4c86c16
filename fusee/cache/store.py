"""The artifact cache: <root>/<kind>/<digest of the key>/. Whatever goes wrong with it, a start goes on."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fusee.cache.entry import Entry, OtherVersion, entry_files, read_entry, read_manifest, write_folder
from fusee.cache.keys import Key, differences, digest
from fusee.errors import ArtifactError

logger = logging.getLogger(__name__)

PROGRAM, TOKENIZER = KINDS = ("program", "tokenizer")
PARTIAL = ".partial"


class Store:
    def __init__(self) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fusee")
        self.root = Path(os.path.expanduser(os.environ.get("FUSEE_CACHE_DIR") or home))
        self._warned = False

    def fetch(
        self, kind: str, key: Key, model: str, make: Callable[[], Mapping[str, bytes]], afresh: bool = False
    ) -> Entry:
        """The stored entry, or else a new one. Of several processes that miss together, one makes it."""
        folder = self.root / kind / digest(key)
        if not afresh:
            with contextlib.suppress(OSError):
                return self._read(folder, key)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._locked(folder))
            except OSError as error:
                self._cannot_store(error)
                return Entry(key, make(), model)
            if not afresh and (entry := self._read_or_explain(folder, key)):
                return entry
            entry = Entry(key, make(), model)
            try:
                self._write(folder, entry)
            except OSError as error:
                self._cannot_store(error)
            return entry

    def entries(self) -> list[Path]:
        return sorted(path for kind in KINDS for path in (self.root / kind).glob("*") if _is_digest(path.name))

    def clear(self) -> int:
        """Remove what fusee wrote, and nothing else. Returns the number of entries."""
        count = len(self.entries())
        stems = {path.with_suffix("") for kind in KINDS for path in (self.root / kind).glob("*")}
        try:
            for folder in sorted(path for path in stems if _is_digest(path.name)):
                with self._locked(folder):
                    _remove(folder)
                    _remove(folder.with_suffix(PARTIAL))
        except OSError as error:
            raise ArtifactError(f"Cannot clear {self.root}: {error}") from error
        return count

    def _read(self, folder: Path, key: Key) -> Entry:
        _check_private(folder.parent)
        entry = read_entry(folder)
        if differences(entry.key, key):
            raise ArtifactError("it was made for another key")
        return entry

    def _read_or_explain(self, folder: Path, key: Key) -> Entry | None:
        kind = folder.parent.name
        try:
            return self._read(folder, key)
        except OtherVersion as error:
            logger.info("Rebuilding the cached %s: %s.", kind, error)
        except ArtifactError as error:
            if folder.exists():
                logger.warning("Rebuilding the damaged cache entry %s: %s.", folder, error)
            elif kind == PROGRAM:
                logger.info("Compiling. %s", self._reason(folder.parent, key))
        return None

    def _reason(self, shelf: Path, key: Key) -> str:
        changes = []
        for folder in (each for each in self.entries() if each.parent == shelf):
            with contextlib.suppress(ArtifactError):
                changes.append(list(differences(read_manifest(folder)["key"], key).values()))
        if not changes:
            return "The cache holds no program yet."
        nearest = min(changes, key=len)
        more = f", and {len(nearest) - 4} more" if len(nearest) > 4 else ""
        return f"The nearest cached program differs in {', '.join(nearest[:4])}{more}."

    def _write(self, folder: Path, entry: Entry) -> None:
        """Readers see a whole entry or none. The next writer clears away what a killed one left."""
        partial = folder.with_suffix(PARTIAL)
        try:
            _remove(partial)
            partial.mkdir(0o700)
            write_folder(partial, entry_files(entry))
            _remove(folder)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    @contextlib.contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        """The system drops the lock if its holder dies. The empty file stays, as removing it would let two in."""
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        folder.parent.mkdir(0o700, exist_ok=True)
        _check_private(folder.parent)
        with folder.with_suffix(".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info("Waiting for another process that is writing the same %s.", folder.parent.name)
                fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def _cannot_store(self, error: OSError) -> None:
        if not self._warned:
            logger.warning("Cannot use the cache, so each start compiles. Set FUSEE_CACHE_DIR. The cause: %s", error)
        self._warned = True


def _check_private(folder: Path) -> None:
    """An entry holds code for the GPU, so nobody else may be able to plant one."""
    facts = folder.stat()
    if facts.st_uid not in (os.geteuid(), 0) or facts.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}")


def _is_digest(name: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", name) is not None


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
