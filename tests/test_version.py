"""The version follows git, so that an upgrade is noticed."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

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


@pytest.mark.parametrize("is_built", [False, True])
def test_a_checkout_or_an_archive_follows_its_code(package, is_built, monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    if is_built:
        (package / "version.txt").write_text(UNTAGGED)
    before = installed_version(package)
    assert installed_version(package) == before and Version(before) > RELEASED
    (package / "__init__.py").write_text("changed = True")
    assert installed_version(package) != before


def test_an_editable_install_names_the_commit_that_was_installed(package, monkeypatch):
    installed = [SimpleNamespace(version="0.1.1.dev7+g537f622ab")]
    monkeypatch.setattr(metadata, "distributions", lambda name: installed)
    assert str(Version(installed_version(package))).startswith("0.1.1.dev7+g537f622ab.src")


def test_a_wheel_has_the_version_that_it_was_built_with(package):
    (package / "version.txt").write_text("0.3.0\n")
    assert installed_version(package) == "0.3.0"


def test_this_version_sorts_after_the_first_release():
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    assert settings["tool"]["setuptools_scm"]["fallback_version"] == UNTAGGED
    assert Version(UNTAGGED) > RELEASED < Version(ggmlq.__version__)


def test_it_is_looked_up_only_when_it_is_needed():
    code = "import sys, ggmlq; ggmlq.quantize_file, ggmlq.quantize_array; print(*sys.modules)"
    assert "ggmlq.version" not in subprocess.check_output([sys.executable, "-c", code], text=True)
