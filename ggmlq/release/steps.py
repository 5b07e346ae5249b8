"""A release's three steps: check all, make the files, and only then replace the earlier ones."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import __version__
from ..errors import BadValueError, option, printable
from ..evaluation.chart import divergence_chart
from ..files.input_file import checksum
from ..job import Job
from ..model.naming import last_name
from ..plan.plan import Plan
from ..quantizing.targets import Target
from ..remarks import note, warn
from ..runtimes.memory import memory_of_file, usual_context
from ..settings import Settings, is_number
from ..source import SourceSpec
from .card import CardFacts, card_text
from .folder import card_name, check_names, check_room, write_card
from .identity import Identity, give_tags
from .licences import not_yet_copied, read_licences
from .measurements import CALIBRATION, Measurements
from .projector import ReleasedProjector
from .record import NAME, Artifact, Record, digest
from .report import MEASURES, ReleasedFile, recommended_among, relative_loss
from .targets import ReleaseTarget, default_ladder, given_targets
from .verification import NOT_VERIFIED, verified

_CHART = "chart"  # its key in the record
_HUB_FILE_LIMIT, _SHARD_SIZE = 50 * 10**9, 48 * 10**9
_MOST_PER_PASS = 24  # each plan holds its file's header, and so a copy of the vocabulary
# The card says nothing of these options, so one release's files may differ in them.
_OPTIONS_OF_ONE_FILE = ("effort", "allow_estimated_importance", "keep_split", "split_max_size")


class Release:
    """One run of `release_model`. The job must be open for `check` and `make`."""

    def __init__(
        self,
        job: Job,
        record: Record,
        identity: Identity,
        measurements: Measurements,
        given: Sequence[Target],
        projector: ReleasedProjector | None,
    ) -> None:
        self._job, self._record, self._identity = job, record, identity
        self._measurements, self._given, self._projector = measurements, given, projector
        self._continues = bool(record.published)
        adapters = [path for path, _ in job.source.conversion.lora or ()]
        self._licences = read_licences(job.model.path, adapters)
        self._left_out: dict[str, str] = {}  # the reasons, by target
        self._files: dict[str, Artifact] = {}  # for the card, by key, from the largest down
        self._written: set[str] = set()
        self._has_work, self._verified = False, NOT_VERIFIED

    @property
    def imatrix(self) -> str | None:
        """Return the path of the imatrix that was given, or that is finished by now."""
        calibration = self._measurements.finished_calibration()
        return calibration.paths[0] if calibration else self._job.options.imatrix

    def check(self) -> None:
        """Refuse all that can be known before the long work."""
        measurements, record, identity = self._measurements, self._record, self._identity
        will_calibrate = measurements.can_run and measurements.calibrates and not self.imatrix
        calibration = measurements.finished_calibration()
        renames = calibration is not None and calibration.name != identity.calibration_name
        waiting = self._targets(will_calibrate=will_calibrate)
        if will_calibrate or renames:
            record.check_replaceable([identity.calibration_name])
        else:
            inputs = self._shared_inputs()
            waiting = [target for target in waiting if not self._finished(target, inputs)]
        self._has_work = bool(waiting)
        if waiting:
            check_names(record, identity, waiting)
        record.check_replaceable(not_yet_copied(record, self._licences))
        if measurements.can_run:
            record.check_replaceable([identity.chart_name])
        card_name(record, continues=self._continues)
        needed = sum(target.nbytes for target in waiting)
        if waiting:  # a run that only renews the card needs no copy of the model
            needed += measurements.room_needed(will_calibrate=will_calibrate)
        if self._projector:
            needed += self._projector.room_needed()
        check_room(record.folder, needed)

    def make(self) -> None:
        """Verify, calibrate, write the files that are not yet finished, and evaluate them."""
        record = self._record
        if self._has_work and self._measurements.can_run:
            self._verified = verified(self._job, record.work)
        if self._projector:
            self._projector.make()
        self._measurements.calibrate()
        if self.imatrix is None and CALIBRATION in record.published and not record.force:
            raise BadValueError(
                f"The files in {printable(record.folder)} were calibrated, and this run "
                f"cannot calibrate. Install the `llama` extra, pass {option('imatrix', 'FILE')}, "
                f"or pass {option('force', True)} to replace them with uncalibrated ones."
            )
        inputs, targets = self._shared_inputs(), self._targets(will_calibrate=False)
        for name, reason in self._left_out.items():
            note(f"{name} was left out. {reason}")
        for one_pass in _passes([t for t in targets if not self._finished(t, inputs)]):
            self._write(one_pass, inputs)

        # An earlier run's other targets stay on the card, unless something has changed since.
        files = {
            key: file
            for key, file in record.published.items()
            if file.is_model and file.inputs == inputs and file.is_intact()
        }
        for target in targets:
            if not (file := self._finished(target, inputs)):
                raise BadValueError(f"The {target.label} file changed during the run; run again.")
            files[target.key] = file
        self._files = dict(sorted(files.items(), key=lambda item: -item[1].nbytes))
        self._measurements.evaluate(list(self._files.values()))

    def publish(self, *, is_requantized: bool) -> tuple[CardFacts, str, list[str]]:
        """Return what the card says, its name, and the names of all files to upload."""
        record, identity, artifacts = self._record, self._identity, list(self._files.values())
        give_tags(artifacts)
        if projector := self._projector:
            projector.publish()
        if calibration := self._measurements.finished_calibration():
            record.publish(CALIBRATION, calibration)
        for key, artifact in self._files.items():
            record.publish(key, artifact, identity.final_names(artifact))
        for name in not_yet_copied(record, self._licences):
            record.publish_bytes(f"licence {name}", name, self._licences[name])
        files = list(map(self._released_file, self._files))
        pruned = [str(file.facts["target"]) for file in artifacts if file.facts.get("pruned")]
        recommendation = recommended_among(files, pruned)
        for artifact, file in zip(artifacts, files, strict=True):
            if artifact.facts.get("keeps_codes"):
                recommendation = file, "made of the source's own codes, with no second rounding"
        chart = self._publish_chart(files, recommendation[0])
        record.waiting.clear()
        record.save()

        # A calibration gives away most of the words of the text that it was made on.
        is_public = calibration is not None and not self._measurements.texts
        calibrated_on = str(calibration.facts.get("on", "")) if calibration else ""
        evaluated = next((file.facts for file in artifacts if "on" in file.facts), {})
        perplexity = evaluated.get("original_perplexity")
        # All the files are made from the same conversion, so one verification holds for them all.
        verifications = (file.facts.get("verified", NOT_VERIFIED) for file in artifacts)
        facts = CardFacts(
            identity=identity,
            options=self._job.options,
            files=files,
            pruned=pruned,
            recommendation=recommendation,
            is_requantized=is_requantized,
            verification=next((str(x) for x in verifications if x != NOT_VERIFIED), NOT_VERIFIED),
            projector=projector.name if projector else None,
            senses=projector.senses if projector else [],
            chart=chart,
            licences=list(self._licences),
            left_out=[t for t in self._left_out if t not in (file.target for file in files)],
            calibration=calibrated_on if self.imatrix else None,
            imatrix=identity.calibration_name if is_public else None,
            evaluation=str(evaluated.get("on", "")),
            original_perplexity=perplexity if isinstance(perplexity, float) else None,
        )
        card = write_card(record, card_text(facts), continues=self._continues)
        self._warn_of_outdated_files()
        models = [name for artifact in artifacts for name in artifact.stamps]
        others = filter(None, (facts.projector, facts.imatrix, chart))
        return facts, card, [*models, *others, *self._licences, card]

    def _changes(self) -> dict[str, Any]:
        """Return the options in which a release's plans differ from the job's."""
        changes: dict[str, Any] = {"imatrix": self.imatrix}
        options = self._job.options
        if options.imatrix and self._measurements.texts and not self._identity.is_legacy:
            # The imatrix may hold the text's name, of which nothing is to be published.
            items = (("quantize.imatrix.dataset", None), *options.metadata.items)
            changes["metadata"] = options.metadata._replace(items=items)
        return changes

    def _targets(self, *, will_calibrate: bool) -> list[ReleaseTarget]:
        changes = self._changes()
        if will_calibrate:  # so what needs an imatrix is not refused yet
            changes["allow_estimated_importance"] = True
        if self._given:
            return given_targets(self._job, self._given, **changes)
        is_adapter, is_calibrated = self._identity.is_adapter, will_calibrate or bool(self.imatrix)
        targets, self._left_out = default_ladder(
            self._job, is_adapter=is_adapter, is_calibrated=is_calibrated, **changes
        )
        return targets

    def _shared_inputs(self) -> str:
        """Return a digest of all that the files on one card must have in common."""
        options, imatrix = self._job.options, self.imatrix
        return digest(
            __version__,
            self._measurements.source_digest,
            self._identity.stem,
            [(key, value.raw) for key, value in self._identity.keys.items()],
            [
                x
                for x in options.shaping().items()
                if x[0] not in (*_OPTIONS_OF_ONE_FILE, "context")
            ],
            options.allow_requantize,
            list(self._changes()),
            imatrix and (last_name(imatrix), checksum(imatrix)),
        )

    def _own_inputs(self, target: ReleaseTarget) -> str:
        options = [getattr(self._job.options, name) for name in _OPTIONS_OF_ONE_FILE]
        if (size := target.recipe.size) and size.bytes and self._job.options.context:
            options += [self._job.options.context, self._job.projector_memory]
        return digest(target.definition, options)

    def _finished(self, target: ReleaseTarget, inputs: str) -> Artifact | None:
        return self._record.finished(target.key, inputs, self._own_inputs(target))

    def _plan(self, target: ReleaseTarget) -> Plan:
        options, changes = self._job.options, self._changes()
        may_split = not (options.keep_split or options.split_max_size or self._identity.is_legacy)
        if may_split and target.nbytes > _HUB_FILE_LIMIT:
            changes["split_max_size"] = _SHARD_SIZE
        path = os.path.join(self._record.work, self._identity.file_name(target.label))
        return self._job.plan(target.recipe, path, **changes)

    def _write(self, targets: Sequence[ReleaseTarget], inputs: str) -> None:
        """Write these targets in one pass over the source."""
        record, plans = self._record, list(map(self._plan, targets))
        for layout in (layout for plan in plans for layout in plan.layouts):
            Path(layout.path).unlink(missing_ok=True)  # an outdated file may still wait there
        reports = self._job.run(plans)

        labels_by_warning: dict[str, list[str]] = {}
        for target, plan, report in zip(targets, plans, reports, strict=True):
            file = record.add(target.key, inputs, self._own_inputs(target), report.destinations)
            file.facts |= {"target": target.label, "bits_per_weight": report.bits_per_weight}
            file.facts["verified"] = self._verified
            if self._is_pruned(plan, target):
                file.facts["pruned"] = 1
            elif target.keeps_codes:
                file.facts["keeps_codes"] = 1
            if target.is_preset:
                record.publish_if_new(target.key)
            else:  # its name depends on the other files' tags
                file.facts["type"] = plan.base
            for warning in report.warnings:
                labels_by_warning.setdefault(warning, []).append(target.label)
        record.save()
        self._written.update(target.key for target in targets)
        for notice in reports[0].notices:  # those about one file are detail that a release omits
            if all(notice in report.notices for report in reports):
                note(notice)
        for warning, labels in labels_by_warning.items():
            warn(warning if len(labels) == len(targets) else f"{', '.join(labels)}: {warning}")

    def _is_pruned(self, plan: Plan, target: ReleaseTarget) -> bool:
        """Return whether weights are zeroed or left out. Layers may also just be rearranged."""
        is_smaller = sum(d.tensor.size for d in plan.decisions) < self._job.model.size
        return is_smaller or bool(target.recipe.prune or self._job.options.prune_layers)

    def _released_file(self, key: str) -> ReleasedFile:
        artifact = self._files[key]
        facts = Settings(artifact.facts, self._record.path(NAME))
        context, memory = self._memory_of(artifact.paths[0])
        return ReleasedFile(
            target=facts.typed("target", str),
            paths=tuple(artifact.paths),
            nbytes=artifact.nbytes,
            bits_per_weight=facts.number("bits_per_weight"),
            kept=key not in self._written,
            context=context,
            memory=memory,
            **{name: facts.number(name) for name in MEASURES if is_number(facts.get(name))},
        )

    def _memory_of(self, path: str) -> tuple[int | None, int | None]:
        """Return a context and a file's memory at it, if that can be told."""
        with suppress(BadValueError), closing(SourceSpec(path).open()) as file:
            context = self._job.options.context or usual_context(file)
            projector = self._projector.memory() if self._projector else 0
            return context, memory_of_file(file, context, projector)
        return None, None

    def _publish_chart(self, files: Sequence[ReleasedFile], best: ReleasedFile) -> str | None:
        """Draw the chart and return its name, or else remove the earlier one."""
        points = [(f.target, f.evaluation()) for f in files if relative_loss(f) is not None]
        if points and find_spec("matplotlib"):
            chart = divergence_chart(points, self._identity.stem, "png", best.target)
            self._record.publish_bytes(_CHART, self._identity.chart_name, chart)
            return self._identity.chart_name
        if points:
            note("The card's chart needs ggmlq's `plot` extra: pip install matplotlib")
        self._record.remove(_CHART)
        return None

    def _warn_of_outdated_files(self) -> None:
        published = self._record.published.items()
        if names := [a.name for key, a in published if a.is_model and key not in self._files]:
            warn(
                "Left off the card and out of the upload, since they or what they were made from "
                f"have changed: {printable(', '.join(names))}. Name their targets to renew them."
            )


def _passes(targets: Sequence[ReleaseTarget]) -> list[list[ReleaseTarget]]:
    """Group the targets. One that prunes, or keeps codes, reads another model in its own pass."""
    groups: dict[str, list[ReleaseTarget]] = {}
    for target in targets:
        model = target.recipe.kept_layers, target.recipe.prune, target.keeps_codes
        groups.setdefault(repr(model), []).append(target)
    return [
        group[start : start + _MOST_PER_PASS]
        for group in groups.values()
        for start in range(0, len(group), _MOST_PER_PASS)
    ]
