"""Unless a test here is marked `peer`, it runs as without the `llama` extra."""

import pytest

from ggmlq.measuring import child
from testkit.builders import transformer, write_gguf

from .folders import NAMED


@pytest.fixture(autouse=True)
def _without_llama(request, monkeypatch):
    if not request.node.get_closest_marker("peer"):
        monkeypatch.setattr(child, "find_spec", lambda name: None)


@pytest.fixture
def named(tensors):
    return write_gguf("in.gguf", tensors, transformer(layers=4)[1] | NAMED)
