"""The target that keeps a packed source's own codes, and so rounds nothing twice."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import BadValueError, option, printable
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import Packing, TensorInfo, listed
from ..qtype import QType, is_quantized
from ..remarks import note
from ..runtimes.runtime import Runtime
from .plan import Decision
from .presets import as_preset, find_preset
from .recipes import Recipe

_GRIDS = (QType.Q4_0, QType.Q4_1, QType.Q5_0, QType.Q5_1, QType.Q8_0, QType.MXFP4, QType.NVFP4)


@dataclass(frozen=True)
class OwnCodes:
    """The edit that gives a packed source's weights as blocks. It comes before any other."""

    def apply(self, model: LazyModel) -> LazyModel:
        model = model.in_own_codes() if model.in_own_codes else model
        number = as_preset(max(_GRIDS, key=_packed_sizes(model).__getitem__).name).number
        return model.with_metadata({"general.file_type": Value.of(Kind.U32, number)})


def _packed_sizes(model: LazyModel) -> Counter[QType]:
    sizes = Counter[QType]()
    for tensor in model.tensors:
        sizes[tensor.qtype] += tensor.size if tensor.packing else 0
    return sizes


def exact_type(source: LazyModel, runtime: Runtime) -> QType | None:
    """Return the commonest type of a packed source's own codes, if at least half can be kept."""
    if source.in_own_codes is None or runtime.weight_types or runtime.decodes:
        return None
    sizes = _packed_sizes(source.in_own_codes())
    decoded = sum(size for qtype, size in sizes.items() if not is_quantized(qtype))
    commonest = max(_GRIDS, key=sizes.__getitem__)
    return commonest if 2 * decoded <= sizes.total() and commonest in runtime.types else None


def keeps_codes(source: LazyModel, recipe: Recipe, runtime: Runtime) -> bool:
    """Say whether the recipe asks for a packed source's exact type, or for a copy."""
    preset = None if recipe.size or recipe.prune else find_preset(recipe.base_text)
    if preset is None or preset.base not in (None, *_GRIDS):
        return False
    exact = exact_type(source, runtime)
    return exact is not None and preset.base in (None, exact)


def second_rounding(
    path: str, tensor: TensorInfo, packing: Packing, exact: QType | None
) -> BadValueError:
    """Return the refusal for quantizing a packed weight again."""
    lack = "No quantized type has its grid here"
    if packing.scheme == QType.NVFP4.name:
        lack += ", or not every llama.cpp applies its second scale to this model"
    remedy = f"{lack}. F32 keeps the weights exactly, and F16 nearly"
    if exact:
        remedy = f"The target {exact.name} keeps its own codes, unless a rule gives another type"
    return BadValueError(
        f"{printable(path)} is already quantized ({tensor.label} is packed as {packing.scheme}), "
        f"and errors add up. {remedy}. To round twice, pass {option('allow_requantize', True)}."
    )


def note_exactness(decisions: Sequence[Decision]) -> None:
    """Say how near the file is to its packed source."""
    copied = (d.tensor for d in decisions if is_quantized(d.qtype) and not d.converts)
    kept = [tensor.packing for tensor in copied if tensor.packing]
    if not kept:
        return
    changed = [d for d in decisions if d.converts and d.qtype is not QType.F32]
    losses = sorted({packing.rounded for packing in kept} - {""})
    but = f", but for float16's rounding of {' and of '.join(losses)}" if losses else ""
    text = f"{len(kept)} tensors keep the codes that they have as {kept[0].scheme}"
    if changed:
        types = " or ".join(sorted({decision.qtype.name for decision in changed}))
        others = listed([decision.tensor for decision in changed], 1)
        note(f"{text}, and are exact{but}. Rounded to {types}: {others}.")
    else:
        note(f"{text}, and the others are copied. The file is exact{but}.")
