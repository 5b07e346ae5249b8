"""A Ray cluster of several nodes on this machine, in a network namespace with only loopback."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from .peers import UnavailableError

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes a node's address loopback
    "RAY_memory_monitor_refresh_ms": "0",  # other programs' memory is no reason to kill workers
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_enable_metrics_collection": "0",
    "RAY_health_check_timeout_ms": "60000",
}
_AGENT_PORTS = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")


def isolated(*command: object) -> list[str]:
    """The command, to be run in a new namespace."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        raise UnavailableError("a network namespace needs Linux's `unshare` and `ip`")
    flags = "-n" if os.geteuid() == 0 else "-rn"
    prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    trial = subprocess.run([*prefix, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise UnavailableError(f"this system gives no network namespace: {trial.stderr.strip()}")
    return [*prefix, *map(str, command)]


def _require_isolation() -> None:
    links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True).splitlines()
    if [line.split(": ")[1] for line in links] != ["lo"]:
        raise RuntimeError("Ray is only started in a namespace; run this through `isolated`.")


def node_options(number: int, cpus: int = 1) -> dict[str, Any]:
    """A node waits only 15 s for agents that choose their own ports. Here, every port is free."""
    ports = {f"{name}_port": 7000 + 10 * number + n for n, name in enumerate(_AGENT_PORTS)}
    without = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
    return {"num_cpus": cpus, **ports, **without}


@contextmanager
def cluster_of(nodes: int, cpus: int = 1) -> Iterator[Any]:
    """The first node is the head. Ray makes the cluster's token, in a temporary home folder."""
    _require_isolation()
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, _SETTINGS, RAY_TMPDIR=folder, HOME=folder),
    ):
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            # Even with no dashboard, its process starts, and asks which cloud it is in.
            with mock.patch("ray._private.node.Node.start_api_server"):
                for number in range(nodes):
                    cluster.add_node(wait=False, **node_options(number, cpus))
            cluster.wait_for_nodes(timeout=300)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
