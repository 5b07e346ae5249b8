"""What both translators share: matching modules, typing tensors, and a notice per setting."""

import re
from collections.abc import Callable, Iterable, Mapping

from ..checkpoints.backwards import with_checkpoint_names
from ..errors import printable, quoted, suggestion
from ..inputs import format_layers
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor, position_of
from ..plan.recipes import Prune, Recipe, Rule
from ..plan.rules import pattern_in_any_layer
from ..qtype import INTEGERS, QType
from ..remarks import note, warn
from ..settings import Settings, shown

APPLIED, APPROXIMATED, IGNORED = "applied", "approximated", "ignored"
IN_TRAINING = "acts in ggmlq.training"

# By bits, these types have the same levels as the frameworks' simulated quantizers.
_SYMMETRIC = {
    1: QType.Q1_0, 2: QType.TQ2_0, 3: QType.Q3_K, 4: QType.Q4_0, 5: QType.Q5_0, 6: QType.Q6_K,
    8: QType.Q8_0,
}  # fmt: skip
_ASYMMETRIC = {4: QType.Q4_1, 5: QType.Q5_1}
_SCHEDULE = IN_TRAINING, "and only the schedule's end matters to a file"
_ACTIVATIONS = IN_TRAINING, "while a file stores only weights"
_BLOCK_SCALES = APPROXIMATED, "GGML's types have a scale for each block of a row"
_FIXED_VERDICTS = {
    **dict.fromkeys(("schedule_offset", "start_bits", "quantization_period"), _SCHEDULE),
    "fp16_mixed_quantize": _SCHEDULE,
    **dict.fromkeys(("activation_quantization", "activation_bits"), _ACTIVATIONS),
    **dict.fromkeys(("quantize_groups", "channel_wise_abs_max"), _BLOCK_SCALES),
    "quantize_weight_in_forward": (IN_TRAINING, "where it says how rounding is simulated"),
    "quantizer_kernel": (IGNORED, "it picks DeepSpeed's CUDA code, and ggmlq has its own"),
    "quantize_verbose": (IGNORED, "it only adds to DeepSpeed's log"),
    "algo": (IGNORED, "Paddle's quantization pass does not read it either"),
    "onnx_format": (IGNORED, "it only shapes the graph that Paddle exports"),
    "related_modules": (IGNORED, "it only matters where rows, heads or channels are pruned"),
    "keep_number_layer": (IGNORED, "teacher_layer decides, as in DeepSpeed"),
    "other_module_name": (APPROXIMATED, "all tensors outside the layers are kept"),
}
_TIED_OUTPUTS = ("lm_head", "proj_out")


def note_setting(table: Settings, key: str, verdict: str, reason: str) -> None:
    value = table.get(key)
    setting = table.name(key).removeprefix("compression_training.")
    setting += "" if isinstance(value, Mapping) or value is None else f" = {shown(value)}"
    note(f"{setting}: {verdict}, {reason}.")


def note_the_rest(table: Settings, handled: Iterable[str]) -> None:
    """Give each other key of the table its fixed verdict, or say that it is unknown."""
    known = set(handled)
    for key in table.values:
        if key not in known:
            near = suggestion(str(key), [*sorted(known), *_FIXED_VERDICTS])[:-1]
            unknown = IGNORED, f"no such setting is read here.{near}"
            note_setting(table, key, *_FIXED_VERDICTS.get(key, unknown))


def type_for(bits: int, symmetric: bool) -> tuple[QType, str, str]:
    """Return the GGML type for so many bits, with the verdict and the reason for its notice."""
    exact = _SYMMETRIC if symmetric else _ASYMMETRIC
    if bits in exact:
        return exact[bits], APPLIED, f"as {exact[bits].name}"
    wider = (qtype for size, qtype in _SYMMETRIC.items() if size >= bits)
    qtype = next(wider, QType.F16 if bits <= 16 else QType.F32)
    kind = "symmetric" if symmetric else "asymmetric"
    return qtype, APPROXIMATED, f"as {qtype.name}, since GGML has no {kind} {bits}-bit type"


def module_of(name: str) -> str:
    """Return the name of a weight's module. Legacy GPT files write `a/b/w` for `a.b.weight`."""
    return re.sub(r"\.(weight|w)$", "", name.replace("/", "."))


def spellings(module: str) -> list[str]:
    """Return a module's name with and without the prefix, which a headless checkpoint lacks."""
    return [module, re.sub(r"^(model|transformer)\.", "", module)]


class Translator:
    """A subclass gathers layers, types and prunings from its config, for `recipe` to return."""

    def __init__(self, model: LazyModel) -> None:
        self._model = with_checkpoint_names(model)
        self._layers: list[int] | None = None
        self._types: dict[str, QType] = {}  # by module
        self._prunes: list[Prune] = []
        self._is_for_training = False  # it enables something that no file shows

    def recipe(self, config: Settings) -> Recipe:
        prune = [pruning.stated() for pruning in self._prunes]
        if self._model.container is Container.LEGACY:
            return Recipe(self._legacy_type(config), prune=prune)
        types = self._tensor_types()
        if not types:
            self._refuse_if_idle(config)
        return Recipe("copy", _rules(types, self._model), self._layers, prune=prune)

    def _modules_of(self, tensor: LazyTensor) -> list[str]:
        """Return its modules' names, with the student's layer numbers as DeepSpeed sees them."""
        old, new = position_of(tensor.former_name or "").block, tensor.tags.block
        return [module_of(n).replace(f".{old}.", f".{new}.", 1) for n in tensor.checkpoint_names]

    def _matrices(self) -> list[LazyTensor]:
        return [t for t in self._model.tensors if len(t.shape) > 1 and t.qtype not in INTEGERS]

    def _modules(self) -> list[str]:
        return list(dict.fromkeys(m for t in self._matrices() for m in self._modules_of(t)))

    def _matching(
        self, table: Settings, key: str, pattern: str, matches: Callable[[str], object]
    ) -> list[str]:
        """Return the modules that a setting's pattern matches. Matching none is an error."""
        modules = self._modules()
        found = [module for module in modules if any(map(matches, spellings(module)))]
        if not found and any(map(matches, _TIED_OUTPUTS)) and not self._model.bare:
            reason = f"for {quoted(pattern)}: the output is tied to the embedding and follows it"
            note_setting(table, key, IGNORED, reason)
        elif not found:
            raise table.error(
                f"{quoted(pattern)} in {table.name(key)} matches no module of "
                f"{printable(self._model.path)}.{suggestion(pattern, modules, always=True)[:-1]}"
            )
        return found

    def _tensor_types(self) -> dict[str, QType]:
        types, remarks = {}, dict[str, list[str]]()
        for tensor in self._matrices():
            modules = self._modules_of(tensor)
            wanted = [self._types[module] for module in modules if module in self._types]
            if not wanted:
                continue
            remark = None
            if reason := tensor.tags.kept:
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
            note(f"The bits for {printable(names[0])}{more}: {remark}.")
        return types

    def _refuse_if_idle(self, config: Settings) -> None:
        """Refuse a config that quantizes no weight, unless it does something else."""
        if self._prunes or self._layers is not None:
            return
        if not self._is_for_training:
            raise config.error(
                "nothing would change: it enables neither layer reduction, nor pruning, nor the "
                "quantization of any weight that can be quantized"
            )
        warn(
            f"All that {printable(config.origin)} enables acts in training, so weights are copied."
        )

    def _legacy_type(self, config: Settings) -> QType:
        if not self._types:
            self._refuse_if_idle(config)
            return next((t.qtype for t in self._matrices() if not t.tags.kept), QType.F16)
        qtype, *others = sorted(set(self._types.values()))
        if others:
            raise config.error(
                f"the groups ask for {qtype.name} and {others[0].name}, but the loader of a legacy "
                "GGML file takes one type for all weights; give all groups the same bits"
            )
        note(
            f"The choice of modules: {APPROXIMATED}, the loader of a legacy GGML file takes one "
            f"type, so all its matrices become {qtype.name}."
        )
        return qtype


def _rules(types: dict[str, QType], model: LazyModel) -> list[Rule]:
    """Return rules for the types. Each spans all layers if it can, so --prune-layers works."""
    by_pattern: dict[str, dict[QType | None, list[int]]] = {}
    for tensor in model.tensors:
        block, pattern = tensor.tags.block, pattern_in_any_layer(tensor)
        by_pattern.setdefault(pattern, {}).setdefault(types.get(tensor.name), []).append(block or 0)
    return [
        Rule(pattern, qtype, format_layers(sorted(layers)) if len(by_type) > 1 else None)
        for pattern, by_type in by_pattern.items()
        for qtype, layers in by_type.items()
        if qtype is not None
    ]
