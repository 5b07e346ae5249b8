"""Flags and a recipe's rules as one ordered list, and a finished plan as a recipe."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from ..errors import BadValueError, option, printable, quoted, suggestion
from ..inputs import compile_pattern, format_layers, layer_spans
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, TensorInfo
from ..qtype import QType
from ..runtimes.architecture import EMBEDDINGS, OUTPUT
from ..runtimes.layers import KeepLayers
from .options import Options
from .plan import Plan
from .recipes import KEEP, Recipe, Rule, rule_type


class ActiveRule(NamedTuple):
    origin: str  # as the report shows it
    pattern: re.Pattern[str]
    qtype: QType | None  # None keeps the tensor as it is
    layers: Sequence[range] | None = None

    def matches(self, tensor: TensorInfo) -> bool:
        if self.pattern.search(tensor.name) is None:
            return False
        if self.layers is None:
            return True
        layer = tensor.tags.layer
        return layer is not None and any(layer in span for span in self.layers)


def exact_pattern(name: str) -> str:
    """Return a pattern for this name alone. It is printable, so that it can be saved."""
    escaped = (re.escape(c) if c.isprintable() else printable(c) for c in name)
    return f"^{''.join(escaped)}$"


def pattern_in_any_layer(tensor: TensorInfo) -> str:
    if tensor.tags.block is None:
        return exact_pattern(tensor.name)
    return r"^blk\.\d+\." + exact_pattern(tensor.tags.part).removeprefix("^")


def _flag_rules(options: Options, keyword: str, names: Sequence[str]) -> list[ActiveRule]:
    """Return the rule of a flag for these tensors, if it is given. A switch keeps their types."""
    value, pattern = getattr(options, keyword), re.compile("|".join(map(exact_pattern, names)))
    if isinstance(value, QType):
        return [ActiveRule(option(keyword), pattern, value)]
    return [ActiveRule(option(keyword, True), pattern, None)] if value else []


def _pattern_rules(keyword: str, patterns: Sequence[str]) -> list[ActiveRule]:
    flag = option(keyword)
    return [ActiveRule(option(keyword, x), compile_pattern(x, flag), None) for x in patterns]


def ordered_rules(recipe: Recipe, options: Options, *, tied: bool = False) -> list[ActiveRule]:
    """List the flags' and the recipe's rules. The first that matches a tensor decides."""
    leave = _flag_rules(options, "leave_output_tensor", EMBEDDINGS[:1] if tied else [OUTPUT])
    output = _flag_rules(options, "output_tensor_type", EMBEDDINGS if tied else [OUTPUT])
    embedding = _flag_rules(options, "token_embedding_type", EMBEDDINGS)
    by_pattern = []
    for pattern, qtype in options.tensor_type:
        compiled = compile_pattern(pattern, option("tensor_type"), re.IGNORECASE)
        by_pattern.append(ActiveRule(option("tensor_type", pattern), compiled, rule_type(qtype)))
    rules = _pattern_rules("exclude", options.exclude)
    if tied:
        rules += [*embedding, *by_pattern, *leave, *output]
    else:
        rules += [*leave, *embedding, *output, *by_pattern]
    for number, rule in enumerate(recipe.rules, start=1):
        layers = None if rule.layers is None else layer_spans(rule.layers, "layers")
        pattern_of_rule = compile_pattern(rule.pattern, "pattern")
        rules.append(ActiveRule(f"rule {number}", pattern_of_rule, rule_type(rule.type), layers))
    return rules


def first_match(rules: Sequence[ActiveRule], tensor: TensorInfo) -> ActiveRule | None:
    return next((rule for rule in rules if rule.matches(tensor)), None)


def unselected_tensors(
    model: LazyModel,
    recipe: Recipe,
    options: Options,
    rules: Sequence[ActiveRule],
    is_final: bool,
) -> dict[LazyTensor, str]:
    """Return the tensors that stay as they are, with the reason, and refuse idle rules.

    `is_final` says that the runtime needs them so, and `include` would not help.
    """
    includes = _pattern_rules("include", (*options.include, *recipe.include))
    unselected = {
        tensor: tensor.tags.kept
        for tensor in model.tensors
        if tensor.tags.kept and (tensor.tags.locked or first_match(includes, tensor) is None)
    }
    for rule in (*includes, *rules):
        _check_matches(rule, model, unselected, is_final)
    return unselected


def _check_matches(
    rule: ActiveRule, model: LazyModel, unselected: dict[LazyTensor, str], is_final: bool
) -> None:
    matched = [tensor for tensor in model.tensors if rule.matches(tensor)]
    shown = printable(rule.origin)
    if rule.pattern.pattern not in rule.origin:
        shown += f" ({quoted(rule.pattern.pattern)})"
    if not matched:
        where = "" if rule.layers is None else f" in layers {format_layers(chain(*rule.layers))}"
        near = suggestion(
            re.sub(r"[\\^$]", "", rule.pattern.pattern),
            (t.name for t in model.tensors),
            always=True,
        )
        raise BadValueError(f"{shown} matches no tensor{where} of {printable(model.path)}.{near}")
    changes = any(rule.qtype not in (None, tensor.qtype) for tensor in matched)
    if changes and all(tensor in unselected for tensor in matched):
        is_final = is_final or all(tensor.tags.locked for tensor in matched)
        remedy = "Leave it out" if is_final else f"To convert them anyway, add {option('include')}"
        raise BadValueError(
            f"{shown} matches only tensors that are never converted, such as {matched[0].label} "
            f"({unselected[matched[0]]}). {remedy}."
        )


def plan_as_recipe(plan: Plan, recipe: Recipe, include: Sequence[str] = ()) -> Recipe:
    """Return a recipe that gives the plan's types, whatever the presets or the imatrix say."""
    groups: dict[tuple[str, QType | str], list[int]] = {}
    for decision in plan.decisions:
        if decision.selected:
            tensor, qtype = decision.tensor, decision.qtype if decision.converts else KEEP
            layers = groups.setdefault((pattern_in_any_layer(tensor), qtype), [])
            if tensor.tags.block is not None:
                layers.append(tensor.tags.block)
    rules = [
        Rule(pattern, qtype, format_layers(sorted(layers)) or None)
        for (pattern, qtype), layers in sorted(groups.items(), key=lambda item: item[0][0])
    ]
    kept = [edit.layers for edit in plan.inputs.edits if isinstance(edit, KeepLayers)]
    return Recipe(
        plan.base.lower(),
        rules,
        kept[0] if kept else None,
        (*include, *recipe.include),
        prune=recipe.prune,
    )
