"""A release's projector: the checkpoint's own, or the one that lies beside a GGUF source."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from .. import __version__
from ..adapters.into_models import refuse_unmerged_parts
from ..errors import BadValueError, printable
from ..files.input_file import source_stamps
from ..job import Job
from ..model.model import LazyModel
from ..plan.options import NO_PROJECTOR
from ..quantizing.projector import (
    USUAL_TYPE,
    ProjectorFile,
    checkpoint_projector,
    naming_the_way_around,
    projector_path,
    refuse_type_for_no_projector,
)
from ..quantizing.projector_beside import SENSES, projector_beside, stored_type
from ..remarks import note
from ..source import SourceSpec
from .identity import Identity
from .record import Artifact, Record, digest

_KEY = "projector"  # in the record


@contextmanager
def opened_projector(job: Job) -> Iterator[LazyModel | None]:
    assert isinstance(job.source, SourceSpec)
    may_have_one = job.model.format == "gguf" and job.options.mmproj != NO_PROJECTOR
    with naming_the_way_around():
        spec = projector_beside(job.source, job.model) if may_have_one else None
    if spec:
        refuse_unmerged_parts(job.source.conversion.lora or (), job.model)
        note(f"The release's projector is made from {printable(spec.path)}.")
        with closing(spec.open()) as projector:
            yield projector
        return
    found = checkpoint_projector(job.model, job.options)
    if found is None:
        refuse_type_for_no_projector(job.model, job.options)
    yield found


class ReleasedProjector:
    """The one projector that serves all of a release's files. A GGUF one keeps its types."""

    def __init__(self, job: Job, model: LazyModel, record: Record, identity: Identity) -> None:
        self._job, self._model, self._record = job, model, record
        is_copied = model.format == "gguf" and job.options.mmproj is None
        label = stored_type(model) if is_copied else job.options.mmproj or USUAL_TYPE
        self.name = projector_path(identity.file_name(label))
        self.senses = [sense for sense in SENSES if model.setting(f"clip.has_{sense}_encoder")]
        path = os.path.join(record.work, self.name)
        self._file = ProjectorFile(job, model, "COPY" if is_copied else label, path)
        [self._layout] = self._file.plan.layouts
        self.memory = self._file.memory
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
        return self._layout.size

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
