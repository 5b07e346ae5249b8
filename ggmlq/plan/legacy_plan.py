"""Planning a legacy file, whose loader takes one weight type for a fixed set of tensors."""

from ..checkpoints.family import LegacyLoader
from ..errors import BadValueError, option, printable, quoted, suggestion
from ..files.legacy import FTYPES, lay_out_legacy
from ..model.model import LazyModel
from ..model.tensor import TensorInfo, listed
from ..qtype import QType, spelling_key
from ..remarks import note
from ..runtimes.architectures import architecture_of
from ..runtimes.legacy import refuse_missing_tensors
from .options import Options
from .plan import Decision, Inputs, Plan
from .presets import SizeTarget, parse_size
from .recipes import Recipe
from .refusals import check_objections, check_requantizing
from .rules import first_match, ordered_rules, unselected_tensors
from .weighting import Weighting

# Those that the loaders' own quantizers write, and so that every back end of theirs runs.
_MOST_ACCURATE_FIRST = "F16 Q8_0 Q6_K Q5_K Q5_1 Q5_0 Q4_K Q4_1 Q4_0 Q3_K Q2_K"
_GGUF_ONLY = (
    "leave_output_tensor output_tensor_type token_embedding_type prune_layers override_kv "
    "metadata keep_split split_max_size"
)


def plan_legacy(inputs: Inputs, path: str, base: str, recipe: Recipe, options: Options) -> Plan:
    model = inputs.model
    loader = architecture_of(model).loader
    assert loader is not None
    refuse_missing_tensors(model)
    size = parse_size(base)
    if size:
        weight_type = _best_within(size, model, loader, recipe, options)
    else:
        weight_type = _weight_type(base, model, loader)
    decisions = _decide(model, loader, weight_type, recipe, options)
    _check_rows(model, loader, decisions)
    check_requantizing(model, decisions, options)
    Weighting(inputs, options).assign(decisions, weight_type.name)
    if not options.for_safetensors:
        _refuse_unloadable(model, loader, decisions, weight_type)
    check_objections(model, options)
    layout = lay_out_legacy(path, model.sections, decisions, weight_type)
    return Plan(inputs.spec, options.effort, weight_type.name, decisions, [layout])


def _refuse_unloadable(
    model: LazyModel, loader: LegacyLoader, decisions: list[Decision], weight_type: QType
) -> None:
    if model.format == "whisper" and weight_type is QType.F32:
        raise BadValueError(
            f"{printable(model.path)}: whisper.cpp aborts on running an F32 model. F16 is the "
            "widest type that it runs."
        )
    if odd := [
        d.tensor for d in decisions if d.qtype is not _needed_type(d.tensor, loader, weight_type)
    ]:
        raise BadValueError(
            f"{printable(model.path)}: {loader.title}'s loader would refuse the result, since it "
            f"fixes each tensor's type and expects another for {listed(odd)}. Leave out the flags "
            "or rules that choose tensors, and give one type as the target."
        )


def _needed_type(tensor: TensorInfo, loader: LegacyLoader, weight_type: QType) -> QType:
    return loader.float_type(tensor, weight_type) if tensor.tags.kept else weight_type


def _decide(
    model: LazyModel, loader: LegacyLoader, weight_type: QType, recipe: Recipe, options: Options
) -> list[Decision]:
    rules = ordered_rules(recipe, options)
    unselected = unselected_tensors(model, recipe, options, rules)
    decisions = []
    for index, tensor in enumerate(model.tensors):
        qtype = _needed_type(tensor, loader, weight_type)
        rule, changes = first_match(rules, tensor), qtype is not tensor.qtype
        kept_by_rule = rule is not None and rule.qtype is None and changes
        selected = tensor not in unselected or kept_by_rule
        if not selected:
            reason = f"the loader needs {qtype.name}" if changes else unselected[tensor]
        elif rule:
            qtype, reason = tensor.qtype if rule.qtype is None else rule.qtype, rule.origin
        else:
            qtype, reason = weight_type, option("include") if tensor.tags.kept else "base type"
        decisions.append(Decision(index, tensor.info(), qtype, reason, selected))

    return decisions


def _best_within(
    size: SizeTarget, model: LazyModel, loader: LegacyLoader, recipe: Recipe, options: Options
) -> QType:
    sizes = {}
    for qtype in (QType[name] for name in _MOST_ACCURATE_FIRST.split()):
        decisions = _decide(model, loader, qtype, recipe, options)
        rows_fit = all(d.tensor.columns % d.qtype.block_size == 0 for d in decisions)
        if qtype is QType.F16 or (rows_fit and qtype in _accepted_types(loader)):
            sizes[qtype] = lay_out_legacy("", model.sections, decisions, qtype).size
            if sizes[qtype] <= size.budget(model.size):
                note(f"{qtype.name} is the best type within {size.text}; this file takes only one.")
                return qtype
    qtype, least = min(sizes.items(), key=lambda item: item[1])
    raise BadValueError(
        f"{printable(model.path)} cannot be made {size.text}: the smallest is {qtype.name}, with "
        f"{8 * least / max(model.size, 1):.3f}bpw ({least} bytes)."
    )


def refuse_gguf_options(model: LazyModel, recipe: Recipe, options: Options) -> None:
    given = [
        option(keyword)
        for keyword in _GGUF_ONLY.split()
        if getattr(options, keyword) != getattr(Options(), keyword)
    ]
    if recipe.keep_layers is not None:
        given.append("keep_layers")
    if given:
        raise BadValueError(
            f"{given[0]} is for GGUF only, and {printable(model.path)} gives a legacy GGML file."
        )


def _accepted_types(loader: LegacyLoader) -> list[QType]:
    return [qtype for qtype, ftype in FTYPES.items() if ftype <= FTYPES[loader.newest_type]]


def _weight_type(text: str, model: LazyModel, loader: LegacyLoader) -> QType:
    accepted = _accepted_types(loader)
    for qtype in accepted:
        if text == str(FTYPES[qtype]) or spelling_key(text) == spelling_key(qtype.name):
            return qtype
    near = suggestion(text, (qtype.name for qtype in accepted)) if "_" in text else ""
    raise BadValueError(
        f"{printable(model.path)} is a legacy {loader.title} model, whose loader takes one type "
        f"for all weights, and not {quoted(text)}.{near} It takes: "
        f"{', '.join(f'{qtype.name} ({FTYPES[qtype]})' for qtype in accepted)}."
    )


def _check_rows(model: LazyModel, loader: LegacyLoader, decisions: list[Decision]) -> None:
    selected = [decision.tensor for decision in decisions if decision.selected]
    for decision in decisions:
        tensor, qtype = decision.tensor, decision.qtype
        if tensor.columns % qtype.block_size:
            fitting = [
                choice.name
                for choice in _accepted_types(loader)
                if all(other.columns % choice.block_size == 0 for other in selected)
            ]
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} has rows of {tensor.columns}, "
                f"{qtype.name} needs a multiple of {qtype.block_size}, and {loader.title}'s "
                f"loader cannot mix types. Types that fit: {', '.join(fitting)}."
            )
