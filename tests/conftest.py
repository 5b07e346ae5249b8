"""Tests marked `peer` skip when what they need is missing, unless GGMLQ_REQUIRE_PEERS is set."""

import os

import pytest
from hypothesis import HealthCheck, settings

from benchmarks.peers import UnavailableError

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("seeded")


def _skipping_if_unavailable(item):
    try:
        return (yield)
    except (UnavailableError, ModuleNotFoundError) as error:
        if os.environ.get("GGMLQ_REQUIRE_PEERS") or not item.get_closest_marker("peer"):
            raise
        pytest.skip(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from _skipping_if_unavailable(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _skipping_if_unavailable(item))
