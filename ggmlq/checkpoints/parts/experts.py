"""What the mixtures of experts share.

However a checkpoint stores them, the tables see one stack for each projection of a layer, such as
`model.layers.0.mlp.experts.gate_proj.weight` of shape (experts, outputs, inputs).
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...errors import BadValueError, printable, quoted
from ...model import views
from ...model.metadata import Kind, Value
from ...model.tensor import LazyTensor
from ...remarks import warn
from ...settings import Settings
from ..family import Checkpoint, Table
from .tables import module, varied

LAYER = "model.layers.{n}"
MLP = f"{LAYER}.mlp"
_WIDTH = "hidden_size"
_MOST_EXPERTS, _MOST_IN_OLDER_BUILDS = 1024, 512
_SINGLE = re.compile(r"(.*\.experts)\.(0|[1-9][0-9]{0,8})\.((?:gate|up|down)_proj\.weight)", re.S)
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?", re.S)
_PREDICTOR = re.compile(r"(?:model\.)?layers\.([0-9]{1,9})\.eh_proj\.weight")
_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_PROJECTION = re.compile(r"(?<=[0-9]\.)w[123]\b")
# With this change, the norm before the feed-forward block has the name that transformers gives it.
POST_ATTENTION_NORM = {"ffn_norm": {"to": "blk.{n}.post_attention_norm.weight"}}


def feed_forward_rules(
    source: str, ending: str, inner: str, *experts: str, **operations: Any
) -> list[Table]:
    """Returns the rules for one gated block, or for a stack of them."""
    shapes = {"gate": (inner, _WIDTH), "up": (inner, _WIDTH), "down": (_WIDTH, inner)}
    return [
        module(f"{source}.{x}_proj", f"blk.{{n}}.ffn_{x}{ending}", *experts, *shape, **operations)
        for x, shape in shapes.items()
    ]


def routed_rules(count: str, inner: str, router: str = "gate", **operations: Any) -> list[Table]:
    return [
        module(
            f"{MLP}.{router}", "blk.{n}.ffn_gate_inp", count, _WIDTH, float32=True, **operations
        ),
        *feed_forward_rules(f"{MLP}.experts", "_exps", inner, count, **operations),
    ]


def with_feed_forward(table: Table, rules: list[Table], metadata: Table) -> Table:
    """Returns a dense model's table with other feed-forward blocks."""
    dense = dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"])
    return varied(table, changes=dense, rules=rules, metadata=metadata)


def check_expert_counts(config: Settings, count: str, used: str = "num_experts_per_tok") -> None:
    """Refuses the numbers of experts on which llama.cpp aborts."""
    experts = config.count(count)
    config.count(used, most=experts)
    if experts > _MOST_EXPERTS:
        raise config.error(
            f"{config.name(count)} is {experts}, and llama.cpp aborts on more than {_MOST_EXPERTS} "
            "experts. Prune some, or use another runtime"
        )
    if experts > _MOST_IN_OLDER_BUILDS:
        warn(f"Older builds of llama.cpp, such as 9222, abort on {experts} experts.")


def named_projections(name: str) -> str:
    """Returns the name with an expert's w1, w2 or w3 as gate_proj, down_proj or up_proj."""
    return _PROJECTION.sub(lambda found: _PROJECTIONS[found[0]], name)


def numbered_projections(name: str) -> str:
    for short, usual in _PROJECTIONS.items():
        name = name.replace(f".{usual}.", f".{short}.")
    return name


def stacked_experts(stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
    """Returns the tensors with each projection's experts as one stack."""
    where = printable(checkpoint.folder.path)
    singles: dict[str, dict[int, LazyTensor]] = {}
    tensors = []
    for tensor in stored:
        if single := _SINGLE.fullmatch(tensor.name):
            singles.setdefault(f"{single[1]}.{single[3]}", {})[int(single[2])] = tensor
        elif fused := _FUSED.fullmatch(tensor.name):
            tensors += _unfused(tensor, fused[1], fused[2], where)
        else:
            tensors.append(tensor)
    for tensor in tensors:
        if tensor.name in singles:
            raise misshapen(where, tensor, "and its experts are also stored one by one")
    return tensors + [_stack(name, experts, where) for name, experts in singles.items()]


def misshapen(where: str, tensor: LazyTensor, problem: str) -> BadValueError:
    name = quoted(tensor.checkpoint_names[0])
    return BadValueError(f"{where}: tensor {name} has shape {tensor.shape}, {problem}.")


def _unfused(stack: LazyTensor, owner: str, parameter: str, where: str) -> list[LazyTensor]:
    if len(stack.shape) != 3 or not stack.size:
        raise misshapen(where, stack, "and is no stack of matrices")
    if parameter == "down_proj":
        return [replace(stack, name=f"{owner}.down_proj.weight")]
    if stack.shape[1] % 2:
        raise misshapen(where, stack, "which does not halve into a gate and an up projection")
    half = stack.shape[1] // 2
    return [
        replace(views.runs_in_each(stack, 2 * half, first, half), name=f"{owner}.{x}_proj.weight")
        for x, first in (("gate", 0), ("up", half))
    ]


def _stack(name: str, by_number: dict[int, LazyTensor], where: str) -> LazyTensor:
    last = by_number[max(by_number)]
    if len(last.shape) != 2 or not last.size:
        raise misshapen(where, last, "and is no matrix")
    experts = []
    for number in range(len(by_number)):
        if number not in by_number:
            raise BadValueError(
                f"{where}: expert {number} is missing, beside {quoted(last.checkpoint_names[0])}. "
                "Is the checkpoint complete?"
            )
        experts.append(by_number[number])
        if experts[-1].shape != last.shape:
            raise misshapen(where, experts[-1], f"and another expert's is {last.shape}")
    return replace(views.stacked(experts), name=name, shape=(len(experts), *last.shape))


def predictor_layers(stored: list[LazyTensor], config: Settings) -> list[int]:
    """Returns the numbers of the multi-token prediction layers, which fine-tunes often lose."""
    numbers = {int(found[1]) for tensor in stored if (found := _PREDICTOR.fullmatch(tensor.name))}
    return sorted(number for number in numbers if number >= config.count("num_hidden_layers"))


# In DeepSeek and GLM, the first layers are dense, and the others have routed and shared experts.


def _is_dense(config: Settings, layer: int) -> bool:
    return layer < config.count("first_k_dense_replace", least=0)


def is_routed(config: Settings, layer: int) -> bool:
    return not _is_dense(config, layer)


def with_dense_then_routed(table: Table, is_biased: Callable[[Settings, int], bool]) -> Table:
    count, inner = "n_routed_experts", "moe_intermediate_size"
    shared = f"n_shared_experts * {inner}"
    rules = [
        *feed_forward_rules(MLP, "", "intermediate_size", in_layers=_is_dense),
        *routed_rules(count, inner, in_layers=is_routed),
        *feed_forward_rules(f"{MLP}.shared_experts", "_shexp", shared, in_layers=is_routed),
        {
            "from": f"{MLP}.gate.e_score_correction_bias",
            "to": "blk.{n}.exp_probs_b.bias",
            "shape": [count],
            "in_layers": is_biased,
        },
    ]
    metadata = {
        "expert_count": count,
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_count": "n_shared_experts",
        "expert_feed_forward_length": inner,
        "expert_weights_scale": {"float": "routed_scaling_factor"},
    }
    return with_feed_forward(table, rules, metadata)


def routing_values(config: Settings, *, sigmoid: bool, grouped: bool) -> dict[str, Value]:
    check_expert_counts(config, "n_routed_experts")
    config.positive("routed_scaling_factor")  # llama.cpp would take 0 for 1.
    counts = {
        "leading_dense_block_count": config.count("first_k_dense_replace", least=0),
        "expert_gating_func": 2 if sigmoid else 1,
    }
    if config.count("n_routed_experts") > 1:
        groups, used = expert_groups(config) if grouped else (1, 1)
        counts |= {"expert_group_count": groups, "expert_group_used_count": used}
    values = {key: Value.of(Kind.U32, count) for key, count in counts.items()}
    return values | {"expert_weights_norm": Value.of(Kind.BOOL, config.flag("norm_topk_prob"))}


def expert_groups(config: Settings) -> tuple[int, int]:
    """Returns the number of groups of experts, and from how many a token may choose."""
    experts, groups = config.count("n_routed_experts"), config.count("n_group")
    used = config.count("topk_group", most=groups)
    if used == groups:  # That limits nothing, and llama.cpp aborts on it.
        return 1, 1
    if experts % groups or experts == groups:
        raise config.wrong("n_group", f"a number of equal groups, of two or more, in {experts}")
    return groups, used
