"""What a tensor is to its model. Its family says so on opening, and nothing later parses a name."""

import re
from enum import StrEnum
from typing import NamedTuple

MAIN_STACK = "blk"

_LAYER_IN_NAME = re.compile(r"(?:^|[./])(?:blk\.|blocks\.|layers\.|h\.?)([0-9]{1,9})[./]")


class Role(StrEnum):
    OUTPUT = "output"
    EMBEDDING = "embedding"
    Q = "Q"
    K = "K"
    V = "V"
    QKV = "QKV"
    O = "O"  # noqa: E741
    UP = "up"
    GATE = "gate"
    DOWN = "down"
    OTHER = "other"


class Tags(NamedTuple):
    """`enc.blk.3.attn_q.weight` is the part `attn_q.weight` of layer 3 in the stack `enc.blk`."""

    stack: str = ""  # empty outside the layers
    layer: int | None = None
    part: str = ""
    role: Role = Role.OTHER
    like: Role | None = None  # for a size target, where llama-quantize's mixtures give it no role
    kept: str | None = None  # why no preset or rule converts it
    locked: bool = False  # and `include` does not either
    native: bool = False  # trained in its quantized type, so no other type holds it better

    @property
    def block(self) -> int | None:
        """The layer, in the stack that llama.cpp counts."""
        return self.layer if self.stack == MAIN_STACK else None


def position_of(name: str) -> Tags:
    """The stack, layer and part, in any container's naming."""
    match = _LAYER_IN_NAME.search(name)
    if match is None:
        return Tags(part=name)
    return Tags(name[: match.start(1)].removesuffix("."), int(match[1]), name[match.end() :])
