"""Calibrating and evaluating in little memory, and on a GPU, which is a mock here."""

import os
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ggmlq import QType, calibrate_model, evaluate_models, quantize_file, release_model
from ggmlq.calibration.approach import choose_approach
from ggmlq.calibration.generation import ChunkShape
from ggmlq.calibration.passes import Request, measure
from ggmlq.calibration.workspace import Workspace
from ggmlq.errors import KilledError, RuntimeFailedError
from ggmlq.files.scratch import scratch_folder
from ggmlq.measuring import gpu
from ggmlq.measuring.child import run_model
from ggmlq.measuring.gpu import Gpu, place
from ggmlq.measuring.loaded_model import LoadedModel, ModelFile
from ggmlq.measuring.memory import ALL_LAYERS, PROGRAM, Footprint, Placement, free_memory
from ggmlq.measuring.texts import read_text_file
from ggmlq.model.tensor import Role, Tags, TensorInfo
from ggmlq.remarks import collecting
from ggmlq.runtimes.cache import Cache, CachedLayer
from ggmlq.source import SourceSpec
from testkit import runnable
from testkit.builders import write_gguf
from testkit.support import refused, warned

peer = pytest.mark.peer
MiB, GiB = 1 << 20, 1 << 30
DEFAULT_SHAPE = ChunkShape(64, 512)


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_free_memory_is_the_least_that_the_machine_and_the_cgroups_leave():
    write_files({"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n"})
    assert free_memory(".") == 8000 << 10
    write_files(
        {
            "proc/self/cgroup": "0::/outer/inner\n",
            "sys/fs/cgroup/outer/inner/memory.max": "max\n",
            "sys/fs/cgroup/outer/memory.max": "5000\n",
            "sys/fs/cgroup/outer/memory.stat": "anon 1000\nfile 3000\nshmem 200\nanon_thp 7\n",
        }
    )
    assert free_memory(".") == 3800
    write_files(
        {
            "proc/self/cgroup": "4:memory:/docker/1f\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "3000\n",
            "sys/fs/cgroup/memory/memory.stat": "rss 9\ntotal_cache 1500\ntotal_rss 1000\n",
        }
    )
    assert free_memory(".") == 2000


def footprint_of(path):
    model = SourceSpec(path).open()
    model.close()
    return Footprint.of(model)


def test_a_footprint_counts_the_cache_and_only_the_experts_that_run():
    tensors, metadata = runnable.decoder(experts=4)
    write_gguf("in.gguf", tensors, metadata)
    known = footprint_of("in.gguf")
    assert known.weights == sum(x.nbytes for x in tensors.values())
    assert known.layers == (sum(x.nbytes for n, x in tensors.items() if "blk.0" in n),) * 2
    assert known.cache(300) == 2 * 512 * 2 * 2 * runnable.WIDTH
    in_layers = sum(x.size // (1 + ("exps" in n)) for n, x in tensors.items() if "blk" in n)
    assert known.multiplications == in_layers + tensors["output.weight"].size


def smollm2(layers=24):
    """The footprint and the matrices of SmolLM2-1.7B, with so many layers."""
    layer, head = 128 * MiB, 192 * MiB
    cache = Cache((CachedLayer(8192, 0),) * layers)
    known = Footprint((layer,) * layers, head, layers * layer + head, cache, 8192, 131072, 196608)
    matrices = [
        TensorInfo("", (1, 8192 if role is Role.DOWN else 2048), QType.BF16, tags=tags)
        for n in range(layers)
        for role in (Role.Q, Role.K, Role.V, Role.O, Role.GATE, Role.UP, Role.DOWN)
        for tags in [Tags("blk", n, role=role)]
    ]
    return known, matrices


def approach_for(layers, spare, writes=True):
    known, matrices = smollm2(layers)
    placement = Placement(known, known.weights + spare)
    return choose_approach(placement, matrices, DEFAULT_SHAPE, 1, writes=writes)


def test_less_memory_takes_a_slower_approach():
    plenty, little, none = (approach_for(24, spare) for spare in (16 * GiB, GiB, -1600 * MiB))
    assert (plenty.sequences, plenty.cuts) == (32, None)
    assert 3 < little.sequences < 12 and little.cuts and little.memory <= GiB
    assert none.sequences == 0 and none.memory <= GiB
    assert max(np.diff([0, *none.cuts, 24])) * 128 * MiB + none.memory <= 1664 * MiB


@pytest.mark.parametrize("writes", [True, False])
def test_more_layers_take_no_more_memory(writes):
    for layers in (12, 24, 48):
        approach = approach_for(layers, GiB, writes)
        assert approach.memory <= GiB and bool(approach.sequences) == writes


def placed(monkeypatch, found, memory=64 * GiB, asked=None):
    monkeypatch.setattr(gpu, "find_gpu", lambda: found)
    return place(smollm2()[0], memory, asked).gpu_layers


def test_as_many_layers_as_fit_go_to_the_gpu(monkeypatch):
    on = partial(placed, monkeypatch)
    assert [on(Gpu(size * GiB)) for size in (0, 2, 4, 8)] == [0, 6, 13, ALL_LAYERS]
    assert on(None) == on(Gpu(8 * GiB), asked=0) == 0 and on(Gpu(GiB), asked=20) == 20
    # What stays with the CPU must fit there, since only the CPU alone runs in stages.
    assert on(Gpu(8 * GiB), GiB) == ALL_LAYERS
    assert on(Gpu(4 * GiB), GiB) == on(Gpu(8 * GiB, is_shared=True), 2 * GiB) == 0
    with collecting() as remarks:
        assert on(None, asked=5) == 0
    assert "no GPU" in remarks.warnings[0]


def dies_unless(is_on_cpu, file):
    if not (is_on_cpu and file.placement.gpu_layers == 0):
        os.write(2, b"ggml.c:12: GGML_ASSERT(buffer) failed\n")
        os._exit(134)
    return "ran"


def test_what_fails_on_a_gpu_runs_on_the_cpu():
    file = ModelFile("a.gguf", "a.gguf", 1, placement=Placement(gpu_layers=3))
    with collecting() as remarks:
        assert run_model(partial(dies_unless, True), file) == "ran"
    assert "on the CPU" in remarks.warnings[0] and "GGML_ASSERT" in remarks.warnings[0]
    with refused("GGML_ASSERT", error=RuntimeFailedError):
        run_model(partial(dies_unless, False), replace(file, placement=Placement()))


def test_a_killed_search_for_the_gpu_is_not_taken_for_a_broken_driver(monkeypatch):
    failures = [RuntimeFailedError("aborted"), KilledError("killed")]

    def fail(*_):
        raise failures.pop(0)

    monkeypatch.setattr(gpu, "find_spec", lambda name: True)
    monkeypatch.setattr(gpu, "run_in_child", fail)
    assert gpu.find_gpu.__wrapped__() is None
    with pytest.raises(KilledError):
        gpu.find_gpu.__wrapped__()


@pytest.mark.parametrize("keywords", [{"memory": "lots"}, {"memory": 0}, {"gpu_layers": -1}])
def test_unusable_options(keywords):
    with refused(*keywords):
        calibrate_model("in.gguf", "out.gguf", **keywords)


@pytest.fixture
def text():
    Path("text.txt").write_bytes(np.random.default_rng(0).integers(33, 92, 2100, np.uint8).data)
    return "text.txt"


@peer
@pytest.mark.parametrize(
    ("settings", "chunk_size"),
    [({}, 128), ({"experts": 4}, 512), ({"pooling_type": 1}, 512), ({"tied": True}, 1024)],
)
def test_stages_give_the_same_calibration(text, settings, chunk_size):
    runnable.write_decoder("in.gguf", context_length=1024, **settings)
    for name, memory in (("whole.gguf", "8G"), ("staged.gguf", "1M")):
        options = {"tokens": 2048, "chunk_size": chunk_size, "threads": 1, "memory": memory}
        calibrate_model("in.gguf", name, text=text, **options)
    assert Path("staged.gguf").read_bytes() == Path("whole.gguf").read_bytes()
    assert sorted(os.listdir()) == ["in.gguf", "staged.gguf", "text.txt", "whole.gguf"]


@peer
@pytest.mark.parametrize("settings", [{}, {"pooling_type": 1}])
def test_stages_give_the_same_evaluation(text, settings):
    runnable.write_decoder("in.gguf", **settings)
    quantize_file("in.gguf", "q.gguf", "q5_0", threads=1)
    whole, staged = (
        evaluate_models("in.gguf", "q.gguf", text=text, tokens=1024, threads=1, memory=memory)
        for memory in ("8G", "1M")
    )
    assert staged.models == whole.models


def fetched(room, file):
    """Calibrate, and count the bytes of weights fetched if the least recently used leave first."""
    held, sizes, stops_at = OrderedDict(), [], LoadedModel._stops_at

    def counting(loaded, node):
        stops = stops_at(loaded, node)
        for weight in node.sources if stops or node.is_computed else ():
            if weight.is_weight and held.pop(weight.name, None) is None:
                sizes.append(weight.memory().size)
            if weight.is_weight:
                held[weight.name] = weight.memory().size
            while sum(held.values()) > room:
                held.popitem(last=False)
        return stops

    LoadedModel._stops_at = counting
    with scratch_folder(".") as folder:
        measure(Request([read_text_file("text.txt", 2048)], 2048, 64), Workspace(folder), file)
    return sum(sizes)


@peer
def test_a_model_of_twice_the_memory_is_fetched_a_few_times(text):
    tensors, metadata = runnable.decoder(block_count=4)
    first = {name: x for name, x in tensors.items() if name.startswith("blk.0.")}
    tensors |= {name.replace("0", str(n)): x for n in range(4) for name, x in first.items()}
    write_gguf("in.gguf", tensors, metadata)
    known = footprint_of("in.gguf")
    room, times = known.weights // 2, []
    for placement in (Placement(), Placement(known, known.reading() + room)):
        file = ModelFile("in.gguf", "in.gguf", 1, placement=placement, scratch=".")
        times.append(run_model(partial(fetched, room), file) / known.weights)
    assert times[0] > 32 and 2 < times[1] < 8


@peer
def test_a_model_writes_in_little_memory_and_else_reads_the_manual(cli):
    runnable.write_decoder("in.gguf")
    command = "calibrate in.gguf out.gguf --tokens 1024 --threads 1 --force --memory"
    status, out, err = cli(command, PROGRAM + MiB)
    assert status == 0 and "1,024 tokens of the model's own text" in out
    assert (
        all(word in err for word in ("will take", "of disk", "of memory")) and "--text" not in err
    )
    report = calibrate_model("in.gguf", "out.gguf", tokens=512, threads=1, force=True, memory="1M")
    assert report.texts == ("the Python manual",) and warned(report, "1.0 MB", "text")


@peer
@pytest.mark.parametrize("writes", [True, False])
def test_a_release_calibrates_again_once_the_model_has_room_to_write(writes):
    def release(memory):
        release_model("in.gguf", "out", "q4_0", tokens=128, threads=1, memory=memory)
        return {path.name: path.stat().st_mtime_ns for path in Path("out").glob("*.gguf")}

    write_gguf("in.gguf", *(runnable.decoder() if writes else runnable.encoder_and_decoder()))
    first = release("1M")
    assert len(first) == 2 and release("2M") == first
    second = release("8G")
    assert {second[name] != first[name] for name in first} == {writes}
    assert ("the Python manual" in Path("out/README.md").read_text()) != writes
    assert release("1M") == second
