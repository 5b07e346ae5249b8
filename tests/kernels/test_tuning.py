"""The tuned constants: replacing them, and finding them again."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ggmlq import QType
from ggmlq.kernels import _kernels
from ggmlq.kernels.feedback import THOROUGH

from .samples import bell


def test_the_tuner_repairs_spoiled_constants():
    command = [sys.executable, "-m", "benchmarks.tune", "Q4_K", "--set", "widths.first=10"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"([\d.]+) times the built-in", done.stdout)[1]) < 1.005


def test_an_effort_that_a_type_lacks_is_refused():
    with pytest.raises(ValueError):
        _kernels.backends()[0].convert(
            bell(1)[0].view(np.uint8),
            QType.F32,
            np.empty(288, np.uint8),
            QType.IQ4_NL,
            None,
            THOROUGH,
        )


def test_constants_beyond_the_kernels_tables_are_refused():
    tuning, out = _kernels.tuning(QType.Q4_K), np.empty(288, np.uint8)
    tuning["efforts"][1]["neighbours"] = 11
    with pytest.raises(ValueError):
        _kernels.backends()[0].convert(
            bell(1)[0].view(np.uint8), QType.F32, out, QType.Q4_K, tuning=tuning
        )
