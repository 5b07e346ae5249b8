"""Tests marked `peer` run only when GGMLQ_REQUIRE_PEERS is set; then a missing peer fails them."""

import os

import pytest
from hypothesis import HealthCheck, settings

WITH_PEERS = bool(os.environ.get("GGMLQ_REQUIRE_PEERS"))
REASON = "needs another program or a download; .ci/run installs those and runs it"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("peer") and not WITH_PEERS:
            item.add_marker(pytest.mark.skip(reason=REASON))


def pytest_terminal_summary(terminalreporter):
    if not WITH_PEERS:
        terminalreporter.write_line(f"Skipped: each test marked `peer` {REASON}.")
