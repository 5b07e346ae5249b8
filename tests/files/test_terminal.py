"""Standard streams that are closed or redirected."""

import subprocess
from pathlib import Path

import pytest

from ggmlq import quantize_file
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
