"""The job of calibrating a model."""

from collections.abc import Sequence
from contextlib import closing

from ..containers.calibration import Calibration
from ..errors import BadValueError, printable
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..sources.spec import SourceSpec
from .activations import Activations
from .child import Tally
from .chunks import cut_into_chunks
from .generation import chunk_shape, write_chunks
from .noise import can_disturb
from .runner import ModelFile, Runner
from .sensitivities import measure_sensitivities, plan_probes
from .texts import Text, python_manual

OWN_TEXT = "the model's own text"


def matrices_of(model: LazyModel) -> list[LazyTensor]:
    """Those that are worth measuring: a preset or a rule can convert them."""
    return [t for t in model.tensors if t.size > t.columns and not t.tags.locked]


def calibrate(texts: Sequence[Text], tokens: int, file: ModelFile, tally: Tally) -> Calibration:
    runner = Runner(file, own_products=True)
    if not texts and not runner.can_write:
        texts = [python_manual()]
    chunks = cut_into_chunks(runner, texts, tokens, runner.chunk_size) if texts else []
    shape = chunk_shape(tokens, runner.chunk_size)
    tokens = sum(map(len, chunks)) or shape.tokens

    with closing(SourceSpec(file.path).open()) as model:
        matrices = matrices_of(model)
        probes = plan_probes([t for t in matrices if can_disturb(t) and not t.tags.kept], tokens)
        tally.expect(tokens + probes.tokens)
        runner.watcher = activations = Activations(matrices, file)

        def after_run(count: int) -> None:
            activations.digest()
            tally.add(count)

        if chunks:
            runner.prepare(watched=True)
            activations.skips_logits = runner.can_write
            for chunk in chunks:
                runner.run(chunk)
                after_run(len(chunk))
        else:
            runner.prepare(sequences=shape.sequences, watched=True)
            chunks = write_chunks(runner, shape, after_run)
        inputs = activations.finish()
        if not inputs:
            raise BadValueError(f"{printable(file.name)} ran without using any matrix.")
        sensitivities = measure_sensitivities(runner, probes, inputs, chunks, tally)
    datasets = [text.name for text in texts] or [OWN_TEXT]
    return Calibration(inputs, sensitivities, datasets, len(chunks), len(chunks[0]))
