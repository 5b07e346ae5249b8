"""Each header includes what it uses, so it can be read, and compiled, alone."""

import subprocess
from pathlib import Path

import pytest

from .test_backends import CSRC, installed

# The other headers get the portable back end.
COMMANDS = {
    "avx2.h": ["gcc", "-mavx2", "-mf16c"],
    "avx512.h": ["gcc", "-march=icelake-client"],
    "neon.h": ["aarch64-linux-gnu-gcc"],
}


@pytest.mark.peer
@pytest.mark.parametrize(
    "header", sorted(path.relative_to(CSRC).as_posix() for path in CSRC.rglob("*.h"))
)
def test_a_header_compiles_alone(header):
    compiler, *flags = COMMANDS.get(Path(header).name, ["gcc"])
    options = ["-std=c11", "-fsyntax-only", "-Werror", f"-I{CSRC}", "-xc", "-"]
    done = subprocess.run(
        [installed(compiler), *flags, *options],
        input=f'#include "{header}"\n',
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
