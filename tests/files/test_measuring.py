"""The parts of calibrating and evaluating that need no llama.cpp."""

import os
from pathlib import Path

import numpy as np
import pytest

from ggmlq import QType
from ggmlq.measuring.child import run_in_child
from ggmlq.measuring.correlations import RANK, Sketch
from ggmlq.measuring.divergence import compress, expand, kl_divergence
from ggmlq.measuring.generation import chunk_shape
from ggmlq.measuring.prompts import FOR_CALIBRATION, FOR_EVALUATION
from ggmlq.measuring.sensitivities import plan_probes
from ggmlq.measuring.texts import python_manual, read_text_file
from ggmlq.model.tags import position_of
from ggmlq.model.tensor import TensorInfo
from testkit.support import refused

PROSE = "Café au lait, s'il vous plaît, said the waiter to nobody in particular.\nAnd so on.\n" * 9
RUSSIAN = "Все счастливые семьи похожи друг на друга, каждая несчастливая несчастлива по-своему.\n"
JAPANESE = "吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n"


def sketched(inputs):
    sketch = Sketch(inputs.shape[1])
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


def test_divergence_from_stored_logits():
    random = np.random.default_rng(0)
    original = (4 * random.standard_normal(5000)).astype(np.float32)
    changed = original + random.standard_normal(5000, np.float32)
    p, q = (np.exp(x, dtype=np.float64) / np.exp(x).sum() for x in (original, changed))
    stored = expand(compress(original))
    assert kl_divergence(stored, changed) == pytest.approx(np.sum(p * np.log(p / q)), rel=1e-3)
    original[:9] = -np.inf
    assert kl_divergence(expand(compress(original)), original) < 1e-6


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"],
)
def test_usual_encodings(encoding, newline):
    Path("a.txt").write_bytes(PROSE.replace("\n", newline).encode(encoding))
    text = read_text_file("a.txt")
    assert (text.content, text.guessed_encoding) == (PROSE, "cp1252" if "cp" in encoding else None)


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (JAPANESE, "utf-16-le"),
        pytest.param(RUSSIAN, "cp1251", marks=pytest.mark.peer),
        pytest.param(JAPANESE, "shift_jis", marks=pytest.mark.peer),
    ],
)
def test_other_scripts(content, encoding):
    Path("a.txt").write_bytes((20 * content).encode(encoding))
    assert read_text_file("a.txt").content == 20 * content


def test_lines_that_end_in_a_nul_are_not_taken_for_utf_16():
    content = 20 * ("Some words. " * 10 + "\0\n.")
    Path("a.txt").write_bytes(content.encode())
    assert read_text_file("a.txt").content == content


def test_a_text_that_was_cut_within_a_character_is_still_unicode():
    Path("a.txt").write_bytes(RUSSIAN.encode()[:-3])
    assert read_text_file("a.txt").content == RUSSIAN[:-3] + "\ufffd"


@pytest.mark.parametrize(
    ("data", "words"),
    [(b"", "too short"), (b"\xef\xbb\xbf \n", "too short"), (bytes(range(256)) * 9, "not text")],
)
def test_what_is_no_text(data, words):
    Path("a.txt").write_bytes(data)
    with refused("a.txt", words):
        read_text_file("a.txt")


def test_evaluation_never_sees_the_text_of_calibration():
    assert not set(sum(FOR_CALIBRATION, ())) & set(sum(FOR_EVALUATION, ()))
    first, second = (set(python_manual(half).content.split("\n\n")) for half in (0, 1))
    assert min(len(first), len(second)) > 200 and not first & second


@pytest.mark.parametrize("tokens", [32, 129, 1000, 16385, 100_000])
@pytest.mark.parametrize("chunk_size", [64, 512])
def test_a_model_writes_nearly_the_tokens_asked_for(tokens, chunk_size):
    shape = chunk_shape(tokens, chunk_size)
    assert 0.98 * tokens <= shape.tokens <= tokens and shape.length <= chunk_size


def test_probing_takes_a_smaller_share_of_a_longer_calibration():
    matrices = [
        TensorInfo(name, (64, 64), QType.F16, tags=position_of(name))
        for name in (f"blk.{layer}.kind{kind}.weight" for layer in range(80) for kind in range(7))
    ]
    probed = {tokens: plan_probes(matrices, tokens).tokens for tokens in (8192, 32768, 131072)}
    assert probed[8192] < probed[32768] < probed[131072]
    assert 0.2 < probed[8192] / 8192 <= 0.3
    assert 0.1 < probed[32768] / 32768 <= 0.16


def dies(tally):
    tally.expect(7)
    os.write(1, b"noise\nggml.c:12: GGML_ASSERT(rows > 0) failed\nmore noise\n")
    os._exit(134)


def test_a_child_that_dies_gives_an_error_with_its_reason():
    steps = []
    with refused("llama.cpp stopped on a.gguf: ggml.c:12: GGML_ASSERT(rows > 0) failed."):
        run_in_child(dies, "a.gguf", lambda *counts: steps.append(counts))
    assert steps == [(0, 7)]
