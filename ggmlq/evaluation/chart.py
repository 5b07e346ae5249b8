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
    files: Sequence[tuple[str, ModelEvaluation]], original: str, form: str
) -> bytes:
    """Draw files, each with its label, and return the image. `form` is png, svg or pdf."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    image = io.BytesIO()
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(8, 5), layout="constrained")
        axes = figure.subplots()
        for label, file in files:
            point = (file.nbytes / 1e6, max(_loss(file)[1], _LEAST_LOSS))
            axes.errorbar(*point, yerr=file.mean_kld_error, marker="o", color="C0", capsize=3)
            name = printable(label)
            axes.annotate(name, point, (6, 4), textcoords="offset points", fontsize="small")
        axes.set(
            xlabel="file size, MB",
            ylabel=f"{_loss(files[0][1])[0]} (lower is better)",
            yscale="log",
            title=f"against {printable(original)}",
        )
        axes.margins(0.15)
        # The usual labels of a logarithmic axis are formulas, which are switched off above.
        low, high = axes.get_ylim()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else NullFormatter())
        axes.grid(alpha=0.3, which="both")
        figure.savefig(image, format=form)
    return image.getvalue()
