"""The parts of calibrating and evaluating that need no llama.cpp."""

import os
from pathlib import Path

import numpy as np
import pytest

from ggmlq import QType, quantize_file
from ggmlq.calibration.generation import chunk_shape
from ggmlq.calibration.sensitivities import plan_probes
from ggmlq.calibration.statistics import RANK, CorrelationSketch, InputStatistics
from ggmlq.errors import RuntimeFailedError
from ggmlq.measuring.child import TokenCounter, run_in_child
from ggmlq.measuring.divergence import Prediction, kl_divergence
from ggmlq.measuring.runnable import runnable_file
from ggmlq.model.tensor import TensorInfo, position_of
from ggmlq.plan.options import Options
from ggmlq.quantizing import new_job, source_at
from ggmlq.remarks import watching
from testkit.checkpoints import checkpoint
from testkit.support import refused


def sketched(inputs):
    sketch = CorrelationSketch(inputs.shape[1])
    for rows in np.split(inputs, range(256, len(inputs), 256)):
        sketch.add(rows, np.square(rows, dtype=np.float64).sum(axis=0))
    return sketch.factor().astype(np.float64)


def test_one_pass_comes_close_to_the_best_factor():
    random = np.random.default_rng(0)
    strengths = np.arange(1, 801) ** -0.7
    inputs = random.standard_normal((4096, 800)) * strengths @ random.standard_normal((800, 800))
    inputs = ((inputs + 1) * random.lognormal(0, 2, 800)).astype(np.float32)
    inputs[:2000, :5] = 0  # columns that wake late
    scaled = inputs / np.linalg.norm(inputs, axis=0)
    exact, factor = scaled.T @ scaled, sketched(inputs)
    assert factor.shape == (800, RANK) and np.linalg.norm(factor, axis=1).max() <= 1
    values = np.linalg.eigvalsh(exact)
    assert 0.97 < np.square(factor).sum() / values[-RANK:].sum() <= 1
    assert np.linalg.norm(factor @ factor.T - exact) < 2 * np.linalg.norm(values[:-RANK])
    assert np.diag(factor @ factor.T).min() > 0.5


@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e12])
def test_inputs_that_never_vary(scale):
    inputs = np.full((600, 64), scale, np.float32)
    inputs[:, 40:] = 0
    factor, used = sketched(inputs), inputs[0] > 0
    assert factor @ factor.T == pytest.approx(np.outer(used, used) * 1.0, abs=0.01)


def test_statistics_are_gathered_from_plain_arrays():
    inputs = np.random.default_rng(0).standard_normal((2, 3, 50, 64), np.float32)
    statistics = InputStatistics(1, 64)
    for batch in inputs:
        statistics.add(batch)
        statistics.digest()
    measured = statistics.result()
    assert measured.counts == 300 and measured.correlations.shape == (64, 32)
    assert measured.sums[0] == pytest.approx(np.square(inputs).sum(axis=(0, 1, 2)), rel=1e-5)


def test_divergence_from_stored_logits():
    random = np.random.default_rng(0)
    original = (4 * random.standard_normal(5000)).astype(np.float32)
    changed = original + random.standard_normal(5000, np.float32)
    p, q = (np.exp(x, dtype=np.float64) / np.exp(x).sum() for x in (original, changed))
    expected, own = np.sum(p * np.log(p / q)), Prediction.from_logits(changed)
    assert kl_divergence(original, changed) == pytest.approx(expected, rel=1e-5)
    assert (own.top, own.surprise(7)) == (q.argmax(), pytest.approx(-np.log(q[7])))

    def stored(logits):
        return Prediction.from_steps(Prediction.from_logits(logits).steps())

    assert stored(original).divergence(own) == pytest.approx(expected, rel=1e-3)
    assert stored(original).top == p.argmax()
    original[:2500] = -np.inf
    assert stored(original).divergence(Prediction.from_logits(original)) < 1e-6
    assert kl_divergence(original, original) == 0


@pytest.mark.parametrize("tokens", [32, 129, 1000, 16385, 100_000])
@pytest.mark.parametrize("chunk_size", [64, 512])
def test_a_model_writes_nearly_the_tokens_asked_for(tokens, chunk_size):
    shape = chunk_shape(tokens, chunk_size)
    assert 0.98 * tokens <= shape.tokens <= tokens and shape.length <= chunk_size


def test_chunks_of_a_given_size_are_whole():
    assert chunk_shape(21000, 4096, exact=True) == (5, 4096)
    assert chunk_shape(32768, 64, exact=True) == (512, 64)


def test_probing_takes_a_smaller_share_of_a_longer_calibration():
    matrices = [
        TensorInfo(name, (64, 64), QType.F16, tags=position_of(name))
        for name in (f"blk.{layer}.kind{kind}.weight" for layer in range(80) for kind in range(7))
    ]
    probed = {tokens: plan_probes(matrices, tokens).tokens for tokens in (8192, 32768, 131072)}
    assert probed[8192] < probed[32768] < probed[131072]
    assert 0.2 < probed[8192] / 8192 <= 0.3
    assert 0.1 < probed[32768] / 32768 <= 0.16


@pytest.mark.parametrize(("keep_f32", "target"), [(False, "bf16"), (True, "f32")])
def test_a_jobs_options_do_not_shape_the_original_that_is_run(tmp_path, keep_f32, target):
    checkpoint(tmp_path / "model")
    quantize_file("model", "plain.gguf", target, threads=1)
    shaping = {"prune_layers": "1", "tensor_type": "ffn=q8_0", "override_kv": {"general.name": "A"}}
    options = Options.of({"threads": 1, "resume": True, "split_max_size": "50k", **shaping})
    os.mkdir("scratch")
    with new_job(source_at("model", options), options) as job:
        job.find_unfinished_work("out.gguf")
        with runnable_file(job, "scratch", keep_f32=keep_f32) as file:
            assert Path(file.path).read_bytes() == Path("plain.gguf").read_bytes()
    assert os.listdir("scratch") == []


def dies():
    TokenCounter("running", 7)
    os.write(1, b"noise\nggml.c:12: GGML_ASSERT(rows > 0) failed\nmore noise\n")
    os._exit(134)


def test_a_child_that_dies_gives_an_error_with_its_reason():
    steps = []
    reason = "llama.cpp stopped on a.gguf: ggml.c:12: GGML_ASSERT(rows > 0) failed."
    with refused(reason, error=RuntimeFailedError), watching(lambda *step: steps.append(step)):
        run_in_child(dies, "a.gguf")
    assert steps == [("running", 0, 7)]
