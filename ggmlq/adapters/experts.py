"""Merging an adapter into a model whose experts are stacks, one for each projection.

PEFT adapts experts one by one where transformers made each a module, and since transformers 5 as
the two fused parameters `gate_up_proj` and `down_proj`. Either fits any form of the base.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..errors import quoted
from ..kernels.array_checks import Floats
from ..kernels.cpu import backend
from ..kernels.pieces import PIECE_WEIGHTS
from ..kernels.threads import shared_recent
from ..model import views
from ..model.tensor import LazyTensor, Tensors
from ..qtype import INTEGERS, QType
from .merging import NEVER_TRANSPOSED, BaseLayout, computed, merge
from .reading import LINEAR_FACTORS, Adapter

_SINGLE = re.compile(r"(.*\.experts)\.(0|[1-9][0-9]{0,8})\.(\w+)", re.S)
_FUSED = re.compile(r"(.*\.experts)(?:\.base_layer)*", re.S)  # one wrapper for each parameter
_BEFORE_PEFT_0_19 = re.compile(r"0\.(1[0-8]|[0-9])\b")
_BAND_WEIGHTS = 1 << 20
_BANDS_KEPT = 3

# From an expert's number to its two factors: outputs by rank, and rank by inputs.
_ExpertFactors = Callable[[int], tuple[Floats, Floats]]


def merge_with_experts(tensors: Tensors, adapter: Adapter, layout: BaseLayout) -> Tensors:
    """Return the tensors that the adapter changes, as `merge` does, stacks of experts included."""

    def stack_named(name: str) -> LazyTensor | None:
        stack = tensors.get(name) or tensors.get(layout.optional_prefix + name)
        return stack if stack and len(stack.shape) == 3 else None

    changed: Tensors = {}
    singles: dict[LazyTensor, dict[int, str]] = {}
    others = {}
    for module, parts in adapter.modules.items():
        single, fused = _SINGLE.fullmatch(module), _FUSED.fullmatch(module)
        names = [f"{fused[1]}.{x}_proj.weight" for x in ("gate", "up", "down")] if fused else []
        stacks = [changed.get(each.name, each) for each in map(stack_named, names) if each]
        if single and (stack := stack_named(f"{single[1]}.{single[3]}.weight")):
            singles.setdefault(stack, {})[int(single[2])] = module
        elif _differ_in_shape(stacks) and parts.keys() == set(LINEAR_FACTORS):
            changed |= _merge_fused(stacks, adapter, module, layout)
        else:
            others[module] = parts
    for stack, modules in singles.items():
        changed[stack.name] = _merge_singles(changed.get(stack.name, stack), adapter, modules)
    for name, stack in changed.items():
        if tensors[name].qtype is QType.MXFP4:  # on that grid again, little of the change is left
            changed[name] = replace(stack, least_type=QType.Q8_0)
    return changed | merge(tensors, replace(adapter, modules=others), layout)


def _differ_in_shape(stacks: list[LazyTensor]) -> bool:
    """Say whether the factors' shapes can tell these stacks' fused parameters apart."""
    return len(stacks) == 3 or (len(stacks) == 2 and stacks[0].shape != stacks[1].shape)


def _merge_singles(stack: LazyTensor, adapter: Adapter, modules: dict[int, str]) -> LazyTensor:
    experts = [views.matrix_of(stack, number) for number in range(stack.shape[0])]
    for number, module in modules.items():
        name = f"{module}.weight"
        base = {name: replace(experts[number], name=name)} if number < len(experts) else {}
        of_expert = replace(adapter, modules={module: adapter.modules[module]})
        experts[number] = merge(base, of_expert, NEVER_TRANSPOSED)[name]
    merged = views.stacked(experts)
    return replace(stack, qtype=merged.qtype, read=merged.read)


def _merge_fused(
    stacks: list[LazyTensor], adapter: Adapter, module: str, layout: BaseLayout
) -> Tensors:
    """Merge the factors of gate_up_proj or of down_proj; only their shapes say which."""
    *gates, up, down = stacks  # Nemotron's experts have no gate
    a, b = (adapter.modules[module][role] for role in LINEAR_FACTORS)
    experts, inner, width = up.shape
    shapes = {"gate_up_proj": (2 * inner, width)} if gates else {"up_proj": (inner, width)}
    shapes["down_proj"] = (width, inner)
    is_old = bool(_BEFORE_PEFT_0_19.match(str(adapter.config.get("peft_version"))))
    # Before 0.19, PEFT took every stack for gpt-oss's, and so exchanged inputs and outputs.
    alternate, likely = layout.experts_alternate, is_old != layout.experts_transposed
    for exchanged in [False] if alternate else [likely, not likely]:
        for parameter, (outputs, inputs) in shapes.items():
            rank = experts * adapter.rank(module, parameter)
            rows, columns = (inputs, outputs) if exchanged else (outputs, inputs)
            if (a.shape, b.shape) != ((rank, columns), (rows, rank)):
                continue
            if a.qtype in INTEGERS or b.qtype in INTEGERS or rank % experts:
                break
            factors = _factors(a, b, experts, exchanged)
            add = partial(_plus_products, factors=factors, scale=adapter.scale(module, parameter))
            if parameter != "gate_up_proj":
                stack = down if parameter == "down_proj" else up
                return {stack.name: add(stack, slice(None))}
            if alternate:
                halves = slice(0, None, 2), slice(1, None, 2)
            else:
                halves = slice(inner), slice(inner, None)
            return {gates[0].name: add(gates[0], halves[0]), up.name: add(up, halves[1])}
    raise adapter.error(
        a,
        f"has shape {a.shape} and its other factor {b.shape}, which with adapter_config.json's "
        f"rank fit neither projection of the {experts} experts in {quoted(up.name)}. Merge it "
        "into the checkpoint that it was trained on.",
    )


def _factors(a: LazyTensor, b: LazyTensor, experts: int, exchanged: bool) -> _ExpertFactors:
    """An expert has consecutive rows of A, but one column in each `experts` of B."""
    rank, height = a.shape[0] // experts, b.shape[0]
    per_band = max(1, _BAND_WEIGHTS // (height * rank))
    bands = shared_recent("experts' factors", _BANDS_KEPT)

    def band(first: int) -> Floats:
        count = min(per_band, experts - first)
        values = np.empty((count, height, rank), np.float32)
        step = max(1, PIECE_WEIGHTS // b.columns)
        for top in range(0, height, step):
            rows = views.float_rows(b, top, min(top + step, height)).reshape(-1, rank, experts)
            values[:, top : top + step] = rows[:, :, first : first + count].transpose(2, 0, 1)
        return values

    def factors(expert: int) -> tuple[Floats, Floats]:
        first = expert - expert % per_band
        of_b = bands.get((b, first), partial(band, first))[expert - first]
        of_a = views.float_rows(a, expert * rank, (expert + 1) * rank)
        return (of_a.T, of_b.T) if exchanged else (of_b, of_a)

    return factors


def _plus_products(
    stack: LazyTensor, outputs: slice, factors: _ExpertFactors, scale: float
) -> LazyTensor:
    def merged(expert: int) -> LazyTensor:
        weight = views.matrix_of(stack, expert)

        def rows(first: int, stop: int) -> Floats:
            values, (left, right) = views.float_rows(weight, first, stop), factors(expert)
            left = np.multiply(left[outputs][first:stop], np.float32(scale), order="C")
            backend().add_product(values, left, np.ascontiguousarray(right))
            return values

        return computed(weight, rows)

    return views.stack_of(stack.shape[0], merged)
