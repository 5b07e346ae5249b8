"""Keeping finished work: the files are synced first, and only then does the state claim it.

docs/file-formats.md describes the stored state.
"""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import ggmlq

from ..errors import BadValueError, ExistsError, InUseError, option, printable
from ..files.in_use import replace_file
from ..files.input_file import file_stamp, source_stamps
from ..files.output_file import FileLayout, OutputFile, sync_folder, writing
from ..files.scratch import STATE, KeptFolder
from ..kernels.codec import Difference
from ..model.model import LazyModel
from ..plan.options import SHAPING, Options
from ..plan.plan import Inputs, Plan
from ..plan.presets import usual_name
from ..plan.recipes import Recipe
from ..remarks import note, warn
from .tasks import Finished, Outcome, Tally

VERSION = 1


class UnusableStateError(Exception):
    """The stored state cannot be resumed. The message is a clause that says why."""


class OtherRunError(UnusableStateError):
    """The work is sound, but this run cannot go on with it."""


class ResumeState(NamedTuple):
    made_from: dict[str, str]  # digests of all that decides the bytes
    tensors: dict[int, Finished]


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def state_bytes(state: ResumeState) -> bytes:
    tensors = [
        [index, weights, [[*astuple(o.difference), o.histogram] for o in outcomes]]
        for index, (weights, outcomes) in state.tensors.items()
    ]
    content = {"made_from": state.made_from, "tensors": tensors}
    return json.dumps({"version": VERSION, "crc32": _checksum(content), **content}).encode()


def parse_state(data: bytes) -> ResumeState:
    try:
        content = json.loads(data)
        if content.pop("version") != VERSION:
            raise OtherRunError("its state has a format that this ggmlq does not read")
        _require(content.pop("crc32") == _checksum(content))
        tensors = {
            _count(index): Finished(_count(weights), [_outcome(*row) for row in rows])
            for index, weights, rows in content["tensors"]
        }
        return ResumeState(dict(content["made_from"]), tensors)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UnusableStateError("its state is damaged") from None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _count(value: Any) -> int:
    _require(type(value) is int and value >= 0)
    return int(value)


def _outcome(signal: Any, noise: Any, max_error: Any, not_finite: Any, counts: Any) -> Outcome:
    sums = signal, noise, max_error
    _require(all(type(value) is float and not value < 0 for value in sums))
    _require(counts is None or len(counts) == 16)
    histogram = None if counts is None else [_count(count) for count in counts]
    return Outcome(Difference(*sums, _count(not_finite)), histogram)


_NEXT_STATE = "state.next"
_SECONDS_BETWEEN_SAVES = 1.0
_CHANGES = {
    "ggmlq": "ggmlq's version has changed",
    "source": "the source has changed",
    "imatrix": "the imatrix has changed",
    "target": "the target differs",
    "options": "the target or the options differ",
}


class Journal:
    """The unfinished work that is kept under one name. It serves one pass after another.

    Without `resume` it keeps nothing, and only sees that earlier work is not lost unasked.
    """

    def __init__(self, destination: str, options: Options) -> None:
        self.folder, self._options = KeptFolder(destination), options
        self.tally = Tally()
        self._made_from: dict[str, str] = {}
        self._inputs: Inputs | None = None  # of the pass whose work may be saved
        self._files: Sequence[OutputFile] = ()
        self._saved_at, self._gave_up = 0.0, False

    def check_arguments(self, source: LazyModel, recipe: Recipe | None) -> None:
        """Refuse if the kept work is another run's, as far as can be told without planning."""
        if self._options.resume:
            self._made_from = _arguments(source, self._options, recipe)
            self._earlier_state()
        elif self.folder.has_work and not self._options.force:
            raise ExistsError(
                f"An earlier run left {printable(self.folder.destination)} unfinished. Pass "
                f"{option('resume', True)} to go on with it, or {option('force', True)} to start "
                "afresh."
            )

    @contextmanager
    def writing(
        self, layouts: Sequence[FileLayout], plans: Sequence[Plan], inputs: Inputs
    ) -> Iterator[list[OutputFile]]:
        """Open the files, so that the plans' own go on from `tally`, and outlive a failure."""
        if not self._options.resume:
            self.tally = Tally()
            with writing(layouts, force=self._options.force) as files:
                yield files
            if self.folder.remove():
                flag = option("resume", True)
                note(f"The unfinished work of an earlier run with {flag} was removed.")
            return
        own = [layout for plan in plans for layout in plan.layouts]
        self._check_disks(own)
        kept = {layout.path: self.folder.file(f"{n}.tmp") for n, layout in enumerate(own)}
        self._made_from |= _made_from(plans, inputs)
        self.tally = self._earlier_work(plans, inputs, {kept[x.path]: x.size for x in own})
        with writing(layouts, kept, force=self._options.force) as files:
            self._files = [file for file in files if file.layout.path in kept]
            self._saved_at, self._inputs = time.monotonic(), inputs
            try:
                yield files
            except BaseException:
                with suppress(OSError, BadValueError):  # the first failure is the one to report
                    self._save()
                    if not self.tally.tensors:
                        self.folder.empty()
                raise
            self._save()
        self.folder.clear_up()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self._save()

    def _save(self) -> None:
        if not (self._inputs and self.tally.tensors):
            return
        self._inputs.check_unchanged()
        try:
            for file in self._files:
                file.sync()
        except OSError:
            self._inputs = None  # a second sync would succeed, though the data are lost
            raise
        with open(self.folder.file(_NEXT_STATE), "wb") as state:
            state.write(state_bytes(ResumeState(self._made_from, self.tally.tensors)))
            state.flush()
            os.fsync(state.fileno())
        with suppress(InUseError):  # the earlier state claims less, and so is still true
            replace_file(self.folder.file(_NEXT_STATE), self.folder.file(STATE))
        sync_folder(self.folder.path)
        self._saved_at = time.monotonic()

    def _check_disks(self, layouts: Sequence[FileLayout]) -> None:
        for layout in layouts:
            folder = os.path.dirname(os.path.realpath(layout.path))
            if os.stat(folder).st_dev != os.stat(self.folder.path).st_dev:
                raise BadValueError(
                    f"{printable(layout.path)} is a link to another disk, and "
                    f"{option('resume', True)} needs all files on one; remove the link."
                )

    def _earlier_work(self, plans: Sequence[Plan], inputs: Inputs, sizes: dict[str, int]) -> Tally:
        state = self._earlier_state()
        if state and (damage := _damage(state, len(plans), inputs, sizes)):
            self._start_afresh(damage)
        elif state:
            tally = Tally(state.tensors)
            percent = 100 * tally.weights // max(inputs.model.size, 1)
            note(f"Resumed an earlier run, which had finished {percent}%.")
            return tally
        self.folder.empty()
        for folder in (self.folder.path, os.path.dirname(self.folder.path)):
            sync_folder(folder)  # or a power cut could bring the old state back, beside new files
        return Tally()

    def _earlier_state(self) -> ResumeState | None:
        """Return the stored state, if it agrees with all that is known of this run so far."""
        if self._gave_up or not self.folder.has_work:
            return None
        try:
            with open(self.folder.file(STATE), "rb") as file:
                state = parse_state(file.read())
            for part, digest in self._made_from.items():
                if state.made_from.get(part, digest) != digest:
                    raise OtherRunError(_CHANGES.get(part) or f"{option(part)} differs")
            return state
        except UnusableStateError as reason:
            if isinstance(reason, OtherRunError) and not self._options.force:
                raise ExistsError(
                    f"The unfinished work on {printable(self.folder.destination)} cannot be "
                    f"resumed, since {reason}. Repeat the earlier run as it was, or pass "
                    f"{option('force', True)} to start afresh."
                ) from None
            self._start_afresh(str(reason))
            return None

    def _start_afresh(self, reason: str) -> None:
        self._gave_up = True
        warn(f"The earlier run was not resumed, and this one started afresh: {reason}.")


def _damage(state: ResumeState, plans: int, inputs: Inputs, sizes: dict[str, int]) -> str | None:
    tensors = inputs.model.tensors
    for index, (weights, outcomes) in state.tensors.items():
        if index >= len(tensors) or weights > tensors[index].size or len(outcomes) != plans:
            return "its state is damaged"
    if any(not os.path.isfile(path) or os.path.getsize(path) != n for path, n in sizes.items()):
        return "one of its unfinished files is missing or cut off"
    return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def _arguments(source: LazyModel, options: Options, recipe: Recipe | None) -> dict[str, str]:
    """Digest each argument apart, so that a refusal can name the one that differs."""
    shaping = dict.fromkeys(SHAPING) | options.shaping()
    known = {"ggmlq": ggmlq.__version__, "source": _digest(source_stamps(source))}
    known |= {name: _digest(value) for name, value in shaping.items()}
    if options.imatrix or recipe:  # a release has no one recipe, and may make its own imatrix
        known["imatrix"] = _digest(options.imatrix and file_stamp(options.imatrix))
    if recipe is not None:
        base = usual_name(recipe.base_text) or recipe.base_text.lower()
        known["target"] = _digest(replace(recipe, base=base))
    return known


def _made_from(plans: Sequence[Plan], inputs: Inputs) -> dict[str, str]:
    spec, imatrix = inputs.spec, inputs.spec.imatrix
    strengths = [strength for _, strength in spec.source.conversion.lora or ()]
    mapping = spec.source.conversion.mapping
    table = mapping if isinstance(mapping, dict) else None  # its file is among the source's
    planned = [_plan_digest(plan) for plan in plans]
    return {
        "imatrix": _digest(imatrix and file_stamp(imatrix.path)),
        "options": _digest(strengths, table, spec.edits, spec.source.stream, planned),
    }


def _plan_digest(plan: Plan) -> str:
    decisions = [(d.index, d.qtype, d.importance, d.feedback) for d in plan.decisions]
    layouts = [(layout.size, layout.fixed, layout.offsets) for layout in plan.layouts]
    return _digest(plan.effort, decisions, layouts)
