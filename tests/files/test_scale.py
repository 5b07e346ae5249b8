"""Many shards, many threads and many layers; and edits that must not reach other tensors."""

import os
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import QType, Recipe, quantize_file
from ggmlq.files import descriptors
from ggmlq.files.input_file import InputFile
from ggmlq.kernels import pieces, threads
from ggmlq.kernels import threads as sharing
from ggmlq.kernels.cpu import cpu_quota
from ggmlq.model import views
from ggmlq.plan.estimate import Estimator
from testkit import checkpoints
from testkit.builders import transformer, weights, write_gguf, write_shards
from testkit.support import (
    needs_linux,
    needs_posix,
    plan,
    raw_tensors,
    refused,
    run_python,
    types_in,
)


@pytest.fixture
def no_weights_read(monkeypatch):
    def reader(*arguments):
        return lambda piece: pytest.fail("weights were read")

    monkeypatch.setattr(InputFile, "tensor_reader", reader)


def write_many_shards(count):
    tensors = {f"t{n:03}.weight": weights(2, 32, seed=n) for n in range(count)}
    return tensors, write_shards("in", tensors, {"general.architecture": "x"}, [1] * (count - 1))


@needs_posix
def test_300_shards_in_and_out_with_64_descriptors():
    tensors, paths = write_many_shards(300)
    done = run_python(
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))\n"
        "ggmlq.quantize_file(sys.argv[1], 'out.gguf', 'q8_0', keep_split=True, threads=64)",
        paths[0],
    )
    assert done.stderr == ""
    expected = {name: ggmlq.quantize_array(x, "q8_0").tobytes() for name, x in tensors.items()}
    assert raw_tensors("out-00001-of-00300.gguf") == expected


def test_a_shard_that_changes_while_it_is_closed_is_noticed(monkeypatch):
    monkeypatch.setattr(descriptors, "_share_of_limit", lambda: 8)
    _, paths = write_many_shards(20)
    with ggmlq.open_model(paths[0]) as model:
        os.utime(paths[-1], (0, 0))
        with pytest.raises(ggmlq.GgmlqError, match=r"00020-of-00020\.gguf changed"):
            model.tensors[-1].read()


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


def test_planning_a_size_reports_progress_and_can_be_stopped(model):
    calls = []
    plan(model, "6bpw", progress=lambda done, total: calls.append(done))
    assert len(calls) > 20 and set(calls) == {0}
    with refused(error=ZeroDivisionError):
        plan(model, "6bpw", progress=lambda done, total: 1 / done)


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_unreachable_size_or_a_missing_folder_is_refused_unread(model, no_weights_read, dry_run):
    for target in ("45bpw", "0.5bpw"):
        with refused("reachable range"):
            quantize_file(model, "out.gguf", target, dry_run=dry_run)
    for target in ("6bpw", "q8_0"):
        with refused("does not exist"):
            quantize_file(model, "missing/out.gguf", target, dry_run=dry_run)


@needs_linux
@pytest.mark.parametrize("target, dry_run", [("6bpw", False), ("q8_0", True)])
def test_a_read_only_folder_is_refused_unread(model, no_weights_read, target, dry_run):
    with refused("read-only"):
        quantize_file(model, "/proc/out.gguf", target, dry_run=dry_run)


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


@pytest.mark.parametrize("preset", ["q4_k_m", "q4_k_s", "q3_k_m"])
@pytest.mark.parametrize(
    "options",
    [{"exclude": r"blk\.[01]\."}, {"tensor_type": {r"blk\.[01]\.": "q8_0"}}, {"keep_split": True}],
    ids=str,
)
def test_no_other_tensor_changes_its_type(preset, options):
    tensors, metadata = transformer(layers=16, hollow=True)
    write_gguf("in.gguf", dict(sorted(tensors.items())), metadata)  # blk.10 before blk.2
    plain, changed = types_in(plan("in.gguf", preset)), types_in(plan("in.gguf", preset, **options))
    others = [name for name in plain if not name.startswith(("blk.0.", "blk.1."))]
    assert [changed[name] for name in others] == [plain[name] for name in others]


def with_keys(architecture, **keys):
    tensors, metadata = transformer(architecture, layers=12, width=32, rows=2)
    keys = {f"{architecture}.{key.replace('__', '.')}": value for key, value in keys.items()}
    return write_gguf("in.gguf", tensors, metadata | keys)


@pytest.mark.parametrize(
    "architecture, keys, fine, wrong",
    [
        ("gemma2", {}, "0-3,6-10", "0,2-11"),
        ("gemma3", {}, "6-11,0-4", "0-3,5-11"),
        ("gemma3", {}, "0-3,6-11", "5,0-4"),
        ("gemma3", {"attention__sliding_window_pattern": 3}, "0-2,6-11", "1-11"),
        ("modern-bert", {}, "0,2,1,3-11", "1-11"),
        ("qwen35", {}, "0-3,8-11", "0-1,3-11"),
        ("smollm3", {}, "4-11", "3-11"),
        ("new", {"full_attention_interval": 2}, "2-11", "1-11"),
        ("deepseek2", {"leading_dense_block_count": 2}, "1-11", "2,0-1"),
        ("glm4moe", {"nextn_predict_layers": 1}, "1-11", "11,0-10"),
        ("gemma4", {"attention__shared_kv_layers": 4}, "0-11", "0-10"),
    ],
)
def test_layers_that_the_runtime_knows_by_number(architecture, keys, fine, wrong):
    source = with_keys(architecture, **keys)
    assert plan(source, Recipe("copy", keep_layers=fine)).tensors
    with refused("in.gguf", "cannot take these layers"):
        plan(source, Recipe("copy", keep_layers=wrong))


def test_counts_and_flags_follow_the_layers():
    flags = [n % 3 == 0 for n in range(12)]
    counts = {"leading_dense_block_count": 3, "nextn_predict_layers": 1}
    source = with_keys("gemma3", attention__sliding_window_pattern=flags, **counts)
    quantize_file(source, "out.gguf", "copy", prune_layers="1,11")
    with ggmlq.open_model("out.gguf") as model:
        assert [model.metadata[f"gemma3.{key}"] for key in counts] == [2, 0]
        assert model.metadata["gemma3.attention.sliding_window_pattern"] == flags[:1] + flags[2:11]


def test_the_limit_on_layers():
    write_gguf("last.gguf", {"blk.65535.ffn_up.weight": weights(2, 32)})
    assert plan("last.gguf", "q8_0").tensors[0].qtype is QType.Q8_0
    write_gguf("named.gguf", {"blk.65536.ffn_up.weight": weights(2, 32)})
    write_gguf("stated.gguf", {}, {"general.architecture": "x", "x.block_count": 65537})
    for path in ("named.gguf", "stated.gguf"):
        with refused(path, "65537 layers", "65536"):
            ggmlq.open_model(path)


def bits_by_name(tensors, target, metadata=None):
    report = plan(write_gguf("in.gguf", tensors, metadata), target)
    return {tensor.name: tensor.qtype.bits_per_weight for tensor in report.tensors}


@pytest.mark.parametrize("empty", [np.s_[::2], np.s_[1::2], np.s_[8:]], ids=str)
def test_a_size_target_looks_past_rows_of_zeros(empty):
    tensors = {f"t{n}.weight": weights(512, 256, seed=n) for n in range(4)}
    tensors["t0.weight"][empty] = 0
    assert bits_by_name(tensors, "5.6bpw")["t0.weight"] >= 4.5


@pytest.mark.parametrize("key", [{"new.attention.causal": False}, {"new.pooling_type": 1}])
def test_an_encoders_embedding_is_no_output_matrix(key):
    tensors, metadata = transformer("new", layers=4, rows=64, tied=True)
    as_output = bits_by_name(tensors, "6bpw", metadata)["token_embd.weight"]
    assert bits_by_name(tensors, "6bpw", metadata | key)["token_embd.weight"] < as_output


def test_other_stacks_are_judged_as_the_main_one_is():
    tensors, metadata = transformer("t5", layers=6, rows=64)
    renamed = {name.replace("blk.", "enc.blk."): values for name, values in tensors.items()}
    main, other = bits_by_name(tensors, "900KB", metadata), bits_by_name(renamed, "900KB", metadata)
    same = [other[name.replace("blk.", "enc.blk.")] == bits for name, bits in main.items()]
    assert sum(same) >= len(same) - 2  # the longer names take a few bytes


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
