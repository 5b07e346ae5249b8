"""A release's projector: the checkpoint's own, or the one that lies beside a GGUF source."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from .. import __version__
from ..adapters.into_models import refuse_unmerged_parts
from ..errors import BadValueError, option, printable
from ..files.hub import HUB, folder_at, parse_address, split_location
from ..files.input_file import InputFiles, source_stamps
from ..job import Job
from ..model.model import LazyModel
from ..model.naming import MMPROJ, NAME, text_in, words_of
from ..plan.options import NO_PROJECTOR
from ..plan.presets import find_preset
from ..quantizing.projector import (
    USUAL_TYPE,
    ProjectorFile,
    checkpoint_projector,
    projector_path,
    refuse_type_for_no_projector,
)
from ..remarks import collecting, note, warn
from ..runtimes.architectures import PROJECTOR
from ..source import ConversionOptions, SourceSpec
from .identity import SHARD, Identity, has_name
from .record import Artifact, Record, digest

_KEY = "projector"  # in the record
_SENSES = ("vision", "audio")


@contextmanager
def opened_projector(job: Job) -> Iterator[LazyModel | None]:
    if job.model.format == "gguf" and job.options.mmproj != NO_PROJECTOR and (spec := _beside(job)):
        refuse_unmerged_parts(job.source.conversion.lora or (), job.model)
        note(f"The release's projector is made from {printable(spec.path)}.")
        with closing(spec.open()) as projector:
            yield projector
        return
    found = checkpoint_projector(job.model, job.options)
    if found is None:
        refuse_type_for_no_projector(job.model, job.options)
    yield found


def _beside(job: Job) -> SourceSpec | None:
    """Find a GGUF source's projector. One folder may hold those of many models, in many types."""
    source = job.source.pinned(job.model)
    assert isinstance(source, SourceSpec)
    place, own_name = split_location(source.path)
    with closing(InputFiles()) as files:
        files.commits.update(source.commits)
        names = [name for name in folder_at(place, files).names() if name != own_name]
    specs = {
        name: replace(source, path=_sibling(source.path, name), conversion=ConversionOptions())
        for name in names
        if MMPROJ in name.lower() and name.endswith(".gguf") and "/" not in name
    }
    expected = projector_path(SHARD.sub("", own_name))
    if expected in specs:
        return specs[expected]
    sizes, strangers = {}, []
    for spec in specs.values():
        with collecting(), closing(spec.open(headers_only=True)) as other:
            if _fits(other, job.model) and _has_other_name(other, job.model):
                strangers.append(spec.path)
            elif _fits(other, job.model):
                sizes[spec] = _stored_type(other) == USUAL_TYPE, other.files.nbytes
    if strangers and not sizes:
        warn(
            f"{printable(strangers[0])} names another model, so the release has no projector. If "
            f"it is this one's, call it {printable(expected)}; if not, "
            f"{option('mmproj', NO_PROJECTOR)} says so."
        )
    return max(sizes, key=sizes.__getitem__, default=None)


def _sibling(location: str, name: str) -> str:
    if not location.startswith(HUB):
        return os.path.join(os.path.dirname(location), name)
    address = parse_address(location)
    return str(address._replace(inside=posixpath.join(posixpath.dirname(address.inside), name)))


def _fits(projector: LazyModel, model: LazyModel) -> bool:
    widths = {projector.count_setting(f"{sense}.projection_dim") for sense in _SENSES} - {0}
    fits = widths <= {model.count_setting("embedding_length")}
    return fits and projector.architecture == PROJECTOR


def _has_other_name(projector: LazyModel, model: LazyModel) -> bool:
    ours, theirs = (words_of(text_in(each.metadata, NAME).lower()) for each in (model, projector))
    return has_name(model.metadata) and has_name(projector.metadata) and ours != theirs


def _stored_type(projector: LazyModel) -> str:
    preset = find_preset(str(projector.setting("general.file_type")))
    return preset.name if preset else max(projector.tensors, key=lambda t: t.size).qtype.name


class ReleasedProjector:
    """The one projector that serves all of a release's files. A GGUF one keeps its types."""

    def __init__(self, job: Job, model: LazyModel, record: Record, identity: Identity) -> None:
        self._job, self._model, self._record = job, model, record
        is_copied = model.format == "gguf" and job.options.mmproj is None
        label = _stored_type(model) if is_copied else job.options.mmproj or USUAL_TYPE
        self.name = projector_path(identity.file_name(label))
        self.senses = [sense for sense in _SENSES if model.setting(f"clip.has_{sense}_encoder")]
        path = os.path.join(record.work, self.name)
        self._file = ProjectorFile(job, model, "COPY" if is_copied else label, path)
        [self._layout] = self._file.plan.layouts
        self.nbytes = self._layout.size
        strengths = [strength for _, strength in job.source.conversion.lora or ()]
        self._inputs = digest(__version__, source_stamps(model), strengths)
        self._own_inputs = digest(self.name, self._layout.fixed, job.options.effort)

    def _finished(self) -> Artifact | None:
        return self._record.finished(_KEY, self._inputs, self._own_inputs)

    def room_needed(self) -> int:
        """Refuse a file in its way, and return the bytes that are still to be written."""
        if self._finished():
            return 0
        self._record.check_replaceable([self.name])
        return self.nbytes

    def make(self) -> None:
        if not self._finished():
            Path(self._layout.path).unlink(missing_ok=True)  # an outdated file may still wait there
            with self._job.writing([self._layout]) as files:
                self._file.fill(files)
            self._record.add(_KEY, self._inputs, self._own_inputs, [self._layout.path])
            self._record.publish_if_new(_KEY)

    def publish(self) -> None:
        if not (file := self._finished()):
            raise BadValueError(f"{printable(self.name)} changed during the run; run again.")
        self._record.publish(_KEY, file)
