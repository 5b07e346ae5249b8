"""What the options do not allow a plan to do."""

from ..errors import BadValueError, option, printable
from ..model.model import LazyModel
from ..qtype import is_quantized
from ..remarks import current_remarks
from ..runtimes.llama_cpp_architectures import LLAMA_CPP_ARCHITECTURES
from .options import Options
from .plan import Decision


def is_for_llama_cpp(model: LazyModel) -> bool:
    """An architecture that llama.cpp does not know may have a runtime with other limits."""
    return model.architecture in LLAMA_CPP_ARCHITECTURES


def check_requantizing(model: LazyModel, decisions: list[Decision], options: Options) -> None:
    for decision in decisions:
        tensor = decision.tensor
        stored = tensor.qtype if tensor.decoded_from is None else tensor.decoded_from
        changes = decision.converts or tensor.decoded_from is not None
        if changes and is_quantized(stored) and not options.allow_requantize:
            raise BadValueError(
                f"{printable(model.path)} is already quantized ({tensor.label} is "
                f"{stored.name}), and errors add up. Start from the float model, or pass "
                f"{option('allow_requantize', True)}."
            )


def check_objections(model: LazyModel, options: Options) -> None:
    objections = current_remarks().objections
    if objections and options.strict:
        raise BadValueError(
            f"{printable(model.path)}: {objections[0]} {option('strict', True)} refuses that."
        )
