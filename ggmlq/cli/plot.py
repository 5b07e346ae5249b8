"""The charts of `ggmlq compare --plot` and `ggmlq evaluate --plot`."""

import io
import os
from importlib.util import find_spec

from ..errors import BadValueError, MissingExtraError, printable
from ..evaluation.chart import divergence_chart
from ..evaluation.evaluate_models import EvaluationReport
from ..files.destinations import check_destinations
from ..files.output_file import FileLayout, save_bytes
from ..inspecting import Comparison
from ..model.tensor import position_of
from ..run.report import full_name

_FORMATS = ("png", "svg", "pdf")
_MOST_ROLES = 20


def _format_of(path: str) -> str:
    return os.path.splitext(path)[1][1:].lower()


def check_plot(path: str, inputs: list[str], force: bool) -> None:
    """Refuse, before any work, a chart that could not be drawn or written."""
    if _format_of(path) not in _FORMATS:
        raise BadValueError(f"--plot {printable(path)}: the name must end in .png, .svg or .pdf.")
    if find_spec("matplotlib") is None:
        raise MissingExtraError("--plot needs ggmlq's `plot` extra: pip install matplotlib")
    check_destinations([FileLayout(path)], inputs, force=force)


def write_plot(comparison: Comparison, path: str, force: bool) -> None:
    """Draw each role's error by layer, and write the image."""
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    roles: dict[str, list[tuple[int | None, float]]] = {}
    for tensor in [t for t in comparison.tensors if t.relative_rmse] or comparison.tensors:
        stack, layer, part, *_ = position_of(tensor.name)
        side = stack.rpartition(".")[0]  # such as the encoder
        role = (f"{side}.{part}" if side else part).removesuffix(".weight")
        roles.setdefault(full_name(role, tensor.section), []).append((layer, tensor.relative_rmse))

    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(10, 5.5), layout="constrained")
        axes = figure.subplots()
        colours = colormaps["tab10" if len(roles) <= 10 else "tab20"]
        for index, (role, points) in enumerate(sorted(list(roles.items())[:_MOST_ROLES])):
            label, colour = printable(role), colours(index)
            by_layer = sorted((layer, error) for layer, error in points if layer is not None)
            if by_layer:
                axes.plot(*zip(*by_layer, strict=True), marker="o", color=colour, label=label)
            else:
                axes.axhline(points[0][1], linestyle="--", color=colour, label=label)
        names = (
            printable(os.path.basename(p)) for p in (comparison.quantized, comparison.original)
        )
        axes.set(
            xlabel="layer", ylabel="relative RMSE", title=" against ".join(names), ylim=(0, None)
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        title = f"worst {_MOST_ROLES} of {len(roles)}" if len(roles) > _MOST_ROLES else None
        figure.legend(loc="outside right upper", fontsize="small", title=title)
        image = io.BytesIO()
        figure.savefig(image, format=_format_of(path))
    save_bytes(path, image.getvalue(), force=force)


def write_divergence_plot(report: EvaluationReport, path: str, force: bool) -> None:
    files = [(os.path.basename(file.path).removesuffix(".gguf"), file) for file in report.models]
    original = os.path.basename(os.path.normpath(report.original))
    save_bytes(path, divergence_chart(files, original, _format_of(path)), force=force)
