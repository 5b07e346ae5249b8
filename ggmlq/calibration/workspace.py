"""The folder where a calibration keeps what is not in memory, and from which it can be resumed.

docs/file-formats.md describes the stored state.
"""

import json
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ExistsError, InUseError, option, printable
from ..files.in_use import remove_file
from ..files.input_file import checksum
from ..files.output_file import save_bytes
from ..files.scratch import STATE, KeptFolder, scratch_folder, unwinding_on_termination
from ..plan.options import Options
from ..remarks import note, warn

_VERSION = 1
_SECONDS_BETWEEN_SAVES = 60.0
_WORK_PER_SAVE = 20  # times as long as the last save took
_ENDING = ".npz"  # of all the files that `commit` looks after


class Workspace:
    """Files of arrays, and the `progress` that was last committed. It goes to the child process."""

    def __init__(self, folder: str, made_from: Mapping[str, str] | None = None) -> None:
        """Only with `made_from`, the digests of what decides the result, is the progress stored."""
        self.folder, self._made_from = folder, made_from
        self.progress: dict[str, Any] = {}
        self._checksums: dict[str, str] = {}
        self._least_interval, self._work_per_save = _SECONDS_BETWEEN_SAVES, _WORK_PER_SAVE
        self._asked_at = time.monotonic()
        self._due_at = self._asked_at + self._least_interval

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def new_name(self) -> str:
        """Return a name that no file has, since a committed one must not change."""
        return os.urandom(8).hex() + _ENDING

    def save(self, arrays: Mapping[str, Any]) -> str:
        np.savez(self.path(name := self.new_name()), **arrays)
        return name

    def load(self, name: str) -> dict[str, NDArray[Any]]:
        with np.load(self.path(name)) as stored:
            return dict(stored)

    def is_due(self) -> bool:
        """Say whether it is time to save and commit what is in memory."""
        self._asked_at = time.monotonic()
        return self._made_from is not None and self._asked_at >= self._due_at

    def commit(self, **changes: Any) -> None:
        """Update the progress, which is plain data, and remove the files that it does not name."""
        self.progress |= changes
        names = {text for text in json.dumps(self.progress).split('"') if text.endswith(_ENDING)}
        present = {name for name in os.listdir(self.folder) if name.endswith(_ENDING)}
        with suppress(InUseError):  # the earlier state and its files stay until the next commit
            if self._made_from is not None:
                self._store_state(sorted(names & present))
            for name in present - names:
                remove_file(self.path(name))
        now = time.monotonic()
        self._due_at = now + max(self._least_interval, self._work_per_save * (now - self._asked_at))

    def _store_state(self, names: list[str]) -> None:
        self._checksums = {name: self._checksums.get(name) or self._synced(name) for name in names}
        state = {"made_from": self._made_from, "files": self._checksums, **self.progress}
        stored = {"version": _VERSION, "crc32": _crc(state), **state}
        save_bytes(self.path(STATE), json.dumps(stored).encode(), force=True)

    def _synced(self, name: str) -> str:
        with open(self.path(name), "rb+") as file:
            os.fsync(file.fileno())
        return checksum(self.path(name))

    def take_up(self) -> str | None:
        """Read the stored progress, or else return what differs in the run that it belongs to.

        Damage raises a ValueError.
        """
        assert self._made_from is not None
        try:
            with open(self.path(STATE), "rb") as file:
                state = json.load(file)
            if state.pop("version") != _VERSION:
                return "ggmlq's version"
            if state.pop("crc32") != _crc(state):
                raise ValueError
            earlier = state.pop("made_from")
            for part, digest in self._made_from.items():
                if earlier.get(part) != digest:
                    return part
            checksums = state.pop("files")
            if any(checksum(self.path(name)) != known for name, known in checksums.items()):
                raise ValueError
        except (FileNotFoundError, KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError from None
        self.progress, self._checksums = state, checksums
        return None


def _crc(state: object) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


@contextmanager
def workspace(
    scratch: str, kept_as: str, made_from: Mapping[str, str], options: Options
) -> Iterator[Workspace]:
    """Yield a workspace. With `resume` it lies beside `kept_as`, and outlives a failure."""
    kept, resume, force = KeptFolder(kept_as), option("resume", True), option("force", True)
    if not options.resume:
        if kept.has_work and not options.force:
            raise ExistsError(
                f"An earlier run left {printable(kept_as)} unfinished. Pass {resume} to go on with "
                f"it, or {force} to start afresh."
            )
        with scratch_folder(scratch) as folder:
            yield Workspace(folder)
        if kept.remove():
            note(f"The unfinished work of an earlier run with {resume} was removed.")
        return
    with unwinding_on_termination(), kept.held():
        work = Workspace(kept.path, made_from)
        try:
            other = work.take_up() if kept.has_work else None
        except ValueError:
            warn("The earlier calibration's files are damaged, so this one started afresh.")
        else:
            if other and not options.force:
                raise ExistsError(
                    f"The unfinished work on {printable(kept_as)} cannot be resumed, since {other} "
                    f"differs. Repeat the earlier run as it was, or pass {force} to start afresh."
                )
            if other:
                warn(f"The earlier calibration was not resumed, since {other} differs.")
        if not work.progress:
            kept.empty()
        try:
            yield work
        except BaseException:
            if not kept.has_work:
                kept.empty()
            raise
        kept.clear_up()
