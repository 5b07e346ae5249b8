"""The version of the code that is running, which resuming, Ray and releases compare."""

import zlib
from importlib import metadata
from pathlib import Path

UNTAGGED = "0.1.1.dev0"  # `fallback_version` in pyproject.toml


def installed_version(package: Path = Path(__file__).parent) -> str:
    """setuptools-scm takes it from git, and records it in a wheel.

    An editable install changes with each `git pull`, and a source archive names no commit. So a
    checksum of the code is added to their versions.
    """
    recorded = package / "version.txt"
    if recorded.exists() and (version := recorded.read_text("utf-8").strip()) != UNTAGGED:
        return version
    version = next((found.version for found in metadata.distributions(name="ggmlq")), UNTAGGED)
    code = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return f"{version}{'.' if '+' in version else '+'}src{zlib.crc32(code):08x}"
