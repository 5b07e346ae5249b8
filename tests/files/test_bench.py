"""`ggmlq bench`, on few weights. No speed is asserted."""

import json
import sys
from types import ModuleType

import pytest

from ggmlq import QType
from ggmlq.benchmarking import peers, quick, timing
from ggmlq.kernels.cpu import backend


@pytest.fixture(autouse=True)
def _little_work(monkeypatch):
    for name, value in {"ROWS": 1024, "COLUMNS": 256, "ROUNDS": 1}.items():
        monkeypatch.setattr(quick, name, value)


def test_it_needs_no_peer(cli, monkeypatch):
    for module in (peers, timing):
        monkeypatch.setattr(module, "installed_ggml", lambda: None)
    for name in ("gguf", "libgguf"):  # as when the current folder has folders of these names
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    status, out, _ = cli("bench")
    assert status == 0 and backend().name in out and quick.cpu_name() in out
    assert "vs NumPy" in out and "vs ggml" not in out and "To compare with ggml" in out
    assert all(out.count(f"\n{name}") == 2 for name in quick.TYPES)


@pytest.mark.peer
def test_ggml_does_the_same_work(cli, monkeypatch):
    monkeypatch.setattr(quick, "TYPES", ["Q4_0", "Q4_K", "IQ3_S"])
    report = json.loads(cli("bench --json").out)
    formula, *searched = report["types"]
    assert report["backend"] == backend().name
    assert formula["encoding"].keys() >= {"ggmlq", "ggml", "gguf", "reference"}
    assert formula["decoding"].keys() == {"ggmlq", "ggml", "gguf", "reference"}
    assert formula["relative_rmse"]["ggmlq"] == formula["relative_rmse"]["ggml"] > 0.05
    for row in searched:
        assert 0.5 < row["relative_rmse"]["ggmlq"] / row["relative_rmse"]["ggml"] < 1


@pytest.mark.peer
def test_the_extra_brings_a_ggml(monkeypatch, tmp_path):
    monkeypatch.setenv("GGMLQ_LLAMA_CPP", str(tmp_path))
    assert peers.installed_ggml.__wrapped__().decodes(QType.Q4_K)
