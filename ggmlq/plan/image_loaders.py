"""Keeping an image or video model's plan within what its loaders take."""

from ..errors import BadValueError, option, printable
from ..files.gguf import LoaderLimits
from ..model.model import LazyModel
from ..model.tensor import listed
from ..qtype import INTEGERS, QType, is_quantized
from ..runtimes import image_architectures
from ..runtimes.architectures import architecture_of
from .plan import Decision

IMAGE_LOADER_LIMITS = LoaderLimits(image_architectures.MAX_NAME_BYTES, image_architectures.MAX_RANK)


def is_image_model(model: LazyModel) -> bool:
    return isinstance(architecture_of(model), image_architectures.ImageFamily)


def give_float_types(decisions: list[Decision], weights: QType | None) -> None:
    for decision in decisions:
        if not decision.selected:
            decision.qtype = image_architectures.float_type(decision.tensor, weights)


def refuse_unloadable(model: LazyModel, decisions: list[Decision]) -> None:
    """Blocks that the source already had are not this plan's doing, and pass."""
    chosen = [
        d
        for d in decisions
        if d.qtype not in INTEGERS and (d.converts or not is_quantized(d.qtype))
    ]
    unknown = [d for d in chosen if d.qtype not in image_architectures.TYPES]
    if unknown and model.architecture != image_architectures.ANY_TYPE_LOADER:
        raise BadValueError(
            f"{printable(model.path)}: diffusers cannot load {unknown[0].qtype.name}, and "
            f"ComfyUI-GGUF has no quick decoder for it: {listed([d.tensor for d in unknown], 2)}. "
            "A K-quant suits every loader. For a file that only stable-diffusion.cpp takes, pass "
            f"{option('arch', image_architectures.ANY_TYPE_LOADER)}."
        )
    plain = (QType.F32, QType.F16)
    if misread := [
        d.tensor
        for d in chosen
        if d.qtype not in plain and not image_architectures.is_linear(d.tensor)
    ]:
        raise BadValueError(
            f"{printable(model.path)}: ComfyUI-GGUF and diffusers need {listed(misread, 2)} as F32 "
            "or F16. Any target but `copy` sees to that, unless a rule or a flag selects them."
        )
