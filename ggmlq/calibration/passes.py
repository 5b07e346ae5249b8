"""The child's task in a calibration: writing a text, watching the model on it, and probing."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from ..errors import BadValueError, option, printable
from ..files.imatrix import Calibration
from ..inputs import size_text
from ..measuring.child import TokenCounter
from ..measuring.loaded_model import LoadedModel, ModelFile, Tokens
from ..measuring.memory import CHUNK
from ..measuring.stages import Stages
from ..measuring.texts import Text, cut_into_chunks, python_manual
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..remarks import note, warn
from ..source import SourceSpec
from .activations import Activations, StoredInputs
from .approach import choose_approach
from .generation import ChunkShape, Writer, chunk_shape
from .sensitivities import can_disturb, measure_sensitivities, plan_probes
from .workspace import Workspace

OWN_TEXT = "the model's own text"
CALIBRATING = "calibrating"  # the stage of progress that counts the tokens run


@dataclass(frozen=True)
class Request:
    """What the user asked to calibrate on."""

    texts: Sequence[Text]
    tokens: int
    chunk_size: int | None

    def shape(self, context: int) -> ChunkShape:
        size = min(self.chunk_size or CHUNK, context or self.tokens)
        return chunk_shape(self.tokens, size, exact=self.chunk_size is not None)


def matrices_of(model: LazyModel) -> list[LazyTensor]:
    """Return the matrices that are worth measuring, since a preset or a rule can convert them."""
    return [t for t in model.tensors if t.size > t.columns and not t.tags.locked]


def measure(request: Request, work: Workspace, file: ModelFile) -> Calibration:
    """Run the model, from wherever the workspace's progress has come to."""
    placement = file.placement
    if work.progress.get("gpu_layers") != placement.gpu_layers:  # the GPU has failed, if any
        work.progress = {"memory": placement.memory, "gpu_layers": placement.gpu_layers}
    loaded = LoadedModel(file, chunk_size=request.chunk_size or CHUNK, own_kernels=True)
    with closing(SourceSpec(file.path).open()) as model:
        matrices, texts = matrices_of(model), request.texts
        shape, writes = request.shape(loaded.chunk_size), loaded.can_write and not texts
        approach = choose_approach(placement, matrices, shape, file.threads, writes=writes)
        # A resumed run keeps its approach, though it may have other threads.
        sequences, cuts = work.progress.setdefault("approach", (approach.sequences, approach.cuts))
        if not (texts or sequences):
            texts = [_stand_in_text(loaded)]
        chunks = cut_into_chunks(loaded, texts, request.tokens, loaded.chunk_size) if texts else []
        tokens = sum(map(len, chunks)) or shape.tokens
        probes = plan_probes([t for t in matrices if can_disturb(t) and not t.tags.kept], tokens)
        total = probes.tokens + (tokens if sequences else 0) + (0 if cuts is None else tokens)
        passes = _Passes(loaded, work, Activations(matrices, file, work), total)

        if sequences:
            chunks = passes.write(shape, sequences, watched=cuts is None)
        if cuts is not None:
            passes.read(chunks, Stages(cuts, work.folder))
        inputs = passes.finish()
        sensitivities = measure_sensitivities(loaded, probes, inputs, chunks, work, passes.counter)
    datasets = [text.name for text in texts] or [OWN_TEXT]
    return Calibration(inputs, sensitivities, datasets, len(chunks), len(chunks[0]))


def _stand_in_text(loaded: LoadedModel) -> Text:
    text = python_manual()
    if loaded.can_write:
        warn(
            f"In {size_text(loaded.file.placement.memory)} of memory the model cannot write its "
            f"own text, so it read {text.name}. A more varied {option('text')} calibrates better."
        )
    else:
        note(f"This model cannot write text, so it read {text.name}.")
    return text


class _Passes:
    """The passes that gather statistics. Each goes on from what was committed, or does nothing."""

    def __init__(
        self, loaded: LoadedModel, work: Workspace, activations: Activations, total: int
    ) -> None:
        self._loaded, self._work, self._activations = loaded, work, activations
        self.counter = TokenCounter(CALIBRATING, total, work.progress.get("tokens", 0))
        if done := self.counter.done:
            note(f"Resumed an earlier calibration, which had finished {100 * done // total}%.")

    def _commit(self, **changes: object) -> None:
        self.counter.add(0)  # which ends a child whose parent, and so whose lock, is gone
        self._work.commit(tokens=self.counter.done, **self._activations.save(), **changes)

    def write(self, shape: ChunkShape, sequences: int, *, watched: bool) -> list[Tokens]:
        loaded, work = self._loaded, self._work
        loaded.watcher = self._activations if watched else None
        writer = Writer(loaded, shape, sequences, work, work.progress.get("writer"))
        while not writer.is_done:
            self.counter.add(writer.step(self._activations.digest))
            if work.is_due() and writer.can_save:
                self._commit(writer=writer.save())
        work.progress["writer"] = writer.save()  # which the next commit stores
        return writer.chunks

    def read(self, chunks: Sequence[Tokens], stages: Stages) -> None:
        loaded, work, activations = self._loaded, self._work, self._activations
        loaded.prepare(watched=True)
        activations.skips_logits = loaded.can_write
        for step in range(work.progress.get("read", 0), len(stages) * len(chunks)):
            stage, number = divmod(step, len(chunks))

            def after_batch(tokens: int, stage: int = stage) -> None:
                activations.digest()
                self.counter.add(stages.share(stage, tokens))

            loaded.watcher = stages.watcher(stage, number, activations)
            loaded.read(chunks[number], after_batch)
            is_due, is_last = work.is_due(), number == len(chunks) - 1
            if is_last and stage < len(stages) - 1:
                activations.put_away()
                self._commit(read=step + 1, carried=stages.files(stage))
            elif is_due:
                carried = stages.files(stage - 1) + stages.files(stage, number + 1)
                self._commit(read=step + 1, carried=carried)
        work.progress["read"] = len(stages) * len(chunks)

    def finish(self) -> StoredInputs:
        work = self._work
        if "inputs" not in work.progress:
            names = self._activations.finish()
            if not names:
                raise BadValueError(
                    f"{printable(self._loaded.file.name)} ran without using any matrix."
                )
            self._commit(inputs=names, carried=[])
        return StoredInputs(work, work.progress["inputs"])
