"""Standard streams that are closed or redirected."""

import itertools
import subprocess
from pathlib import Path

import pytest

from ggmlq import quantize_file
from ggmlq.cli import terminal
from ggmlq.remarks import advance, announce
from testkit.builders import transformer, write_gguf
from testkit.support import COMMAND, contents, needs_posix


def shell(line):
    command = ["sh", "-c", f'"$@" {line}', "sh", *COMMAND]
    return subprocess.run(command, capture_output=True, text=True)


@needs_posix
@pytest.mark.parametrize("streams", [">&-", "2>&-", "<&- >&- 2>&-", "--json | true", "2>&1 | true"])
def test_closed_streams(streams):
    write_gguf("in.gguf", *transformer(layers=40, width=32, rows=2))
    quantize_file("in.gguf", "expected.gguf", "q4_k")
    done = shell(f"quantize in.gguf out.gguf q4_k {streams}")
    assert done.returncode == 0 and "Traceback" not in done.stderr and "ignored" not in done.stderr
    assert ("Fallback" in done.stderr) == ("2>" not in streams)
    assert contents(".")["out.gguf"] == contents(".")["expected.gguf"]


@needs_posix
def test_standard_output_as_a_file_keeps_its_earlier_lines(model):
    Path("log").write_text("earlier\n")
    assert shell("quantize in.gguf q4_0 --dry-run --save-recipe /dev/stdout >> log").stderr == ""
    text = Path("log").read_text()
    assert text.startswith("earlier\nversion = 1\n") and "Would write" in text
    assert shell("quantize in.gguf /dev/stdout q4_0 >> log").returncode == 1
    assert Path("log").read_text() == text


@pytest.mark.parametrize("quiet", [False, True])
def test_a_log_gets_a_line_for_each_stage_and_minute(quiet, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "monotonic", itertools.count(step=25).__next__)
    with terminal.progress_bars(quiet):
        announce("It takes an hour.")
        for done in range(8):
            advance("calibrating", done, 10)
        for _ in range(8):
            advance("waiting", 0, 1)
    announce("Nobody listens.")
    lines = ["note: It takes an hour.", "calibrating", "calibrating: 30%", "calibrating: 60%"]
    expected = [] if quiet else [f"ggmlq: {line}" for line in [*lines, "waiting"]]
    assert capsys.readouterr().err.splitlines() == expected


@pytest.mark.parametrize("seconds", [0, 6])
def test_a_command_that_may_be_quick_logs_only_when_it_is_not(seconds, model, cli, monkeypatch):
    monkeypatch.setattr(terminal, "monotonic", itertools.count(step=seconds).__next__)
    assert ("ggmlq: planning" in cli("quantize in.gguf out.gguf 6bpw").err) == bool(seconds)
    assert ("ggmlq: comparing" in cli("compare in.gguf out.gguf").err) == bool(seconds)
