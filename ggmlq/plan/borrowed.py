"""Another file's types as a target: which of its tensors stands for each of this model's."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..errors import BadValueError, option, printable
from ..model.model import LazyModel
from ..model.naming import TYPE, last_name, text_in
from ..model.tensor import MAIN_STACK, LazyTensor, listed, position_of
from ..qtype import ACTIVATIONS, COPY_ONLY, QType, is_quantized
from ..remarks import note, warn, warn_unless_strict
from ..runtimes.architecture import EMBEDDINGS, OUTPUT
from ..runtimes.joined import JOINED
from .options import Options
from .presets import find_preset
from .recipes import Recipe

# Some converters store these matrices whole, and others in parts.
_PARTS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_kv_b": ("attn_k_b", "attn_v_b"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_up": ("ffn_gate",),
} | {whole: joint.parts for whole, joint in JOINED.items()}
_LEAST_SHARE = 0.9  # of the weights must have a counterpart, or it is another kind of model


class Lender(NamedTuple):
    """What a file's header says of its types."""

    name: str
    architecture: str
    depths: dict[str, int]
    types: dict[tuple[str, str], dict[int | None, QType]]  # by stack and part, and then by layer
    has_imatrix: bool


@dataclass(frozen=True, kw_only=True)
class BorrowedTypes(Recipe):
    """Its base is the file's general.file_type, and serves the tensors that the file lacks."""

    lender: Lender

    @classmethod
    def of(cls, file: LazyModel) -> Self:
        kind = text_in(file.metadata, TYPE)
        usable = [t for t in file.tensors if t.qtype not in (*COPY_ONLY, *ACTIVATIONS)]
        if file.format != "gguf" or kind == "imatrix" or not usable:
            hint = f" Give an imatrix to {option('imatrix')}." if kind == "imatrix" else ""
            raise BadValueError(
                f"{printable(file.path)} is not a GGUF model, so it has no types to take.{hint}"
            )
        types: dict[tuple[str, str], dict[int | None, QType]] = {}
        sizes = Counter[QType]()
        for tensor in usable:
            stack, layer, part = position_of(tensor.name)[:3]
            types.setdefault((stack, part), {})[layer] = tensor.qtype
            sizes[tensor.qtype] += tensor.size
        commonest = sizes.most_common(1)[0][0]
        # Some tools leave the float model's file type in a quantized file.
        stated = find_preset(str(file.setting("general.file_type")))
        is_true = (
            stated
            and stated.base is not None
            and is_quantized(stated.base) >= is_quantized(commonest)
        )
        has_imatrix = "quantize.imatrix.entries_count" in file.metadata
        lender = Lender(last_name(file.path), file.architecture, _depths(file), types, has_imatrix)
        return cls(stated.name if stated and is_true else commonest.name, lender=lender)

    def types_for(
        self, model: LazyModel, source: LazyModel, options: Options
    ) -> dict[LazyTensor, tuple[QType, str]]:
        """Return a type and its reason for each tensor that has a counterpart.

        `source` is the model before any layers were dropped.
        """
        name, depths = printable(self.lender.name), _depths(source)
        if options.pure:
            raise BadValueError(
                f"{option('pure', True)} needs a preset, and {name} gives each tensor its own type."
            )
        found = {
            t: qtype
            for t in model.tensors
            if (qtype := self._type_of(t, model, depths)) is not None
        }
        heads = range(depths.get(MAIN_STACK, 0), source.layer_count)  # publishers often drop those
        matrices = [t for t in model.tensors if not t.tags.kept and _place(t)[1] not in heads]
        missing = [tensor for tensor in matrices if tensor not in found]
        if sum(t.size for t in missing) > (1 - _LEAST_SHARE) * sum(t.size for t in matrices):
            raise BadValueError(
                f"{name} is another kind of model than {printable(model.path)}: it has nothing "
                f"like {listed(missing)}. Give a file of the same family, or a preset or a size."
            )
        if missing:
            warn_unless_strict(
                f"{name} has nothing like {listed(missing)}, so {self.base_text} decides there."
            )
        if self.lender.architecture != model.architecture:
            warn_unless_strict(
                f"The types of {name} were chosen for the architecture "
                f"{printable(self.lender.architecture)}, not for {printable(model.architecture)}."
            )
        for stack, depth in depths.items():
            if (theirs := self.lender.depths.get(stack, depth)) != depth:
                warn_unless_strict(
                    f"{name} has {theirs} layers and this model {depth}, so each layer gets the "
                    "types that are found at the same share of the depth."
                )
        if kept := [t for t, qtype in found.items() if t.tags.kept and qtype is not t.qtype]:
            note(f"These are never converted, though {name} has other types: {listed(kept)}.")
        if self.lender.has_imatrix and options.imatrix is None:
            warn(
                f"{name} was made with an imatrix. For the same quality, pass {option('imatrix')}."
            )
        return {tensor: (qtype, f"as in {name}") for tensor, qtype in found.items()}

    def _type_of(
        self, tensor: LazyTensor, model: LazyModel, depths: dict[str, int]
    ) -> QType | None:
        stack, layer, part = _place(tensor)
        if part == OUTPUT or (part == EMBEDDINGS[0] and model.tied):
            choices = [[OUTPUT], [EMBEDDINGS[0]]]  # the matrix that gives the logits
        else:
            own, dot, ending = part.partition(".")
            wholes = [whole for whole, parts in _PARTS.items() if own in parts]
            forms = [own], _PARTS.get(own, ()), wholes
            choices = [[f"{each}{dot}{ending}" for each in form] for form in forms]
        for parts in choices:
            found = [self._at(stack, layer, each, depths.get(stack, 0)) for each in parts]
            if types := [qtype for qtype in found if qtype is not None]:
                return max(types, key=lambda qtype: qtype.bits_per_weight)
        return None

    def _at(self, stack: str, layer: int | None, part: str, depth: int) -> QType | None:
        """Return a part's type in the corresponding layer, or else in the nearest that has it."""
        by_layer, theirs = (
            self.lender.types.get((stack, part), {}),
            self.lender.depths.get(stack, 0),
        )
        if layer is None:
            return by_layer.get(None)
        if layer >= depth:  # a prediction head
            return by_layer.get(layer - depth + theirs)
        if depth == theirs:
            return by_layer.get(layer)
        place = layer * (theirs - 1) / max(depth - 1, 1)
        layers = [number for number in by_layer if number is not None and number < theirs]
        return by_layer[min(layers, key=lambda n: (abs(n - place), n))] if layers else None


def _place(tensor: LazyTensor) -> tuple[str, int | None, str]:
    return position_of(tensor.former_name or tensor.name)[:3]


def _depths(model: LazyModel) -> dict[str, int]:
    """Count each stack's layers, without those that only predict further tokens."""
    depths: dict[str, int] = {}
    for stack, layer, _ in map(_place, model.tensors):
        if layer is not None:
            depths[stack] = max(depths.get(stack, 0), layer + 1)
    if MAIN_STACK in depths:
        run = model.layer_count - model.count_setting("nextn_predict_layers")
        depths[MAIN_STACK] = min(depths[MAIN_STACK], run)
    return depths
