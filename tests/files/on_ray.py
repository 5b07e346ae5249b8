"""Cases that share one cluster of two nodes. test_ray.py runs them, in a network namespace."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ggmlq
from ggmlq import quantize_file, release_model
from ggmlq.measuring import child
from ggmlq.run import ray_cluster
from testkit import builders, checkpoints, seeing
from testkit.calibrations import calibration
from testkit.hub_server import serving
from testkit.ray_cluster import cluster_of
from testkit.support import COMMAND, contents, refused


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("hub")) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(hub):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(ggmlq.__file__).parents[1]), prepend=os.pathsep)
        for name in [name for name in os.environ if name.startswith("HF_")]:
            patch.delenv(name)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        with cluster_of(2) as nodes:
            nodes.connect()
            yield nodes


def assert_as_locally(cluster, source, target, progress=None, placement=None, **options):
    there = quantize_file(
        source, "out.gguf", target, ray=cluster.address, placement=placement, progress=progress,
        force=True,
        **options,
    )  # fmt: skip
    written = Path("out.gguf").read_bytes()
    here = quantize_file(source, "out.gguf", target, force=True, **options)
    assert written == Path("out.gguf").read_bytes()
    assert replace(there, seconds=0).to_dict() == replace(here, seconds=0).to_dict()


def test_a_model_with_a_projector(cluster):
    seeing.smolvlm(Path("seer"))
    assert_as_locally(cluster, "seer", "q8_0")


def test_the_command(cluster, model):
    def command(address):
        words = ["quantize", model, "ray.gguf", "q4_k_m", "--quiet", "--ray", address]
        return subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=600)

    done = command(cluster.address)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    quantize_file(model, "here.gguf", "q4_k_m")
    assert Path("ray.gguf").read_bytes() == Path("here.gguf").read_bytes()
    Path("ray.gguf").unlink()
    done = command("127.0.0.1:1")
    assert done.returncode == 1 and "cannot be joined" in done.stderr


def test_an_adapter_and_estimated_importance(cluster):
    checkpoints.checkpoint(Path("model"))
    module = "model.layers.0.mlp.up_proj"
    shapes = {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (96, 4)}
    checkpoints.adapter(Path("adapter"), shapes)
    assert_as_locally(cluster, "model", "iq4_nl", placement="pack", lora=("adapter", 0.5))


def test_workers_stream_from_the_hub(cluster, hub):
    checkpoints.checkpoint(hub.folder)
    assert_as_locally(cluster, "hf://o/n", "q8_0", stream=True)


def test_a_release_with_error_feedback(cluster, model, tensors, monkeypatch):
    monkeypatch.setattr(child, "find_spec", lambda name: None)
    builders.write_gguf("calibration.gguf", *calibration(tensors))
    for folder, address in (("here", None), ("there", cluster.address)):
        release_model(model, folder, ["q4_k_m", "iq3_s"], imatrix="calibration.gguf", ray=address)
    files = [{k: v for k, v in contents(f).items() if ".gguf" in k} for f in ("here", "there")]
    assert files[0] == files[1] and len(files[0]) == 2


def test_the_first_fault_in_the_model_is_raised(cluster):
    tensors, metadata = builders.transformer(layers=4)
    for layer in (1, 3):
        tensors[f"blk.{layer}.attn_q.weight"][2, 5] = np.nan
    builders.write_gguf("in.gguf", tensors, metadata)
    with refused("blk.1.attn_q.weight", error=ValueError):
        quantize_file("in.gguf", "out.gguf", "q8_0", ray=cluster.address)


def test_nodes_that_cannot_work_are_reported_first(cluster, model, monkeypatch):
    def run(source):
        quantize_file(source, "out.gguf", "q8_0", ray=cluster.address, progress=pytest.fail)

    with open(model, "rb") as file, refused("Ray node", "Each node needs the source"):
        run(f"/dev/fd/{os.dup2(file.fileno(), 900)}")  # a path that only this process has
    os.close(900)

    def stamps_of_an_older_file(source, stamps_of=ray_cluster.source_stamps):
        os.utime(model, (1, 1))
        return stamps_of(source)

    monkeypatch.setattr(ray_cluster, "source_stamps", stamps_of_an_older_file)
    with refused("Ray node", "in.gguf is not the driver's file"):
        run(model)
    monkeypatch.setattr(ray_cluster, "__version__", "99.0")
    with refused("Ray node", f"has ggmlq {ggmlq.__version__}", "99.0"):
        run(model)


def test_ctrl_c_and_resuming(cluster, model):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    options = {"ray": cluster.address, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        quantize_file(model, "out.gguf", "q4_k_m", progress=interrupt, **options)
    assert "Resumed" in " ".join(quantize_file(model, "out.gguf", "q4_k_m", **options).notices)
    quantize_file(model, "here.gguf", "q4_k_m")
    assert Path("out.gguf").read_bytes() == Path("here.gguf").read_bytes()


def test_a_node_is_killed_part_way(cluster):
    """The last case, since it leaves one node."""
    builders.write_gguf("in.gguf", *builders.transformer(layers=4, rows=1024))
    counts = []

    def kill(done, total):
        counts.append(done)
        if done > total / 5 and cluster.worker_nodes:
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)

    assert_as_locally(cluster, "in.gguf", "iq3_s", progress=kill)
    assert not cluster.worker_nodes and counts == sorted(counts)
