"""The presets' mixtures of types and their fallbacks, which are llama-quantize's.

Each row of MIXTURES says: for these presets, a tensor of these roles gets this type if the
condition holds. The first row that applies wins; with none, the tensor gets the base type.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ..model.model import LazyModel
from ..model.tensor import Role, TensorInfo, listed
from ..qtype import QType, is_quantized
from ..remarks import warn_unless_strict
from ..runtimes.architectures import architecture_of
from ..runtimes.runtime import output_order
from .plan import Decision
from .presets import Preset


class TensorContext(NamedTuple):
    """What the conditions ask: where a tensor stands, and in what kind of model."""

    falcon: bool
    layers: int  # before any were pruned
    experts: int
    grouped: bool  # at least four query heads share a key head
    imatrix: bool
    value_tensors: int
    rank: int  # how many tensors of its role come before it, in llama-quantize's order
    layer: int  # for models with experts, from its name; else the same as `rank`
    stacked: bool
    rows_fit_base: bool


def _extra_bits(index: int, count: int) -> bool:
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


class Condition(NamedTuple):
    holds: Callable[[TensorContext], bool]
    words: str  # for the report


_SOME_LAYERS = "in the outer layers and every third one"
CONDITIONS = {
    "falcon": Condition(lambda p: p.falcon, "of Falcon"),
    "odd rows": Condition(lambda p: not p.rows_fit_base, "with awkward rows"),
    "stacked experts": Condition(lambda p: p.stacked, "of experts"),
    "8 experts": Condition(lambda p: p.experts == 8, "with 8 experts"),
    "4+ experts": Condition(lambda p: p.experts >= 4, "with 4 or more experts"),
    "grouped queries": Condition(lambda p: p.grouped, "that several heads share"),
    "imatrix": Condition(lambda p: p.imatrix, "with an imatrix"),
    "no imatrix": Condition(lambda p: not p.imatrix, "without an imatrix"),
    "first 2": Condition(lambda p: p.rank < 2, "in the first 2 layers"),
    "first 4": Condition(lambda p: p.rank < 4, "in the first 4 layers"),
    "first 1/16": Condition(lambda p: p.layer < p.layers // 16, "in the first layers"),
    "first 1/8": Condition(lambda p: p.layer < p.layers // 8, "in the first layers"),
    "earliest 1/8": Condition(lambda p: p.rank < p.layers // 8, "in the first layers"),
    "middle layers": Condition(
        lambda p: p.layers // 8 <= p.layer < 7 * p.layers // 8, "in the middle layers"
    ),
    "ends or each 3rd": Condition(lambda p: _extra_bits(p.layer, p.layers), _SOME_LAYERS),
    "ends or each 3rd V": Condition(lambda p: _extra_bits(p.rank, p.value_tensors), _SOME_LAYERS),
}
_ROLE_WORDS = {
    Role.OUTPUT: "the output matrix",
    Role.EMBEDDING: "the embedding",
    Role.Q: "attention queries",
    Role.K: "attention keys",
    Role.V: "attention values",
    Role.O: "attention outputs",
    Role.UP: "feed-forward inputs",
    Role.GATE: "feed-forward gates",
    Role.DOWN: "feed-forward outputs",
    Role.OTHER: "other matrices",
}

_ALL = "*"
_IQ1 = "IQ1_S IQ1_M"
_IQ1_IQ2 = f"{_IQ1} IQ2_XXS IQ2_XS IQ2_S IQ2_M"
_BASE = "base"

# presets, roles, conditions that must all hold, type
MIXTURES = [
    # The output matrix, which a tied embedding also is.
    (_ALL, "output", "falcon", "Q8_0"),
    (_ALL, "output", "odd rows", "Q8_0"),
    (f"{_IQ1_IQ2} IQ3_XXS", "output", "", "Q5_K"),
    ("Q8_0 MXFP4_MOE", "output embedding", "", "Q8_0"),
    (_ALL, "output", "", "Q6_K"),
    (f"{_IQ1} IQ2_XXS IQ2_XS", "embedding", "", "Q2_K"),
    ("IQ2_S IQ2_M IQ3_XXS", "embedding", "", "IQ3_S"),
    ("TQ1_0 TQ2_0 Q2_0", "embedding", "", "Q4_K"),
    # Presets that the later rows do not touch.
    ("MXFP4_MOE", _ALL, "stacked experts", "MXFP4"),
    ("MXFP4_MOE", _ALL, "", "Q8_0"),
    (_IQ1_IQ2, "V", "grouped queries", "Q4_K"),
    (_IQ1_IQ2, "V", "4+ experts", "Q4_K"),
    (_IQ1_IQ2, "K", "8 experts", "Q4_K"),
    (_IQ1_IQ2, "O", "8 experts", "Q5_K"),
    ("IQ2_S IQ2_M", "V O", "", "IQ3_S"),
    ("IQ2_S IQ2_M", "down", "earliest 1/8", "IQ3_S"),
    (_IQ1_IQ2, "V", "", "Q2_K"),
    (_IQ1_IQ2, "down", "earliest 1/8", "Q2_K"),
    (_IQ1, "O", "", "IQ2_XXS"),
    (_IQ1_IQ2, _ALL, "", _BASE),
    # Exceptions for Falcon and for models of eight experts.
    ("Q3_K_L", "O down", "falcon", "Q4_K"),
    (_ALL, "O", "falcon", _BASE),
    ("Q3_K_M", "down", "falcon, first 1/16", "Q5_K"),
    ("Q3_K_M", "down", "falcon, ends or each 3rd", "Q4_K"),
    ("Q4_K_M", "down", "falcon, first 1/16", "Q6_K"),
    ("Q4_K_M", "down", "falcon, ends or each 3rd", "Q5_K"),
    ("Q3_K_M Q4_K_S Q4_K_M", "down", "falcon", _BASE),
    (_ALL, "V K", "8 experts", "Q8_0"),
    ("Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M", "O", "8 experts", "Q5_K"),
    ("IQ3_XXS IQ3_XS IQ3_S IQ3_M IQ4_NL IQ4_XS", "O", "8 experts", "Q5_K"),
    (_ALL, "O", "8 experts", _BASE),
    # The usual mixtures.
    ("Q4_0", "down", "imatrix, first 1/8", "Q4_1"),
    ("Q5_0", "down", "imatrix, first 1/8", "Q5_1"),
    ("Q2_K Q2_K_S IQ3_XXS IQ3_XS IQ3_S", "V", "grouped queries", "Q4_K"),
    ("Q2_K", "V down O", "", "Q3_K"),
    ("Q2_K_S IQ3_M", "down", "first 1/8", "Q4_K"),
    ("Q3_K_M", "V", "first 2", "Q5_K"),
    ("Q3_K_M", "down", "first 1/16", "Q5_K"),
    ("Q3_K_M", "V down O", "", "Q4_K"),
    ("Q3_K_L", "V down O", "", "Q5_K"),
    ("Q4_K_S", "V", "first 4", "Q5_K"),
    ("Q4_K_S", "down", "first 1/8", "Q5_K"),
    ("Q4_K_M Q5_K_M", "V", "ends or each 3rd V", "Q6_K"),
    ("Q4_K_M Q5_K_M", "down", "ends or each 3rd", "Q6_K"),
    ("IQ3_XXS", "V", "no imatrix", "IQ3_S"),
    ("IQ3_XXS", "down", "no imatrix, first 1/8", "Q4_K"),
    ("IQ3_XXS", "down", "no imatrix", "Q3_K"),
    ("IQ3_XXS", "O", "", "IQ3_S"),
    ("IQ3_XXS", "Q K", "", "IQ2_S"),
    ("IQ3_XS", "Q K", "", "IQ3_XXS"),
    ("IQ3_XS", "up gate", "middle layers", "IQ3_XXS"),
    ("IQ3_M", "V O", "", "Q4_K"),
    ("IQ3_M", "down", "8 experts, ends or each 3rd", "Q4_K"),
    ("IQ4_NL IQ4_XS", "V", "grouped queries", "Q5_K"),
    ("IQ4_NL IQ4_XS", "down", "no imatrix, first 1/8", "Q5_K"),
]
# Small matrices that these architectures keep as Q8_0 in every mixture.
_AT_LEAST_Q8_0 = {
    "glm5-next": ("attn_q_a", "attn_q_b", "nextn.eh_proj"),
    "muse-spark": ("ffn_latent", "attn_gate.weight"),
}


_SHARE_THAT_DEFEATS = 0.1  # of a model's weights


class Mixture:
    """One preset's types for one model, whatever rules do to other tensors or to their order."""

    def __init__(
        self, preset: Preset, base: QType, model: LazyModel, layers: int, imatrix: bool
    ) -> None:
        self._preset, self._base, self._layers, self._imatrix = preset, base, layers, imatrix
        self._architecture, self._tied = architecture_of(model), model.tied
        self._sensitive = _AT_LEAST_Q8_0.get(model.architecture, ())
        self._experts = model.count_setting("expert_count")
        heads = model.count_setting("attention.head_count")
        key_heads = model.count_setting("attention.head_count_kv", heads)
        self._grouped = key_heads > 0 and heads // key_heads >= 4
        self._is_70b = self._architecture.is_70b(layers, heads != key_heads)
        self._value_tensors = sum(self._role(tensor) is Role.V for tensor in model.tensors)
        name = preset.widens or preset.name
        self._rows = [row for row in MIXTURES if row[0] == _ALL or name in row[0].split()]
        self._ranks: dict[str, int] = {}
        seen = Counter[Role]()
        for tensor in sorted(model.tensors, key=output_order):
            self._ranks[tensor.name] = seen[self._role(tensor)]
            if not tensor.tags.kept:
                seen[self._role(tensor)] += 1

    def choose(self, tensor: TensorInfo) -> tuple[QType, str]:
        role, context = self._role(tensor), self._context(tensor)
        qtype, reason = self._base, "base type"
        subject = f"the preset's type for {_ROLE_WORDS[role]}"
        if self._preset.widens and role in (Role.OUTPUT, Role.EMBEDDING):
            return QType.Q8_0, subject
        if any(fragment in tensor.name for fragment in self._sensitive):
            return QType.Q8_0, "the preset's type for this architecture's small matrices"
        for _, roles, keys, name in self._rows:
            conditions = [CONDITIONS[key] for key in keys.split(", ") if key]
            applies = roles == _ALL or role in roles.split()
            if applies and all(condition.holds(context) for condition in conditions):
                if name != _BASE:
                    qtype = QType[name]
                    reason = " ".join([subject, *(condition.words for condition in conditions)])
                break
        exempt = self._preset.name in _IQ1_IQ2.split()
        if role is Role.V and self._is_70b and qtype in (QType.Q3_K, QType.Q4_K) and not exempt:
            qtype, reason = QType.Q5_K, f"{subject} of a 70B model"
        return qtype, reason

    def _role(self, tensor: TensorInfo) -> Role:
        role = tensor.tags.role
        if role is Role.EMBEDDING and self._tied:
            return Role.OUTPUT
        return Role.V if role is Role.QKV else role

    def _context(self, tensor: TensorInfo) -> TensorContext:
        rank, block = self._ranks[tensor.name], tensor.tags.block
        return TensorContext(
            falcon=self._architecture.is_falcon,
            layers=self._layers,
            experts=self._experts,
            grouped=self._grouped,
            imatrix=self._imatrix,
            value_tensors=self._value_tensors,
            rank=rank,
            layer=block if self._experts >= 2 and block is not None else rank,
            stacked=re.search(r"_(ch)?exps\.", tensor.name) is not None,
            rows_fit_base=tensor.columns % self._base.block_size == 0,
        )


def fitting_type(tensor: TensorInfo, wanted: QType) -> QType:
    """Return the wanted type, or its fallback if the rows are no whole number of its blocks."""
    qtype = wanted.for_rows_of(tensor.columns)
    if qtype is QType.F16 and wanted is not QType.F16 and tensor.qtype is QType.BF16:
        return QType.BF16  # F16 cannot hold all of BF16
    return qtype


def warn_of_fallbacks(decisions: list[Decision], total_size: Callable[[], int] | None) -> None:
    """Warn once for all tensors. With `total_size`, a much changed preset suggests a size."""
    fallen = [decision for decision in decisions if decision.fallback_from is not None]
    if not fallen:
        return
    swaps = {(d.fallback_from.name, d.qtype.name) for d in fallen if d.fallback_from is not None}
    lengths = sorted({decision.tensor.columns for decision in fallen})
    problem = (
        f"Fallback from {', '.join(f'{wanted} to {given}' for wanted, given in sorted(swaps))}: "
        f"those types' blocks do not divide the rows of {' or '.join(map(str, lengths[:4]))} in "
        f"{listed([decision.tensor for decision in fallen], 1)}."
    )
    weights = sum(decision.tensor.size for decision in decisions)
    quantized = sum(decision.tensor.size for decision in fallen if is_quantized(decision.qtype))
    if total_size and quantized > _SHARE_THAT_DEFEATS * weights:
        bits = math.ceil(80 * total_size() / weights) / 10
        problem += f" For a better model of this size, give {bits:g}bpw as the target."
    warn_unless_strict(problem)
