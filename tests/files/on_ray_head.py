"""Joining a cluster that starts with no worker. test_ray.py runs these, in a network namespace."""

import os
import subprocess
from pathlib import Path

import pytest

import ggmlq
from ggmlq import quantize_file
from ggmlq.remarks import watching
from ggmlq.run import ray_cluster
from testkit.ray_cluster import cluster_of, node_options
from testkit.support import COMMAND, refused


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(ggmlq.__file__).parents[1]), prepend=os.pathsep)
        with cluster_of(1, cpus=0) as nodes:
            yield nodes


def assert_is_the_local_file(model):
    quantize_file(model, "here.gguf", "q8_0")
    assert Path("out.gguf").read_bytes() == Path("here.gguf").read_bytes()


@pytest.mark.parametrize(
    "settings",
    [{}, {"RAY_AUTH_TOKEN": "another"}, {"RAY_AUTH_MODE": "disabled"}],
    ids=["none", "wrong", "disabled"],
)
def test_a_driver_without_the_token_is_told_how_to_get_it(cluster, model, settings):
    usual = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    done = subprocess.run(
        [*COMMAND, "quantize", model, "out.gguf", "q8_0", "--ray", cluster.address],
        env={**usual, "HOME": os.getcwd(), **settings},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    assert "needs a token" in done.stderr and "ray get-auth-token" in done.stderr, done.stderr


def test_waiting_for_a_worker_ends(cluster, model, monkeypatch):
    monkeypatch.setattr(ray_cluster, "_FIRST_WORKER_MINUTES", 0)
    with refused("No node with a CPU", "ray status"):
        quantize_file(model, "out.gguf", "q8_0", ray=cluster.address)


def test_a_worker_that_joins_later_does_the_work(cluster, model, monkeypatch):
    def scale_up(stage, done, total):
        if "Ray node" in stage and not cluster.worker_nodes:
            cluster.add_node(wait=False, **node_options(1))

    # The driver is as if in a shallow clone, whose version differs in all but the commit.
    monkeypatch.setattr(ray_cluster, "__version__", f"9+{ggmlq.__version__.split('+')[-1]}")
    with watching(scale_up):
        quantize_file(model, "out.gguf", "q8_0", ray=cluster.address)
    assert_is_the_local_file(model)


def test_nothing_is_uploaded_under_uv_run(cluster, model, monkeypatch):
    import ray
    from ray._private.runtime_env import uv_runtime_env_hook

    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "ggmlq"])
    with ray_cluster.connected(cluster.address, packs=False):
        assert not ray.get_runtime_context().runtime_env
        quantize_file(model, "out.gguf", "q8_0", ray=cluster.address)
    assert_is_the_local_file(model)
