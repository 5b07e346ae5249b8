"""Translating a DeepSpeed or Paddle training config into a recipe, with a notice per setting."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...errors import printable, quoted, suggestion
from ...model.model import LazyModel, LazyTensor, block_number
from ...parsing.layer_lists import format_layers
from ...parsing.patterns import compile_pattern
from ...parsing.settings import Settings, shown
from ...qtype import INTEGERS, QType
from ...transforms.layers import keep_layers, layers_to_keep
from ...transforms.lora_on_gguf import with_checkpoint_names
from ..roles import why_not_converted
from .recipe import Recipe, Rule
from .rules import pattern_in_any_layer

APPLIED, APPROXIMATED, IGNORED = "applied", "approximated", "ignored"

# The types with the same levels as the simulated quantizer, by bits.
_SYMMETRIC = {
    1: QType.Q1_0, 2: QType.TQ2_0, 3: QType.Q3_K, 4: QType.Q4_0, 5: QType.Q5_0, 6: QType.Q6_K,
    8: QType.Q8_0,
}  # fmt: skip
_ASYMMETRIC = {4: QType.Q4_1, 5: QType.Q5_1}
_PRUNING = ("sparse_pruning", "row_pruning", "head_pruning", "channel_pruning")
_SCHEDULE = IGNORED, "a schedule acts during training, and only the final bits matter here"
_TRAINING = IGNORED, "it only affects how training simulates quantization"
_ACTIVATIONS = IGNORED, "a file stores weights, and the runtime decides about activations"
_BLOCK_SCALES = APPROXIMATED, "GGML's types have a scale for each block of a row"
_FIXED_VERDICTS = {
    **dict.fromkeys(("schedule_offset", "start_bits", "quantization_period"), _SCHEDULE),
    "fp16_mixed_quantize": _SCHEDULE,
    **dict.fromkeys(("quantize_weight_in_forward", "quantizer_kernel"), _TRAINING),
    **dict.fromkeys(("quantize_verbose", "algo", "onnx_format"), _TRAINING),
    **dict.fromkeys(("activation_quantization", "activation_bits"), _ACTIVATIONS),
    **dict.fromkeys(("quantize_groups", "channel_wise_abs_max"), _BLOCK_SCALES),
    "related_modules": (IGNORED, "it only matters for pruning"),
    "keep_number_layer": (IGNORED, "teacher_layer decides, as in DeepSpeed"),
    "other_module_name": (APPROXIMATED, "all tensors outside the layers are kept"),
}
_EMBEDDING = re.compile(r"embed|embd|(^|\.)w[tp]e($|\.)")
_TIED_OUTPUTS = ("lm_head", "proj_out")


def translate(
    document: Mapping[str, Any], origin: str, model: LazyModel, notices: list[str]
) -> Recipe:
    config, translator = Settings(document, origin), _Translator(model, notices)
    if "compression_training" in document and "qat" in document:
        raise config.error("give compression_training or qat, not both")
    used = (
        ["compression_training"] if "compression_training" in document else ["qat", "qat_configs"]
    )
    if "compression_training" in document:
        translator.deepspeed(config.section("compression_training"))
    else:
        translator.paddle(config)
    if others := [str(key) for key in document if key not in used]:
        notices.append(f"{printable(', '.join(others))}: {IGNORED}, not about compression.")
    return translator.recipe(config)


def _type_for(bits: int, symmetric: bool) -> tuple[QType, str, str]:
    exact = _SYMMETRIC if symmetric else _ASYMMETRIC
    if bits in exact:
        return exact[bits], APPLIED, f"as {exact[bits].name}"
    wider = (qtype for size, qtype in _SYMMETRIC.items() if size >= bits)
    qtype = next(wider, QType.F16 if bits <= 16 else QType.F32)
    kind = "symmetric" if symmetric else "asymmetric"
    return qtype, APPROXIMATED, f"as {qtype.name}, since GGML has no {kind} {bits}-bit type"


def _module_of(name: str) -> str:
    """Legacy GPT files write `a/b/w` for `a.b.weight`."""
    return re.sub(r"\.(weight|w)$", "", name.replace("/", "."))


def _spellings(module: str) -> list[str]:
    """A checkpoint saved without its head has no prefix."""
    return [module, re.sub(r"^(model|transformer)\.", "", module)]


class _Translator:
    def __init__(self, model: LazyModel, notices: list[str]) -> None:
        self._model, self._notices = with_checkpoint_names(model), notices
        self._layers: list[int] | None = None
        self._types: dict[str, QType] = {}  # by module

    def _note(self, table: Settings, key: str, verdict: str, reason: str) -> None:
        value = table.get(key)
        setting = table.name(key).removeprefix("compression_training.")
        setting += "" if isinstance(value, Mapping) or value is None else f" = {shown(value)}"
        self._notices.append(f"{setting}: {verdict}, {reason}.")

    def _note_the_rest(self, table: Settings, handled: Iterable[str]) -> None:
        known = set(handled)
        for key in table.values:
            if key not in known:
                near = suggestion(str(key), [*sorted(known), *_FIXED_VERDICTS])[:-1]
                unknown = IGNORED, f"no such setting is read here.{near}"
                self._note(table, key, *_FIXED_VERDICTS.get(key, unknown))

    def _modules_of(self, tensor: LazyTensor) -> list[str]:
        """With the student's layer numbers, which are those that DeepSpeed's patterns see."""
        old, new = block_number(tensor.former_name or ""), block_number(tensor.name)
        return [_module_of(n).replace(f".{old}.", f".{new}.", 1) for n in tensor.checkpoint_names]

    def _matrices(self) -> list[LazyTensor]:
        return [t for t in self._model.tensors if len(t.shape) > 1 and t.qtype not in INTEGERS]

    def _modules(self) -> list[str]:
        return list(dict.fromkeys(m for t in self._matrices() for m in self._modules_of(t)))

    def _matching(
        self, table: Settings, key: str, pattern: str, matches: Callable[[str], object]
    ) -> list[str]:
        modules = self._modules()
        found = [module for module in modules if any(map(matches, _spellings(module)))]
        if not found and any(map(matches, _TIED_OUTPUTS)) and not self._model.bare:
            reason = f"for {quoted(pattern)}: the output is tied to the embedding and follows it"
            self._note(table, key, IGNORED, reason)
        elif not found:
            raise table.error(
                f"{quoted(pattern)} in {table.name(key)} matches no module of "
                f"{printable(self._model.path)}.{suggestion(pattern, modules)[:-1]}"
            )
        return found

    def deepspeed(self, compression: Settings) -> None:
        for name in _PRUNING:
            section = compression.section(name)
            if section.section("shared_parameters").flag("enabled") or section.flag("enabled"):
                raise compression.error(
                    f"{name} is enabled, and ggmlq does not prune. Disable it; if training already "
                    "pruned the checkpoint, nothing is lost"
                )
            if name in compression.values:
                self._note(compression, name, IGNORED, "it is not enabled")
        steps = {"layer_reduction": self._reduce_layers, "weight_quantization": self._quantize}
        for name, step in steps.items():
            section = compression.section(name)
            switch = section if name == "layer_reduction" else section.section("shared_parameters")
            if switch.flag("enabled"):
                self._note(switch, "enabled", APPLIED, "by the settings that follow")
                step(section)
            elif name in compression.values:
                self._note(compression, name, IGNORED, "it is not enabled")
        self._note_the_rest(compression, [*_PRUNING, *steps])

    def _reduce_layers(self, section: Settings) -> None:
        prefix = section.typed("module_name_prefix", str)
        in_a_layer = re.compile(rf"{re.escape(prefix)}\.[0-9]+\.")
        self._matching(section, "module_name_prefix", prefix, in_a_layer.match)
        if self._model.sections or self._model.bare:
            raise section.error("layer_reduction needs a GGUF model whose layers are known")
        self._layers = section.indices("teacher_layer")
        self._model = keep_layers(
            self._model, layers_to_keep(self._model, self._layers, [], []) or []
        )
        self._note(section, "module_name_prefix", APPLIED, "it names the model's layers")
        self._note(section, "teacher_layer", APPLIED, "these layers are copied, not distilled")
        self._note_the_rest(section, ["enabled", "module_name_prefix", "teacher_layer"])

    def _quantize(self, section: Settings) -> None:
        shared, groups = section.section("shared_parameters"), section.section("different_groups")
        kind, rounding = shared.get("quantization_type", "symmetric"), shared.get("rounding")
        if kind not in ("symmetric", "asymmetric"):
            raise shared.wrong("quantization_type", "symmetric or asymmetric")
        if rounding not in (None, "nearest", "stochastic"):
            raise shared.wrong("rounding", "nearest or stochastic")
        if "quantization_type" in shared.values:
            self._note(shared, "quantization_type", APPLIED, "in the choice of each group's type")
        if rounding:
            verdict = APPLIED if rounding == "nearest" else APPROXIMATED
            self._note(shared, "rounding", verdict, "weights go to the nearest level")
        self._note_the_rest(shared, ["enabled", "quantization_type", "rounding"])
        if not groups.values:
            raise section.wrong("different_groups", "an object with at least one group")
        claims: dict[str, str] = {}
        for name in groups.values:
            self._quantize_group(groups.section(name), kind == "symmetric", claims)
        self._note_the_rest(section, ["shared_parameters", "different_groups"])

    def _quantize_group(self, group: Settings, symmetric: bool, claims: dict[str, str]) -> None:
        params = group.section("params")
        bits = params.count("target_bits", most=32)
        if bits <= 2 and not symmetric:
            raise params.wrong("target_bits", "at least 3 with asymmetric quantization")
        qtype, *verdict = _type_for(bits, symmetric)
        before, where = len(claims), f"{printable(group.origin)}: {group.name('modules')}"
        for pattern in group.strings("modules", ["*"]):
            compiled = compile_pattern("" if pattern == "*" else pattern, where)
            for module in self._matching(group, "modules", pattern, compiled.search):
                if module in claims:
                    raise group.error(
                        f"{quoted(module)} is matched by both {quoted(claims[module])} and "
                        f"{quoted(pattern)}, which DeepSpeed refuses too; narrow one of them"
                    )
                claims[module], self._types[module] = pattern, qtype
        self._note(group, "modules", APPLIED, f"to {len(claims) - before} modules")
        self._note(params, "target_bits", *verdict)
        self._note_the_rest(params, ["target_bits"])
        self._note_the_rest(group, ["params", "modules"])

    def paddle(self, strategy: Settings) -> None:
        in_fleet_form = isinstance(strategy.get("qat"), bool)
        table = strategy.section("qat_configs" if in_fleet_form else "qat")
        qat = Settings(table.values, table.origin, {"weight_bits": 8}, table.path)
        switch, key = (strategy, "qat") if in_fleet_form else (qat, "enable")
        if not switch.flag(key):
            raise switch.wrong(key, "true for anything to be quantized")
        self._note(switch, key, APPLIED, "to all matrices but embeddings, as in Paddle")
        qtype, *verdict = _type_for(qat.count("weight_bits", least=2, most=32), symmetric=True)
        self._note(qat, "weight_bits", *verdict)
        self._types = {m: qtype for m in self._modules() if not _EMBEDDING.search(m)}
        before = len(self._types)
        for text in qat.strings("not_quant_pattern", []):
            if text != "skip_quant" or any(text in module for module in self._types):  # the default
                search = re.compile(re.escape(text)).search
                for module in self._matching(qat, "not_quant_pattern", text, search):
                    self._types.pop(module, None)
        if "not_quant_pattern" in qat.values:
            reason = (
                f"module names stand in for name scopes: {before - len(self._types)} are skipped"
            )
            self._note(qat, "not_quant_pattern", APPROXIMATED, reason)
        self._note_the_rest(qat, ["enable", "weight_bits", "not_quant_pattern"])

    def _tensor_types(self) -> dict[str, QType]:
        types, remarks = {}, dict[str, list[str]]()
        for tensor in self._matrices():
            modules = self._modules_of(tensor)
            wanted = [self._types[module] for module in modules if module in self._types]
            if not wanted:
                continue
            remark = None
            if reason := why_not_converted(tensor, self._model.bare):
                remark = f"{IGNORED}, {reason}"
            elif len(wanted) < len(modules):
                remark = f"{IGNORED}, fused with a module that is to stay unquantized"
            else:
                types[tensor.name] = max(wanted, key=lambda qtype: qtype.bits_per_weight)
                if len(set(wanted)) > 1:
                    remark = f"{APPROXIMATED}, fused modules share the widest of their types"
            if remark:
                remarks.setdefault(remark, []).append(tensor.name)
        for remark, names in remarks.items():
            more = f" and {len(names) - 1} more" if names[1:] else ""
            self._notices.append(f"The bits for {printable(names[0])}{more}: {remark}.")
        return types

    def recipe(self, config: Settings) -> Recipe:
        if self._model.sections and self._types:
            return self._legacy_recipe(config)
        types = self._tensor_types()
        if not types and self._layers is None:
            raise config.error(
                "nothing would change: it enables neither layer reduction nor the quantization of "
                "any weight that can be quantized"
            )
        return Recipe("copy", _rules(types, self._model), self._layers)

    def _legacy_recipe(self, config: Settings) -> Recipe:
        qtype, *others = sorted(set(self._types.values()))
        if others:
            raise config.error(
                f"the groups ask for {qtype.name} and {others[0].name}, but the loader of a legacy "
                "GGML file takes one type for all weights; give all groups the same bits"
            )
        self._notices.append(
            f"The choice of modules: {APPROXIMATED}, the loader of a legacy GGML file takes one "
            f"type, so all its matrices become {qtype.name}."
        )
        return Recipe(qtype)


def _rules(types: dict[str, QType], model: LazyModel) -> list[Rule]:
    """One rule serves a tensor in all layers where it can, so --prune-layers still works."""
    by_pattern: dict[str, dict[QType | None, list[int]]] = {}
    for tensor in model.tensors:
        block, pattern = block_number(tensor.name), pattern_in_any_layer(tensor.name)
        by_pattern.setdefault(pattern, {}).setdefault(types.get(tensor.name), []).append(block or 0)
    return [
        Rule(pattern, qtype, format_layers(sorted(layers)) if len(by_type) > 1 else None)
        for pattern, by_type in by_pattern.items()
        for qtype, layers in by_type.items()
        if qtype is not None
    ]
