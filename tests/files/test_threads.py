"""Threads share their work, stop together, and follow the CPU quota."""

import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ggmlq import quantize_file
from ggmlq.kernels import pieces, threads
from ggmlq.kernels import threads as sharing
from ggmlq.kernels.cpu import cpu_quota
from ggmlq.model import views
from ggmlq.plan.estimate import Estimator
from testkit import checkpoints


def test_an_interrupt_stops_other_threads_in_the_middle_of_their_jobs():
    started, steps = threading.Event(), []

    def work(job):
        if threading.current_thread() is threading.main_thread():
            started.wait()
            raise KeyboardInterrupt
        started.set()
        for step in range(10_000):
            threads.stop_if_abandoned()
            steps.append(step)
            threading.Event().wait(0.001)

    with pytest.raises(KeyboardInterrupt):
        threads.run_jobs(work, range(4), 2)
    assert len(steps) < 10_000


def test_threads_share_one_copy_and_old_copies_go():
    recent, made, together = sharing.Recent(3), [], threading.Barrier(8)

    def work(key):
        together.wait()
        return recent.get(key, lambda: made.append(key) or np.zeros(1 << 17)).size

    tracemalloc.start()
    try:
        threads.run_jobs(work, [key for key in range(40) for _ in range(8)], 8)
        assert made == list(range(40)) and tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()


def test_an_adapter_factor_is_read_once_however_many_pieces_need_it(tmp_path, monkeypatch):
    checkpoints.checkpoint(tmp_path / "model")
    module = "model.layers.0.mlp.up_proj"
    shapes = {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (96, 4)}
    checkpoints.adapter(tmp_path / "adapter", shapes)
    names, read = [], views.LazyTensor.read_floats
    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", 256)
    monkeypatch.setattr(
        views.LazyTensor, "read_floats", lambda t, *piece: names.append(t.name) or read(t, *piece)
    )
    quantize_file("model", "out.gguf", "q8_0", lora="adapter", threads=8)
    assert sum("lora_A" in name for name in names) == 1
    assert sum("lora_B" in name for name in names) > 1


def test_importance_is_not_estimated_while_other_threads_wait_for_a_task(model, monkeypatch):
    """Two estimates that read matrices meet, which they could not under the queue's lock."""
    meeting, estimate = threading.Barrier(2, timeout=20), Estimator.inputs

    def inputs(self, tensor):
        if tensor.name in ("blk.0.ffn_down.weight", "blk.1.ffn_down.weight"):
            meeting.wait()
        return estimate(self, tensor)

    monkeypatch.setattr(Estimator, "inputs", inputs)
    report = quantize_file(model, "out.gguf", "q4_k", threads=2)
    assert "estimated" in {tensor.importance for tensor in report.tensors}


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/on/the/host", {"cpu.max": "300000 100000"}, 3),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n"}, 1),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, None),
        ("", {}, None),
    ],
)
def test_a_cgroup_quota(tmp_path, membership, files, expected):
    files = files | {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert cpu_quota(str(tmp_path)) == expected
