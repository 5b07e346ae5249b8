"""Matrices that read the same input, which llama.cpp's converter now joins.

Every build of llama.cpp that knows the architecture takes the parts, so ggmlq converts to those.
Only newer builds take the joined matrix.
"""

from dataclasses import replace
from typing import NamedTuple

from ..model import views
from ..model.model import LazyModel
from ..model.tensor import LazyTensor


class Joint(NamedTuple):
    parts: tuple[str, str]
    second_rows: str  # This key of the metadata counts the rows of the second part.


JOINED = {
    "attn_qkv_gate": Joint(("attn_qkv", "attn_gate"), "ssm.inner_size"),
    "ssm_beta_alpha": Joint(("ssm_beta", "ssm_alpha"), "ssm.time_step_rank"),
    "hc_attn_down_inject": Joint(("hc_attn_down", "hc_attn_inject"), "hyper_connection.count"),
    "hc_ffn_down_inject": Joint(("hc_ffn_down", "hc_ffn_inject"), "hyper_connection.count"),
}


def parts_of(tensor: LazyTensor, model: LazyModel) -> list[LazyTensor]:
    """Returns the two parts of a joined matrix, and any other tensor as it is."""
    whole = tensor.name.removesuffix(".weight").rpartition(".")[2]
    if whole not in JOINED or len(tensor.shape) != 2:
        return [tensor]
    rows = tensor.shape[0]
    cut = rows - model.count_setting(JOINED[whole].second_rows)
    if not 0 < cut < rows:
        return [tensor]
    return [
        replace(
            views.sliced(tensor, *span),
            name=tensor.name.replace(whole, part),
            former_name=tensor.former_name and tensor.former_name.replace(whole, part),
        )
        for part, span in zip(JOINED[whole].parts, [(0, cut), (cut, rows)], strict=True)
    ]


def with_same_input(name: str) -> list[str]:
    """Returns the names that a matrix, joined or a part, has in the other form."""
    layer, _, own = name.removesuffix(".weight").rpartition(".")
    others = JOINED[own].parts if own in JOINED else [w for w in JOINED if own in JOINED[w].parts]
    return [f"{layer}.{other}.weight" for other in others]
