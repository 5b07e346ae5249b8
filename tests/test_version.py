"""The version follows git, so that an upgrade is noticed."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version

import ggmlq
from ggmlq.version import UNTAGGED, installed_version

RELEASED = Version("0.1.0")


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "checkout" / "ggmlq"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text("")
    return folder


def git(folder, *words):
    settings = ["user.name=A", "user.email=a@example.com", "commit.gpgSign=0", "tag.gpgSign=0"]
    command = ["git", *(word for setting in settings for word in ("-c", setting)), *words]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def commit(folder):
    git(folder, "commit", "-q", "--allow-empty", "-m", "Change")
    return git(folder, "rev-parse", "HEAD")[:9]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_checkout_follows_its_commits_and_tags(package):
    git(package.parent, "init", "-q")
    for count in (1, 2):
        name = commit(package)
        assert installed_version(package) == f"0.1.1.dev{count}+g{name}"
    git(package, "tag", "v0.2.9")
    assert installed_version(package) == "0.2.9"
    name = commit(package)
    git(package, "tag", "trial-3")
    assert installed_version(package) == f"0.2.10.dev1+g{name}"


@pytest.mark.parametrize("is_built", [False, True])
def test_without_git_the_code_tells_versions_apart(package, is_built):
    if is_built:
        (package / "version.txt").write_text(UNTAGGED)
    before = installed_version(package)
    assert installed_version(package) == before and Version(before) > RELEASED
    (package / "__init__.py").write_text("changed = True")
    assert installed_version(package) != before


def test_a_wheel_has_the_version_that_it_was_built_with(package):
    (package / "version.txt").write_text("0.3.0\n")
    assert installed_version(package) == "0.3.0"


def test_this_version_sorts_after_the_first_release():
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    assert settings["tool"]["setuptools_scm"]["fallback_version"] == UNTAGGED
    assert Version(ggmlq.__version__) > RELEASED


def test_it_is_looked_up_only_when_it_is_needed():
    code = "import sys, ggmlq; ggmlq.quantize_file, ggmlq.quantize_array; print(*sys.modules)"
    assert "ggmlq.version" not in subprocess.check_output([sys.executable, "-c", code], text=True)
