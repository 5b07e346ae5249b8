"""Stages, a saved cache and ggmlq's attention, on every way that layers are joined."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from ggmlq import quantize_file
from ggmlq.measuring.child import run_in_child
from ggmlq.measuring.loaded_model import LoadedModel, ModelFile
from ggmlq.measuring.memory import Footprint, Placement
from ggmlq.measuring.stages import Run, run_each
from ggmlq.source import SourceSpec
from testkit import decoders, hybrids

TEXTS = np.random.default_rng(0).integers(3, 200, (3, 40), np.int32)


def read(file):
    loaded = LoadedModel(file)
    loaded.prepare()
    runs = [Run(TEXTS[0]), Run(TEXTS[1], 0, None, 40), Run(TEXTS[2], 10)]
    return np.concatenate([outputs.copy() for outputs in run_each(loaded, runs)])


def written(file, *, own_kernels, saved=None):
    loaded, logits = LoadedModel(file, own_kernels=own_kernels), []
    loaded.prepare(sequences=len(TEXTS))
    for position in range(20):
        if saved and position in (11, 15) and loaded.can_save_cache(position):
            loaded.save_cache(saved)
            loaded.prepare(sequences=len(TEXTS))
            loaded.load_cache(saved)
        logits.append(loaded.step(TEXTS[:, position], position).copy())
    return np.concatenate(logits)


def faults(files):
    found = []
    for staged in files:
        file = replace(staged, placement=Placement())
        ours, theirs = (written(file, own_kernels=own) for own in (True, False))
        checks = {
            "stages": np.array_equal(read(staged), read(file)),
            "cache": np.array_equal(written(file, own_kernels=True, saved=f"{file.path}.kv"), ours),
            "attention": np.median(np.abs(ours - theirs)) < 0.01 * theirs.std(),
        }
        found += [(file.name, name) for name, passes in checks.items() if not passes]
    return found


@pytest.mark.peer
def test_every_decoder_gives_the_same_outputs(tmp_path):
    files = []
    for case in (*decoders.CONFIGS, *hybrids.CONFIGS):
        folder, path = tmp_path / case, str(tmp_path / f"{case}.gguf")
        if case in decoders.CONFIGS:
            decoders.save(folder, *decoders.build(case))
        else:
            hybrids.checkpoint(folder, case)
        quantize_file(folder, path, "f32", threads=1)
        model = SourceSpec(path).open()
        model.close()
        placement = Placement(Footprint.of(model), memory=1)
        assert len(placement.cuts()) == len(placement.footprint.layers) - 1 > 0
        files.append(ModelFile(path, case, 1, placement=placement, scratch=str(tmp_path)))
    assert run_in_child(partial(faults, files), "a model") == []
