"""Each test here runs in an empty folder of its own."""

import os
from pathlib import Path
from typing import NamedTuple

import pytest

import ggmlq
from ggmlq.cli import main
from testkit import builders


class Finished(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(ggmlq.__file__).parents[1]), prepend=os.pathsep)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. A string is split at spaces; a path is one argument."""

    def run(*parts):
        capsys.readouterr()  # drop what came before, such as a download's progress
        words = [w for part in parts for w in (part.split() if isinstance(part, str) else [part])]
        try:
            status = main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return Finished(status, *capsys.readouterr())

    return run


@pytest.fixture
def tensors():
    """Those of in.gguf, a small model of four layers."""
    tensors, metadata = builders.transformer(layers=4)
    builders.write_gguf("in.gguf", tensors, metadata)
    return tensors


@pytest.fixture
def model(tensors):
    return "in.gguf"


@pytest.fixture
def imatrix(tensors):
    return builders.write_imatrix("in.imatrix", builders.importances(tensors))
