"""A release's three steps: check all, make the files, and only then replace the earlier ones."""

from collections.abc import Sequence
from dataclasses import replace

from .. import __version__
from ..errors import BadValueError, option, printable
from ..model.naming import last_name
from ..plan.importance import ImatrixSpec
from ..plan.options import Options
from ..plan.plan import InputSpec
from ..quantizing.targets import Target
from ..remarks import collecting, warn
from ..run.runner import Runner
from . import folder as folders
from .card import CardFacts, card_text, use_of
from .card_file import CHART, card_name, draw_chart, not_yet_copied, read_licences, write_card
from .files import give_tags, released_file
from .measures import CALIBRATION, Measurer
from .record import Product, checksum, digest
from .targets import Rung, Sketcher
from .writing import FileWriter, key_of


class Release:
    def __init__(
        self, measurer: Measurer, options: Options, given: Sequence[Target], runner: Runner
    ) -> None:
        if measurer.texts and not measurer.calibrates:  # the imatrix may hold such a text's name
            items = (("quantize.imatrix.dataset", None), *options.metadata.items)
            options = replace(options, metadata=options.metadata._replace(items=items))
        self._measurer, self._options, self._given, self._runner = measurer, options, given, runner
        self._record, self._model = measurer.record, measurer.model
        self._identity = measurer.identity
        self._continues = bool(self._record.products)
        self._licences = read_licences(measurer.spec.path)
        self._left_out: list[str] = []
        self._files: dict[str, Product] = {}  # for the card, by key, from the largest down
        self._written: set[str] = set()

    @property
    def _calibration(self) -> Product | None:
        return self._measurer.finished_calibration() if self._measurer.calibrates else None

    @property
    def imatrix(self) -> str | None:
        return product.paths[0] if (product := self._calibration) else self._options.imatrix

    def _rungs(self, will_calibrate: bool) -> list[Rung]:
        imatrix = None if self.imatrix is None else ImatrixSpec(self.imatrix)
        with InputSpec(self._measurer.spec, (), imatrix).open(self._model) as inputs:
            options = replace(self._options, imatrix=self.imatrix)
            sketcher = Sketcher(inputs, options, will_calibrate)
            self._left_out = sketcher.left_out
            if self._given:
                return sketcher.chosen(self._given)
            return sketcher.ladder(self._identity.is_adapter)

    def _writer(self) -> FileWriter:
        measurer, identity, imatrix = self._measurer, self._identity, self.imatrix
        inputs = digest(
            __version__,
            measurer.weights,
            identity.stem,
            [(key, value.raw) for key, value in identity.keys.items()],
            self._options.metadata.items,
            imatrix and (last_name(imatrix), checksum(imatrix)),
        )
        options = replace(self._options, imatrix=imatrix)
        return FileWriter(
            measurer.spec, self._model, options, identity, self._record, inputs, self._runner
        )

    def check(self) -> None:
        """Refuses all that can be known before the long work."""
        measurer, record, identity = self._measurer, self._record, self._identity
        will_calibrate = measurer.can_run and self.imatrix is None
        with collecting():  # `make` says what became of the ladder
            rungs = self._rungs(will_calibrate)
        writer, calibration = self._writer(), self._calibration
        renames = calibration is not None and calibration.name != identity.calibration_name
        waiting = [r for r in rungs if will_calibrate or renames or not writer.finished(r)]
        if waiting:
            folders.check_names(record, identity, waiting)
        record.check_replaceable(not_yet_copied(record, self._licences))
        if will_calibrate or renames:
            record.check_replaceable([identity.calibration_name])
        if measurer.can_run:
            record.check_replaceable([identity.chart_name])
        card_name(record, continues=self._continues)
        needed = sum(rung.nbytes for rung in waiting)
        folders.check_room(
            record.folder, measurer.room_needed(needed) if will_calibrate else needed
        )

    def make(self) -> None:
        self._measurer.calibrate()
        if self.imatrix is None and CALIBRATION in self._record.products and not self._record.force:
            raise BadValueError(
                f"The files in {printable(self._record.folder)} were calibrated, and this run "
                f"cannot calibrate. Install the `llama` extra, pass an {option('imatrix')}, or "
                f"pass {option('force', True)} to replace them with uncalibrated ones."
            )
        writer, rungs = self._writer(), self._rungs(False)
        waiting = [rung for rung in rungs if not writer.finished(rung)]
        writer.write(waiting)
        self._written = set(map(key_of, waiting))
        files = self._earlier_files(writer.inputs)
        for rung in rungs:
            if not (product := writer.finished(rung)):
                raise BadValueError(f"The file for {rung.label} changed during the run; run again.")
            files[key_of(rung)] = product
        self._files = dict(sorted(files.items(), key=lambda item: -item[1].nbytes))
        self._measurer.evaluate(list(self._files.values()))

    def _earlier_files(self, inputs: str) -> dict[str, Product]:
        """An earlier run's other targets stay on the card, unless something has changed since."""
        return {
            key: product
            for key, product in self._record.products.items()
            if "target" in product.facts and product.inputs == inputs and product.is_intact()
        }

    def publish(self) -> tuple[CardFacts, str, list[str]]:
        """Returns what the card says, its name, and the names of all files to upload."""
        record, identity, writer = self._record, self._identity, self._writer()
        give_tags(list(self._files.values()))
        if calibration := self._calibration:
            record.publish(CALIBRATION, calibration)
        for key, product in self._files.items():
            record.publish(key, product, writer.final_names(product))
        for name in not_yet_copied(record, self._licences):
            self._publish_bytes(f"licence {name}", name, self._licences[name])
        files = [
            released_file(record, p, kept=k not in self._written) for k, p in self._files.items()
        ]
        if chart := draw_chart(identity, files):
            self._publish_bytes(CHART, identity.chart_name, chart)
        else:
            record.remove(CHART)
        record.waiting.clear()
        record.save()

        # A calibration gives away most of the words of the text that it was made on.
        is_public = calibration is not None and not self._measurer.texts
        evaluated = next((p.facts for p in self._files.values() if "on" in p.facts), {})
        perplexity = evaluated.get("original_perplexity")
        facts = CardFacts(
            identity=identity,
            use=use_of(self._model, identity),
            files=files,
            chart=identity.chart_name if chart else None,
            licences=list(self._licences),
            left_out=[t for t in self._left_out if t not in (file.target for file in files)],
            calibration=self.imatrix
            and str(calibration.facts.get("on", "") if calibration else ""),
            imatrix=identity.calibration_name if is_public else None,
            evaluation=str(evaluated.get("on", "")),
            original_perplexity=perplexity if isinstance(perplexity, float) else None,
        )
        card = write_card(record, card_text(facts), continues=self._continues)
        self._warn_of_stale_files()
        models = [name for product in self._files.values() for name in product.stamps]
        others = filter(None, (facts.imatrix, facts.chart, *self._licences))
        return facts, card, [*models, *others, card]

    def _publish_bytes(self, key: str, name: str, data: bytes) -> None:
        self._record.publish(key, self._record.add_bytes(key, name, data))

    def _warn_of_stale_files(self) -> None:
        products = self._record.products.items()
        if stale := [
            p.name for key, p in products if "target" in p.facts and key not in self._files
        ]:
            warn(
                "Left off the card and out of the upload, since they or what they were made from "
                f"have changed: {printable(', '.join(stale))}. Name their targets to renew them."
            )
