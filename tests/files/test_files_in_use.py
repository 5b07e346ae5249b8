"""Windows replaces and removes no file that is open. No work may be lost to that."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from ggmlq import quantize_file
from ggmlq.calibration.workspace import Workspace
from ggmlq.errors import InUseError
from ggmlq.files import in_use
from ggmlq.files.scratch import STATE, KeptFolder
from ggmlq.run import resume
from testkit.support import contents, refused

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="only Windows locks open files")


@pytest.fixture
def other_program(monkeypatch):
    """It holds files open until it is closed."""
    monkeypatch.setattr(in_use, "_PAUSES", (0, 0))
    with ExitStack() as program:
        yield program


def hold(program, path):
    program.enter_context(open(path, "rb"))  # noqa: SIM115


def test_an_open_destination_is_refused_before_any_work(model, other_program):
    Path("out.gguf").write_text("older")
    hold(other_program, "out.gguf")
    with refused("out.gguf", "open in another program", error=InUseError):
        quantize_file(model, "out.gguf", "q4_0", force=True, progress=pytest.fail)


def test_a_read_only_destination_is_refused_before_any_work(model, other_program):
    Path("out.gguf").write_text("older")
    os.chmod("out.gguf", 0o444)
    with refused("out.gguf", "protected", error=InUseError):
        quantize_file(model, "out.gguf", "q4_0", force=True, progress=pytest.fail)


def test_a_colon_is_refused(model):
    with refused("colon", "out:q4.gguf"):
        quantize_file(model, "out:q4.gguf", "q4_0")


def test_a_file_that_is_open_for_a_moment_is_replaced(model, other_program, monkeypatch):
    Path("out.gguf").write_text("older")
    monkeypatch.setattr(in_use.time, "sleep", lambda seconds: other_program.close())
    report = quantize_file(
        model, "out.gguf", "q4_0", force=True, progress=lambda *_: hold(other_program, "out.gguf")
    )
    assert sorted(os.listdir()) == [model, "out.gguf"]
    assert os.path.getsize("out.gguf") == report.nbytes


@pytest.mark.parametrize("resuming", [False, True])
@pytest.mark.parametrize(("size", "held"), [(None, 0), ("20K", 0), ("20K", 1), ("20K", -1)])
def test_a_destination_that_is_opened_meanwhile_loses_no_work(
    model, other_program, size, held, resuming
):
    options = {"split_max_size": size, "resume": resuming, "force": True}
    paths = quantize_file(model, "out.gguf", "q4_0", **options).destinations
    new = contents(".")
    for path in paths:
        Path(path).write_text("older")

    def open_it(done, total):
        hold(other_program, paths[held])

    with pytest.raises(InUseError, match="open in another program") as caught:
        quantize_file(model, "out.gguf", "q4_0", progress=open_it, **options)
    assert {Path(path).read_bytes() for path in paths} == {b"older"}
    other_program.close()
    if resuming:
        report = quantize_file(model, "out.gguf", "q4_0", **options)
        assert any("finished 100%" in notice for notice in report.notices)
    else:
        [folder] = Path().glob("finished-*")
        assert folder.name in str(caught.value)
        for path in folder.iterdir():
            path.replace(path.name)
    assert new.items() <= contents(".").items()


def test_an_open_state_does_not_stop_a_run(model, other_program, monkeypatch):
    monkeypatch.setattr(resume, "_SECONDS_BETWEEN_SAVES", 0)
    kept = KeptFolder("out.gguf")

    def open_state(done, total):
        if kept.has_work:
            hold(other_program, kept.file(STATE))

    quantize_file(model, "out.gguf", "q4_0", resume=True, progress=open_state)
    assert kept.has_work
    quantize_file(model, "expected.gguf", "q4_0")
    assert contents(".")["out.gguf"] == contents(".")["expected.gguf"]


def test_an_open_state_keeps_a_calibrations_earlier_work(other_program):
    work = Workspace(".", {})
    work.commit(sums=(first := work.save({"a": [1]})))
    hold(other_program, STATE)
    work.commit(sums=work.save({"a": [2]}))
    later = Workspace(".", {})
    assert later.take_up() is None and later.progress == {"sums": first}
