import logging
import os
import signal
import stat
import subprocess
import sys

import pytest

from fusee.cache.store import PROGRAM, Store
from fusee.cli import main

FILES = {"program.json": b"[1, 2]", "kernel_0.cubin": bytes(range(200))}
KEY = {"dtype": "float16", "config.eps": 1e-5}

pytestmark = pytest.mark.usefixtures("empty_cache")


def fetch(key=KEY):
    """Whether the entry had to be made."""
    made = []
    entry = Store().fetch(PROGRAM, key, "a model", lambda: made.append(1) or FILES)
    assert entry.files == FILES
    return bool(made)


def warnings(caplog):
    found = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    caplog.clear()
    return found


def test_an_entry_is_made_once_privately_and_a_miss_names_the_factor(empty_cache, caplog):
    assert [fetch(), fetch(), fetch(KEY | {"config.eps": 1e-6}), fetch()] == [True, False, True, False]
    assert "differs in config.eps (1e-05 -> 1e-06)." in caplog.text and not warnings(caplog)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (empty_cache, empty_cache / PROGRAM)} == {0o700}


def test_any_damage_to_any_file_costs_one_rebuild(caplog):
    fetch()
    for path in sorted(Store().entries()[0].iterdir()):
        sound = path.read_bytes()
        flips = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(len(sound))]
        for damaged in (None, b"", sound[:-1], sound + b"\n", *flips):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            assert [fetch(), fetch()] == [True, False] and len(warnings(caplog)) == 1, (path.name, damaged)


def test_an_entry_of_another_format_version_is_a_quiet_miss(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("fusee.cache.entry.FORMAT_VERSION", 7)
        fetch()
    assert [fetch(), fetch()] == [True, False] and "format version 7" in caplog.text and not warnings(caplog)


def test_a_cache_that_cannot_be_written_costs_one_warning(empty_cache, caplog, monkeypatch):
    fetch()

    def refuse(*_, **__):  # modes do not stop root, so this stands in for a read-only file system
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("pathlib.Path.mkdir", refuse)
    assert not fetch() and not warnings(caplog)
    store = Store()
    for dtype in ("bfloat16", "float32"):
        assert store.fetch(PROGRAM, {"dtype": dtype}, "", lambda: FILES).files == FILES
    (warning,) = warnings(caplog)
    assert "Read-only" in warning


def test_a_folder_that_others_can_write_is_not_trusted(empty_cache, caplog):
    fetch()
    (empty_cache / PROGRAM).chmod(0o777)
    assert fetch() and "other users can write" in warnings(caplog)[0]


def test_a_kill_in_the_middle_of_a_write_leaves_nothing_to_trip_over(empty_cache, caplog):
    script = f"""
import os, pathlib
from fusee.cache.store import Store
write = pathlib.Path.write_bytes
pathlib.Path.write_bytes = lambda path, content: (write(path, content[:3]), os.kill(os.getpid(), 9))
Store().fetch("program", {KEY}, "", lambda: {FILES})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert list(empty_cache.glob("*/*.partial/*")) and not Store().entries()
    assert [fetch(), fetch()] == [True, False] and not warnings(caplog) and not list(empty_cache.glob("*/*.partial"))


def test_list_verify_and_clear(empty_cache, capsys):
    fetch(), fetch({"dtype": "float32"})
    (empty_cache / PROGRAM / "notes.txt").write_text("mine")
    assert main(["cache", "list"]) == main(["cache", "verify"]) == 0
    shown = capsys.readouterr().out
    assert "'a model' float16" in shown and "All 2 entries are sound." in shown
    os.truncate(Store().entries()[0] / "kernel_0.cubin", 5)
    assert main(["cache", "verify"]) == 1 and "kernel_0.cubin fails its checksum" in capsys.readouterr().err
    assert main(["cache", "clear"]) == 0 and "Removed 2" in capsys.readouterr().out
    assert not Store().entries() and (empty_cache / PROGRAM / "notes.txt").exists()
