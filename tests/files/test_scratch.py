"""Locks, temporary files and scratch folders."""

import errno
import os
import tempfile
from pathlib import Path

import pytest

from ggmlq.errors import ExistsError, NoSpaceError
from ggmlq.files.output_file import FileLayout, save_bytes, writing
from ggmlq.files.scratch import KeptFolder, locked, scratch_folder
from testkit.support import contents, needs_posix, refused, run_python

KILLED = """
from ggmlq.files.scratch import scratch_folder
with scratch_folder("tmp") as folder:
    open(os.path.join(folder, "outputs"), "w").close()
    os._exit(9)
"""


def test_a_lock_has_one_holder_and_leaves_no_file():
    with locked("lock"), refused("It is busy"), locked("lock", "It is busy."):
        pass
    assert not os.listdir()


def test_a_killed_runs_scratch_is_removed_and_a_live_ones_is_not():
    os.makedirs("tmp/other")
    with scratch_folder("tmp") as live:
        before = set(os.listdir("tmp"))
        assert run_python(KILLED).returncode == 9
        assert set(os.listdir("tmp")) > before
        with scratch_folder("tmp"):
            pass
        assert set(os.listdir("tmp")) == before and os.path.isdir(live)
    assert os.listdir("tmp") == ["other"]


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    with refused(os.getcwd(), "TMPDIR", error=NoSpaceError), scratch_folder():
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_file_that_appears_while_writing_is_kept():
    layouts = [FileLayout("a", 1), FileLayout("b", 1)]
    with pytest.raises(ExistsError), writing(layouts, force=False):
        Path("b").write_bytes(b"theirs")
    assert contents(".") == {"b": b"theirs"}


@needs_posix
def test_without_locks_a_live_runs_files_stay_and_only_resuming_is_refused(monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    with writing([FileLayout("out", 1)]):
        save_bytes("out", b"second", force=True)
        os.unlink("out")
    assert contents(".") == {"out": b"\0"}
    with refused("cannot be locked", "resume=True"), KeptFolder("out").held():
        pass
