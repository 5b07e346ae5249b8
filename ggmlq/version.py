"""The version of the code that is running, which resuming, Ray and releases compare.

setuptools-scm records it in a wheel. An editable install changes with each `git pull`, so there
git is asked, and its answer is spelt as setuptools-scm would.
"""

import re
import subprocess
import zlib
from pathlib import Path

UNTAGGED = "0.1.1.dev0"  # `fallback_version` in pyproject.toml


def installed_version(package: Path = Path(__file__).parent) -> str:
    recorded = package / "version.txt"
    version = (
        recorded.read_text("utf-8").strip() if recorded.exists() else _from_git(package.parent)
    )
    if version != UNTAGGED:
        return version
    # No commit is known, as in a source archive, so the code itself tells one version from another.
    code = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return f"{UNTAGGED}+src{zlib.crc32(code):08x}"


def _from_git(checkout: Path) -> str:
    def git(*words: str) -> str:
        command = ["git", f"--git-dir={checkout / '.git'}", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        described = git("describe", "--tags", "--match=v[0-9]*", "--long", "--always", "--abbrev=9")
        if not (tagged := re.fullmatch(r"v(.*?)(\d+)-(\d+)-g(\w+)", described)):
            return f"{UNTAGGED[:-1]}{git('rev-list', '--count', 'HEAD')}+g{described[:9]}"
    except (OSError, subprocess.CalledProcessError):
        return UNTAGGED
    stem, number, distance, commit = tagged.groups()
    if distance == "0":
        return stem + number
    return f"{stem}{int(number) + 1}.dev{distance}+g{commit[:9]}"
