"""The record of what a release has written, so that a later run keeps that and harms nothing else.

It is a hidden file in the folder, with digests of the inputs and no paths. An artifact
is made in a hidden work folder, and waits there until it is published under its name.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from ..errors import BadValueError, ExistsError, option, printable
from ..files.in_use import remove_file, replace_file
from ..files.input_file import checksum, quick_stamp
from ..files.output_file import save_bytes
from ..inputs import parse_json, read_text
from ..model.naming import last_name
from ..remarks import note
from ..settings import Settings

NAME, _WORK = ".ggmlq-release.json", ".ggmlq-work"
_VERSION = 1


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


@dataclass(eq=False)
class Artifact:
    """An artifact is one target's file or shards, the calibration, the chart or a licence."""

    folder: str  # where it lies now
    inputs: str  # a digest of what all of a run's artifacts are made from
    own_inputs: str  # and of what only this one is
    stamps: dict[str, list[int]]  # by name
    checksums: list[str]  # in that order; ggmlq 0.1.0 recorded none
    facts: dict[str, float | str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Return the name of its first file."""
        return next(iter(self.stamps))

    @property
    def paths(self) -> list[str]:
        return [os.path.join(self.folder, name) for name in self.stamps]

    @property
    def nbytes(self) -> int:
        return sum(size for size, _ in self.stamps.values())

    @property
    def is_model(self) -> bool:
        return "target" in self.facts

    def is_unchanged(self, name: str, *, trust_time: bool = False) -> bool:
        """Return whether a file is as it was written. A copy has a new time, so contents decide."""
        path, known = os.path.join(self.folder, name), self.stamps[name]
        if quick_stamp(path) == known and (trust_time or not self.checksums):
            return True
        if quick_stamp(path)[:1] != known[:1] or not self.checksums:
            return False
        if checksum(path) != self.checksums[list(self.stamps).index(name)]:
            return False
        self.stamps[name] = quick_stamp(path)
        return True

    def is_intact(self) -> bool:
        return all(self.is_unchanged(name, trust_time=True) for name in self.stamps)

    def may_be_unchanged(self, name: str) -> bool:
        """Return whether the size agrees, where there is no checksum that could tell more."""
        size = quick_stamp(os.path.join(self.folder, name))[:1]
        return not self.checksums and size == self.stamps[name][:1]


class Record:
    """A folder's artifacts. The `inputs` are never replaced or deleted, even with `force`."""

    def __init__(self, folder: str, inputs: Iterable[str], *, force: bool) -> None:
        self.folder, self.work, self.force = folder, os.path.join(folder, _WORK), force
        self._inputs = [os.stat(path) for path in inputs]
        self.model = ""  # a digest of some of its weights
        self.published: dict[str, Artifact] = {}
        self.waiting: dict[str, Artifact] = {}  # finished, and still in the work folder
        with suppress(FileNotFoundError):
            self._read(self.path(NAME))
        self._forget_missing()

    def _read(self, path: str) -> None:
        try:
            document = Settings(parse_json(read_text(path), path), path)
            if document.get("version") != _VERSION:
                raise document.wrong("version", f"{_VERSION}, the one that this ggmlq reads")
            self.model = document.typed("model", str, "")
            self.published = _artifacts(document.section("products"), self.folder)
            self.waiting = _artifacts(document.section("waiting"), self.work)
        except BadValueError as error:
            raise BadValueError(
                f"{error} Delete it, and the files that it lists, to start afresh."
            ) from None

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def finished(self, key: str, inputs: str, own_inputs: str) -> Artifact | None:
        """Return the artifact, published or waiting, if it is whole and from these inputs."""
        for artifact in filter(None, (self.waiting.get(key), self.published.get(key))):
            is_current = artifact.inputs == inputs and artifact.own_inputs == own_inputs
            if is_current and artifact.is_intact():
                return artifact
        return None

    def is_input(self, name: str) -> bool:
        path = self.path(name)
        return os.path.exists(path) and any(
            os.path.samestat(os.stat(path), status) for status in self._inputs
        )

    def _owner(self, name: str) -> Artifact | None:
        return next(
            (artifact for artifact in self.published.values() if name in artifact.stamps), None
        )

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Refuse if any of these names is taken by a file that a release may not replace."""
        for name in names:
            path, owner = self.path(name), self._owner(name)
            if self.is_input(name) or os.path.isdir(path):
                what = "an input of this release" if self.is_input(name) else "a folder"
                raise ExistsError(
                    f"{printable(path)} is in the way, and is {what}; move it, or choose another "
                    "folder."
                )
            if self.force or not os.path.lexists(path):
                continue
            if not (owner and (owner.may_be_unchanged(name) or owner.is_unchanged(name))):
                why = "has changed since it was released" if owner else "no release wrote it"
                raise ExistsError(
                    f"{printable(path)} is in the way, and {why}. Move it, choose another folder, "
                    f"or pass {option('force', True)} to replace it."
                )

    def add(self, key: str, inputs: str, own_inputs: str, paths: Sequence[str]) -> Artifact:
        """Record files that were just written in the work folder."""
        stamps = {os.path.basename(path): quick_stamp(path) for path in paths}
        checksums = list(map(checksum, paths))
        self.waiting[key] = Artifact(self.work, inputs, own_inputs, stamps, checksums)
        return self.waiting[key]

    def publish_bytes(self, key: str, name: str, data: bytes) -> None:
        path = os.path.join(self.work, name)
        save_bytes(path, data, force=True)
        self.publish(key, self.add(key, "", "", [path]))

    def publish_if_new(self, key: str) -> None:
        """Publish it now, unless it would replace a file: that waits until all has succeeded."""
        artifact = self.waiting[key]
        is_in_use = any(os.path.lexists(self.path(name)) for name in artifact.stamps)
        if key not in self.published and not is_in_use:
            self.publish(key, artifact)
        self.save()

    def publish(self, key: str, artifact: Artifact, names: Sequence[str] = ()) -> None:
        """Move an artifact into the folder, under other names if those are given."""
        moves = dict(zip(names or artifact.stamps, artifact.paths, strict=True))
        if all(path == self.path(name) for name, path in moves.items()):
            return
        for name, path in moves.items():
            self.check_replaceable([name])  # again, since hours may have passed
            if self._is_unproven(name) and checksum(self.path(name)) != checksum(path):
                replace_file(self.path(name), os.path.join(self._aside, name))
        for name, path in moves.items():
            replace_file(path, self.path(name))
        artifact.folder = self.folder
        artifact.stamps = {name: quick_stamp(self.path(name)) for name in moves}
        if self.published.get(key) is not artifact:
            self.remove(key, but=list(moves))
        self.published[key] = artifact
        self.waiting.pop(key, None)
        self.save()

    def remove(self, key: str, but: Sequence[str] = ()) -> None:
        """Delete an artifact. A file that somebody has changed, or uses as an input, stays."""
        if older := self.published.get(key):
            for name in older.stamps:
                if name not in but and not self.is_input(name) and older.is_unchanged(name):
                    remove_file(self.path(name))
            del self.published[key]

    def _is_unproven(self, name: str) -> bool:
        """Return whether nothing can tell if it was edited, as in a copy without checksums."""
        owner = self._owner(name)
        if self.force or owner is None:
            return False
        return owner.may_be_unchanged(name) and not owner.is_unchanged(name)

    @cached_property
    def _aside(self) -> str:
        folder = tempfile.mkdtemp(prefix="earlier-", dir=self.folder)
        note(
            "The record cannot tell whether some earlier files were edited, so those were moved to "
            f"{printable(folder)} and not replaced. Delete it if they were not."
        )
        return folder

    def _forget_missing(self) -> None:
        """Forget deleted files, so that one which later takes such a name is not taken for ours."""
        for artifacts in (self.published, self.waiting):
            for key, artifact in list(artifacts.items()):
                if not any(map(quick_stamp, artifact.paths)):
                    del artifacts[key]

    def save(self) -> None:
        self._forget_missing()
        document: dict[str, object] = {"version": _VERSION, "model": self.model}
        for section, artifacts in (("products", self.published), ("waiting", self.waiting)):
            document[section] = {
                key: {name: value for name, value in vars(artifact).items() if name != "folder"}
                for key, artifact in artifacts.items()
            }
        save_bytes(self.path(NAME), json.dumps(document, indent=1).encode(), force=True)


def _artifacts(section: Settings, folder: str) -> dict[str, Artifact]:
    return {key: _artifact(section.section(key), folder) for key in section.values}


def _artifact(entry: Settings, folder: str) -> Artifact:
    stamps, facts = entry.section("stamps"), entry.typed("facts", dict)
    if not stamps.values or not all(n == last_name(n) and n.isprintable() for n in stamps.values):
        raise entry.wrong("stamps", "names of files in its own folder")
    if not all(isinstance(fact, (int, float, str)) for fact in facts.values()):
        raise entry.wrong("facts", "numbers and strings")
    by_name = {name: stamps.typed(name, list) for name in stamps.values}
    if any(list(map(type, known)) != [int, int] for known in by_name.values()):
        raise entry.wrong("stamps", "pairs of a size and a time")
    checksums = entry.strings("checksums", [])
    if len(checksums) not in (0, len(by_name)):
        raise entry.wrong("checksums", "one for each file")
    inputs, own_inputs = entry.typed("inputs", str), entry.typed("own_inputs", str)
    return Artifact(folder, inputs, own_inputs, by_name, checksums, facts)
