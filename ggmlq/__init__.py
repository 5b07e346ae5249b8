"""Fast, accurate quantization of model weights to GGML's block formats.

The names in `__all__` are the public interface. The submodules, except `reference` and `training`,
are private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

try:
    _import_module(".kernels._kernels", __name__)
except ModuleNotFoundError as _error:
    raise ImportError(
        "ggmlq's C extension is not built in this checkout. Run `pip install -e .` there, "
        "or leave the checkout's folder to use an installed ggmlq."
    ) from _error

__version__: str
__all__ = [
    "Calibrator",
    "GgmlqError",
    "Model",
    "QType",
    "Recipe",
    "Report",
    "Rule",
    "Tensor",
    "TensorReport",
    "Uniform",
    "calibrate_model",
    "dequantize_array",
    "evaluate_models",
    "fake_quantize_array",
    "histogram",
    "open_model",
    "quantize_array",
    "quantize_file",
    "reference",
    "release_model",
    "verify_model",
]

if _TYPE_CHECKING:
    from . import reference
    from .arrays import dequantize_array, fake_quantize_array, histogram, quantize_array
    from .calibration.calibrate_model import calibrate_model
    from .calibration.calibrator import Calibrator
    from .errors import GgmlqError
    from .evaluation.evaluate_models import evaluate_models
    from .inspecting import Model, Tensor, open_model
    from .kernels.uniform import Uniform
    from .plan.recipes import Recipe, Rule
    from .qtype import QType
    from .quantizing.quantize_file import quantize_file
    from .release.release_model import release_model
    from .run.report import Report, TensorReport
    from .verification.verify_model import verify_model
else:
    # Names load on first use, so that the command can configure NumPy before importing it, and
    # array users do not pay for the file code.
    _HOMES = {
        "arrays": ("dequantize_array", "fake_quantize_array", "histogram", "quantize_array"),
        "calibration.calibrate_model": ("calibrate_model",),
        "calibration.calibrator": ("Calibrator",),
        "errors": ("GgmlqError",),
        "evaluation.evaluate_models": ("evaluate_models",),
        "inspecting": ("Model", "Tensor", "open_model"),
        "kernels.uniform": ("Uniform",),
        "plan.recipes": ("Recipe", "Rule"),
        "qtype": ("QType",),
        "quantizing.quantize_file": ("quantize_file",),
        "release.release_model": ("release_model",),
        "run.report": ("Report", "TensorReport"),
        "verification.verify_model": ("verify_model",),
    }

    def __getattr__(name: str) -> object:
        if name == "reference":
            return _import_module(".reference", __name__)
        if name == "__version__":
            globals()[name] = _import_module(".version", __name__).installed_version()
            return globals()[name]
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(_import_module(f".{module}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
