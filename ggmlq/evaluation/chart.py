"""The chart of what files have lost against their sizes. It needs matplotlib."""

import io
from collections.abc import Sequence

from ..errors import printable
from .evaluate_models import ModelEvaluation

_LEAST_LOSS = 1e-8  # a logarithmic axis has no zero


def _loss(file: ModelEvaluation) -> tuple[str, float]:
    if file.mean_score_change is not None:
        return "mean change of a score", file.mean_score_change
    if file.mean_cosine is not None:
        return "1 - mean cosine", 1 - file.mean_cosine
    return "mean KL divergence", file.mean_kld or 0


def divergence_chart(
    files: Sequence[tuple[str, ModelEvaluation]], original: str, form: str, recommended: str = ""
) -> bytes:
    """Draw files, each with its label, and return the image. `form` is png, svg or pdf."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    unit, unit_bytes = ("GB", 1e9) if min(f.nbytes for _, f in files) >= 1e9 else ("MB", 1e6)
    image = io.BytesIO()
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 5), dpi=120, layout="constrained")
        axes = figure.subplots()
        for label, file in files:
            point = (file.nbytes / unit_bytes, max(_loss(file)[1], _LEAST_LOSS))
            name, colour, weight = printable(label), "C0", "normal"
            if label == recommended:
                name, colour, weight = f"{name} (recommended)", "C3", "bold"
                axes.plot(*point, "o", color=colour, markersize=14, fillstyle="none")
            axes.errorbar(*point, yerr=file.mean_kld_error, marker="o", color=colour, capsize=3)
            axes.annotate(name, point, (9, 5), textcoords="offset points", weight=weight)
        axes.set(
            xlabel=f"file size, {unit}",
            ylabel=f"{_loss(files[0][1])[0]} (lower is better)",
            yscale="log",
            title=f"{printable(original)}: what each file loses against the original",
        )
        axes.margins(0.15)
        # The usual labels of a logarithmic axis are formulas, which are switched off above.
        low, high = axes.get_ylim()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else NullFormatter())
        axes.grid(alpha=0.3, which="both")
        figure.savefig(image, format=form)
    return image.getvalue()
