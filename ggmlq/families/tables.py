"""Parts that many families' tables share."""

from typing import Any

from .family import Table


def module(source: str | list[str], target: str, *shape: str | int, **operations: Any) -> Table:
    sources = [f"{name}.weight" for name in ([source] if isinstance(source, str) else source)]
    return {"from": sources, "to": f"{target}.weight", "shape": shape, **operations}


def _weight(part: str) -> str:
    return f"{part}.weight"


def same_input(norm: str, *matrices: str) -> dict[str, str]:
    """For `Family.norm_before`."""
    return {_weight(matrix): _weight(norm) for matrix in matrices}


# For models that normalise before attention and before the feed-forward block.
PRE_NORM = {
    **same_input("attn_norm", "attn_q", "attn_k", "attn_v", "attn_qkv"),
    **same_input("ffn_norm", "ffn_up", "ffn_gate", "ffn_up_exps", "ffn_gate_exps"),
    **same_input("output_norm", "output"),
}
FEED_FORWARD = {"ffn_down.weight": ("ffn_up.weight", "ffn_gate.weight")}
