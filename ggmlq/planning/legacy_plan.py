"""Planning a legacy file, whose loader takes one weight type for a fixed set of tensors."""

import re
from dataclasses import dataclass, fields

from ..containers.legacy import FTYPES, lay_out_legacy
from ..errors import BadValueError, printable, quoted, suggestion
from ..model.model import LazyModel, LazyTensor
from ..qtype import INTEGERS, QType, spelling_key
from .importance import Importances
from .options import Options
from .plan import Decision, Plan, check_requantizing, listed
from .recipes.recipe import Recipe
from .recipes.rules import first_match, ordered_rules, unselected_tensors


@dataclass(frozen=True)
class _Dialect:
    title: str
    selection: str  # matches the whole name of each rank-2 tensor that is quantized
    newest_type: QType  # that the loader's ggml knows, in the order of ftypes


_GPT_LAYERS = r"model/h.*/(attn/c_attn|attn/c_proj|mlp/c_fc|mlp/c_proj)/w"
_BARK = rf"model/(wte|lm_head)/.*|{_GPT_LAYERS}"
_WHISPER = r"(?!(encoder\.conv[12]\.bias|(en|de)coder\.positional_embedding)$).*"
_WHISPER_CONVOLUTIONS = ("encoder.conv1.weight", "encoder.conv2.weight")
_DIALECTS = {
    "bark-early": _Dialect("early Bark", _BARK, QType.Q5_1),
    "bark-ten-field": _Dialect("Bark", _BARK, QType.Q6_K),
    "bark": _Dialect("Bark", _BARK, QType.BF16),
    "whisper": _Dialect("Whisper", _WHISPER, QType.MXFP4),
    "gpt2": _Dialect("GPT-2", rf"model/(wte|lm_head)|{_GPT_LAYERS}", QType.Q2_0),
    "gptj": _Dialect("GPT-J", r".*weight", QType.Q2_0),
}
_GGUF_ONLY = (
    "leave_output_tensor output_tensor_type token_embedding_type prune_layers override_kv "
    "keep_split split_max_size"
)


def plan_legacy(model: LazyModel, path: str, base: str, recipe: Recipe, options: Options) -> Plan:
    dialect, warnings = _DIALECTS[model.format], list(model.warnings)
    _refuse_gguf_options(model, recipe, options)
    weight_type = _weight_type(base, model, dialect)

    def why_not(tensor: LazyTensor) -> str | None:
        if tensor.section == "codec":
            return "part of the codec"
        if len(tensor.shape) != 2 or tensor.qtype in INTEGERS:
            return "not a matrix"
        return (
            None
            if re.fullmatch(dialect.selection, tensor.name, re.S)
            else "the loader needs floats"
        )

    def loader_needs(tensor: LazyTensor) -> QType:
        if model.format == "whisper" and tensor.name in _WHISPER_CONVOLUTIONS:
            return QType.F32 if weight_type is QType.F32 else QType.F16
        return tensor.qtype if why_not(tensor) else weight_type

    rules = ordered_rules(recipe, options)
    unselected = unselected_tensors(model, why_not, recipe, options, rules)
    unselected |= {t: "part of the codec" for t in model.tensors if t.section == "codec"}
    decisions = []
    for tensor in model.tensors:
        rule, qtype = first_match(rules, tensor), loader_needs(tensor)
        kept_by_rule = rule is not None and rule.qtype is None and qtype is not tensor.qtype
        if tensor in unselected and not kept_by_rule:
            reason = (
                unselected[tensor] if qtype is tensor.qtype else f"the loader needs {qtype.name}"
            )
            decisions.append(Decision(tensor, qtype, reason, selected=False))
        elif rule:
            qtype = tensor.qtype if rule.qtype is None else rule.qtype
            decisions.append(Decision(tensor, qtype, rule.origin))
        else:
            decisions.append(
                Decision(tensor, weight_type, "--include" if why_not(tensor) else "base type")
            )

    _check_rows(model, dialect, decisions)
    check_requantizing(model, decisions, options)
    Importances(model, options, warnings).assign(decisions, weight_type.name)
    if odd := [d.tensor for d in decisions if d.qtype is not loader_needs(d.tensor)]:
        problem = (
            f"{dialect.title}'s loader will refuse this file: it fixes each tensor's type, and "
            f"expects another for {listed(odd)}."
        )
        if options.strict:
            raise BadValueError(f"{problem} Change the selection, or drop --strict.")
        warnings.append(problem)
    if model.format == "whisper" and weight_type is QType.F32:
        warnings.append("whisper.cpp 1.8.3 loads an F32 model but aborts on running it; use F16.")
    layout = lay_out_legacy(path, model.sections, [d.typed for d in decisions], weight_type)
    return Plan(model, weight_type.name, decisions, [layout], warnings)


def _refuse_gguf_options(model: LazyModel, recipe: Recipe, options: Options) -> None:
    given = [
        "--" + field.name.replace("_", "-")
        for field in fields(options)
        if field.name in _GGUF_ONLY.split()
        and getattr(options, field.name) != getattr(Options(), field.name)
    ]
    for name in given + ["keep_layers"] * (recipe.keep_layers is not None):
        raise BadValueError(
            f"{name} applies to GGUF only, and {printable(model.path)} gives a legacy GGML file."
        )


def _accepted_types(dialect: _Dialect) -> list[QType]:
    return [qtype for qtype, ftype in FTYPES.items() if ftype <= FTYPES[dialect.newest_type]]


def _weight_type(text: str, model: LazyModel, dialect: _Dialect) -> QType:
    accepted = _accepted_types(dialect)
    for qtype in accepted:
        if text == str(FTYPES[qtype]) or spelling_key(text) == spelling_key(qtype.name):
            return qtype
    near = "" if text.isdigit() else suggestion(text, (qtype.name for qtype in accepted))
    raise BadValueError(
        f"{printable(model.path)} is a legacy {dialect.title} model, whose loader takes one type "
        f"for all weights, and not {quoted(text)}.{near} It takes: "
        f"{', '.join(f'{qtype.name} ({FTYPES[qtype]})' for qtype in accepted)}."
    )


def _check_rows(model: LazyModel, dialect: _Dialect, decisions: list[Decision]) -> None:
    selected = [decision.tensor for decision in decisions if decision.selected]
    for decision in decisions:
        tensor, qtype = decision.typed
        if tensor.columns % qtype.block_size:
            fitting = [
                choice.name
                for choice in _accepted_types(dialect)
                if all(other.columns % choice.block_size == 0 for other in selected)
            ]
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} has rows of {tensor.columns}, "
                f"{qtype.name} needs a multiple of {qtype.block_size}, and {dialect.title}'s "
                f"loader cannot mix types. Types that fit: {', '.join(fitting)}."
            )
