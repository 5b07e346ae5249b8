"""A calibration that is stopped, and goes on with `resume`."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ggmlq import calibrate_model, release_model
from ggmlq.calibration import workspace
from ggmlq.errors import ExistsError
from ggmlq.measuring.memory import PROGRAM
from ggmlq.remarks import watching
from testkit import runnable
from testkit.support import refused, warned

pytestmark = pytest.mark.peer


class StoppedError(Exception):
    pass


@pytest.fixture(autouse=True)
def model(monkeypatch):
    monkeypatch.setattr(workspace, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(workspace, "_WORK_PER_SAVE", 0)
    runnable.write_decoder("in.gguf")
    Path("text.txt").write_bytes(np.random.default_rng(0).integers(33, 92, 2100, np.uint8).data)


def calibrate(name="out.gguf", **options):
    options = {"tokens": 2048, "chunk_size": 64, "threads": 1, "memory": "8G"} | options
    return calibrate_model("in.gguf", name, **options)


def stop_at(tokens, run=calibrate, **options):
    """Kill the process that runs the model, wherever it is once so many tokens are reported."""

    def progress(done, total):
        if done >= tokens:
            raise StoppedError

    with pytest.raises(StoppedError):
        run(resume=True, progress=progress, **options)


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({}, [700, 2100]),  # while it writes and is watched, and while it is probed
        ({"memory": PROGRAM + (3 << 20)}, [1300, 2600, 3500]),  # writing, and each stage of reading
        ({"text": "text.txt"}, [700]),
    ],
)
def test_it_goes_on_and_gives_the_same_file(options, stops):
    calibrate("plain.gguf", **options)
    for tokens in stops:
        stop_at(tokens, **options)
    steps = []
    report = calibrate(resume=True, progress=lambda done, _: steps.append(done), **options)
    assert steps[0] > stops[-1] - 400 and "Resumed" in report.notices[0]
    assert Path("out.gguf").read_bytes() == Path("plain.gguf").read_bytes()
    assert sorted(os.listdir()) == ["in.gguf", "out.gguf", "plain.gguf", "text.txt"]


def test_it_keeps_its_approach_when_the_free_memory_or_the_threads_change(monkeypatch):
    def with_free(spare):
        monkeypatch.setattr("ggmlq.measuring.runnable.free_memory", lambda: PROGRAM + spare)

    with_free(6 << 20)
    calibrate("plain.gguf", memory=None)
    stop_at(700, memory=None)
    with_free(0)
    calibrate(resume=True, memory=None, threads=4)
    assert Path("out.gguf").read_bytes() == Path("plain.gguf").read_bytes()


def test_another_run_is_refused_and_damage_starts_afresh():
    calibrate("plain.gguf", text="text.txt")
    stop_at(700, text="text.txt")
    with refused("unfinished", "resume=True", error=ExistsError):
        calibrate(text="text.txt")
    for part, change in {"text": {"text": None}, "tokens": {"tokens": 1024}}.items():
        with refused(f"{part} differs", "force=True", error=ExistsError):
            calibrate(resume=True, **{"text": "text.txt"} | change)
    for path in Path().glob(".*.resume/*.npz"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert warned(calibrate(resume=True, text="text.txt"), "damaged", "afresh")
    assert Path("out.gguf").read_bytes() == Path("plain.gguf").read_bytes()


def test_another_llama_cpp_does_not_take_up_the_stages(monkeypatch):
    stop_at(700, text="text.txt", memory="1M")
    newer = [SimpleNamespace(version="99.0")]
    monkeypatch.setattr("ggmlq.calibration.calibrate_model.distributions", lambda name: newer)
    with refused("llama-cpp-python's version differs", error=ExistsError):
        calibrate(resume=True, text="text.txt", memory="1M")


def test_a_release_goes_on_with_its_calibration():
    def release(progress=None, resume=True):
        def watch(stage, done, total):
            if progress and stage == "calibrating":
                progress(done, total)

        with watching(watch):
            return release_model("in.gguf", "out", "q4_0", tokens=512, threads=1, resume=resume)

    stop_at(100, release)
    assert any("Resumed an earlier calibration" in notice for notice in release().notices)
    assert not list(Path("out").glob(".*.resume"))
