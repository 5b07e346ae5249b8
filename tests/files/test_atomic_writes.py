"""A destination is complete or untouched, whatever stops the run."""

import errno
import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import quantize_file
from ggmlq.files import output_file
from testkit.builders import (
    legacy_bytes,
    legacy_tensors,
    weights,
    write_gguf,
)
from testkit.support import (
    contents,
    needs_posix,
    refused,
    run_python,
)


@pytest.fixture
def whisper():
    converted, copied = legacy_tensors("whisper", width=256)
    Path("in.bin").write_bytes(legacy_bytes("whisper", converted | copied))
    return "in.bin"


def test_leftovers_go_but_a_live_runs_files_stay(model):
    stale = [".out.gguf.0123456789ab.tmp", ".out-00002-of-00009.gguf.ba9876540001.tmp"]
    others = [".other.gguf.aaaaaaaa0000.tmp", ".out.gguf.mine.tmp"]
    for name in stale + others:
        Path(name).write_text("left")

    def run_again(done, total):
        if done == total:
            quantize_file(model, "out.gguf", "q8_0", split_max_size="10K")

    first = quantize_file(model, "out.gguf", "q4_0", split_max_size="10K", progress=run_again)
    assert sorted(name for name in contents(".") if name.endswith(".tmp")) == others
    assert sum(map(os.path.getsize, first.destinations)) == first.nbytes


def test_a_file_that_is_not_sized_first_has_the_same_bytes(model, whisper, monkeypatch):
    write_gguf("padded.gguf", {"a.weight": np.ones((3, 32), np.float16)})
    for source in (model, whisper, "padded.gguf"):
        quantize_file(source, "sized", "q4_0", force=True)
        with monkeypatch.context() as patch:
            patch.setattr(output_file, "_SIZED_FIRST", False)
            patch.delattr(os, "ftruncate")
            quantize_file(source, "grown", "q4_0", threads=3, force=True)
        assert contents(".")["grown"] == contents(".")["sized"]


def fail_call(monkeypatch, name, number, error):
    """Returns a list that is filled once the call of that number has failed."""
    real, calls, failed = getattr(os, name), itertools.count(), []

    def failing(*arguments):
        is_for_lock = sys._getframe(1).f_globals["__name__"].startswith("filelock")
        if not is_for_lock and next(calls) == number:
            failed.append(arguments)
            raise error
        return real(*arguments)

    monkeypatch.setattr(os, name, failing)
    return failed


@needs_posix
@pytest.mark.parametrize("call", ["open", "ftruncate", "pwrite", "fsync", "link", "replace"])
@pytest.mark.parametrize("older", [True, False], ids=["older files", "no older files"])
@pytest.mark.parametrize(
    "options", [{}, {"split_max_size": 700, "save_recipe": "r.toml"}], ids=["one", "several"]
)
@pytest.mark.parametrize("error", [OSError(errno.EIO, "injected"), KeyboardInterrupt()], ids=repr)
def test_a_failure_at_any_call_leaves_the_old_files_or_the_new(
    monkeypatch, call, older, options, error
):
    write_gguf("in.gguf", {f"{n}.weight": weights(8, 32, seed=n) for n in range(3)})
    quantize_file("in.gguf", "out.gguf", "q8_0", **options)
    new = contents(".")
    outputs = new.keys() - {"in.gguf"}
    for number in itertools.count():
        for name in outputs:
            Path(name).unlink(missing_ok=True)
            if older:
                Path(name).write_text(f"older {name}")
        old = contents(".")
        with monkeypatch.context() as patch:
            failed = fail_call(patch, call, number, error)
            try:
                quantize_file("in.gguf", "out.gguf", "q8_0", threads=1, **options, force=True)
            except OSError as raised:
                assert raised.filename in outputs and contents(".") == old
            except KeyboardInterrupt:
                assert contents(".") in (old, new)
            else:  # only syncing the folder, and linking to an older file, are optional
                assert contents(".") == new
                assert not failed or call == "link" or number >= len(outputs)
        if not failed:
            break
    assert number >= len(outputs) or call == "link"


@needs_posix
def test_shards_come_back_where_there_are_no_hard_links(model, monkeypatch):
    quantize_file(model, "out.gguf", "q4_0", split_max_size="20K")
    fail_call(monkeypatch, "link", 0, OSError(errno.EPERM, "no links"))
    fail_call(monkeypatch, "replace", 2, OSError(errno.EIO, "injected"))
    with refused("injected", error=OSError):
        quantize_file(model, "out.gguf", "iq4_nl", split_max_size="20K", pure=True, force=True)


def test_an_error_in_the_progress_function_stops_the_run(model):
    with refused(error=ZeroDivisionError):
        quantize_file(model, "out.gguf", "q4_0", threads=2, progress=lambda done, _: done and 1 / 0)


SIGNAL_AT_FIFTH_WRITE = """
import itertools, signal
from ggmlq.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal, whoever runs the tests
signal.signal(signal.SIGHUP, signal.SIG_DFL)
write, calls = os.pwrite, itertools.count(1)
def signalling(*arguments):
    if next(calls) == 5:
        os.kill(os.getpid(), int(sys.argv[1]))
    return write(*arguments)
os.pwrite = signalling
sys.exit(main(["quantize", "in.gguf", "out.gguf", "q4_0", "2", "--force"]))
"""


@needs_posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_signals_part_way(model, name):
    Path("out.gguf").write_text("older")
    before, number = contents("."), getattr(signal, name)
    done = run_python(SIGNAL_AT_FIFTH_WRITE, int(number))
    expected = (130, "ggmlq: interrupted\n") if name == "SIGINT" else (-number, "")
    assert (done.returncode, done.stderr) == expected
    assert before.items() <= contents(".").items()
    assert len(contents(".")) == len(before) + 2 * (name == "SIGKILL")  # with its lock
    quantize_file(model, "out.gguf", "q8_0", force=True)
    assert contents(".").keys() == before.keys()


@needs_posix
def test_signal_handlers_are_left_as_they_were(model):
    for handler in (signal.SIG_DFL, lambda *arguments: None):
        original = signal.signal(signal.SIGTERM, handler)
        quantize_file(model, "out.gguf", "q4_0", force=True)
        assert signal.signal(signal.SIGTERM, original) == handler


@pytest.mark.parametrize("threads", [1, 2])
def test_a_source_that_shrinks(model, threads):
    def shrink(done, total):
        os.truncate(model, 50_000)

    with pytest.raises(ggmlq.GgmlqError, match=r"in\.gguf shrank"):
        quantize_file(model, "out.gguf", "q4_0", threads=threads, progress=shrink)
    assert list(contents(".")) == [model]
