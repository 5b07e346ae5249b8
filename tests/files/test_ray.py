"""`--ray`. The cases that need a cluster are in on_ray*.py, and run in a namespace."""

import subprocess
import sys
from pathlib import Path

import pytest

from ggmlq import quantize_file
from testkit.peers import UnavailableError
from testkit.ray_cluster import isolated
from testkit.support import refused, warned


def test_slips_are_explained(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with refused("`ray` extra"):
        quantize_file(model, "out.gguf", "q8_0", ray="auto")
    for address in ("", "head", "head:99999", "http://head:8265", True):
        with refused("HOST:PORT"):
            quantize_file(model, "out.gguf", "q8_0", ray=address)
    with refused("'pack' or 'spread'"):
        quantize_file(model, "out.gguf", "q8_0", ray="auto", placement="tight")
    assert warned(quantize_file(model, "out.gguf", "q8_0", placement="pack"), "does nothing")


@pytest.mark.peer
@pytest.mark.parametrize("name", ["on_ray.py", "on_ray_head.py"])
def test_on_a_cluster(name, tmp_path):
    cases = Path(__file__).with_name(name)
    flags = ["-x", "-p", "no:cacheprovider", "-o", "addopts=", "--basetemp", tmp_path / "cases"]
    try:
        command = isolated("env", "PYTEST_ADDOPTS=", sys.executable, "-m", "pytest", cases, *flags)
    except UnavailableError as reason:  # nothing can be installed to mend that
        pytest.skip(str(reason))
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
