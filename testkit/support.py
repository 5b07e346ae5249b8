"""Ways to look at what ggmlq did."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import ggmlq

COMMAND = [sys.executable, "-m", "ggmlq"]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, links or modes")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@contextmanager
def refused(*words, error=ggmlq.GgmlqError):
    """The message has all these words, and the current folder is left as it was."""
    before = contents(".")
    with pytest.raises(error) as caught:
        yield
    assert [word for word in words if str(word) not in str(caught.value)] == [], caught.value
    assert contents(".") == before


def plan(source, target, **options):
    name = "out.bin" if str(source).endswith(".bin") else "out.gguf"
    return ggmlq.quantize_file(source, name, target, dry_run=True, **options)


def types_in(report_or_model):
    return {tensor.name: tensor.qtype.name for tensor in report_or_model.tensors}


def entry(report, name):
    return next(tensor for tensor in report.tensors if tensor.name == name)


def warned(report, *words):
    return any(all(word in warning for word in words) for warning in report.warnings)


def raw_tensors(path):
    with ggmlq.open_model(path) as model:
        return {tensor.name: tensor.read_raw().tobytes() for tensor in model.tensors}


def float_tensors(path):
    with ggmlq.open_model(path) as model:
        return {tensor.name: tensor.read() for tensor in model.tensors}


def metadata_of(path):
    with ggmlq.open_model(path) as model:
        return dict(model.metadata)


def encoded(values, qtype, **options):
    return ggmlq.quantize_array(values, qtype, **options).tobytes()


def relative_rmse(original, decoded):
    original = original.astype(np.float64)
    return np.linalg.norm(decoded - original) / np.linalg.norm(original)


def run_python(code, *arguments, **options):
    """In a process of its own. `kib("VmHWM")` there gives its peak memory."""
    prelude = (
        "import os, re, sys, ggmlq\n"
        "def kib(key):\n"
        "    return int(re.search(key + r':\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
    )
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
