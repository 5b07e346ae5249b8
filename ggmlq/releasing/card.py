"""The text of a release's model card."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from .. import __version__
from ..model.model import Container
from ..model.naming import HUB_PAGES
from ..parsing.byte_sizes import size_text
from .files import CLOSE_COSINE, CLOSE_KLD, ReleasedFile, recommended
from .identity import Identity, has_name
from .markup import as_markdown, front_matter, table
from .usage import Use, how_to_run

# They describe the source's files, and not these.
_FORMAT_TAGS = frozenset(
    """safetensors onnx openvino pytorch tf jax rust coreml tflite transformers
    transformers.js""".split()
)
_PIPELINE_TAGS = frozenset(
    """text-generation feature-extraction sentence-similarity text-ranking text-classification
    translation summarization automatic-speech-recognition text-to-speech text-to-image
    text-to-video image-to-video image-to-image""".split()
)
_LANGUAGE = re.compile(r"[a-z]{2,3}|code|multilingual")  # the Hub refuses a card with any other


@dataclass(frozen=True)
class CardFacts:
    identity: Identity
    use: Use
    files: Sequence[ReleasedFile]  # from the largest down
    chart: str | None
    calibration: tuple[str, str] | None  # its file's name; and on what, if it is the release's own
    evaluation: str  # on what, such as "8,192 tokens of wiki.txt", or nothing


def card_text(facts: CardFacts) -> str:
    identity = facts.identity
    best, why = recommended(facts.files)
    name = identity.text("name") if has_name(identity.keys) else identity.stem
    form = "GGML" if identity.container is Container.LEGACY else "GGUF"
    sections = [
        _front_matter(identity, form),
        f"# {as_markdown(name)}, {form}",
        _introduction(identity, name),
        "## Which file to take",
        _advice(facts.files, best, why),
        _files_table(facts.files),
        _key(facts),
        f"![Loss against file size]({quote(facts.chart)})" if facts.chart else "",
        "## How to run it",
        how_to_run(facts.use, identity, best),
        "## How the files were made",
        _making(facts.calibration),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _front_matter(identity: Identity, form: str) -> str:
    tags, licenses = identity.texts("tags"), identity.text("license").split(",")
    pipeline = next((tag for tag in reversed(tags) if tag in _PIPELINE_TAGS), "")
    languages = [text.lower().partition("-")[0] for text in identity.texts("languages")]
    bases, relation = _lineage(identity)
    return front_matter(
        {
            "license": licenses if len(licenses) > 1 else licenses[0],
            "license_name": identity.text("license.name"),
            "license_link": identity.text("license.link"),
            "language": list(dict.fromkeys(filter(_LANGUAGE.fullmatch, languages))),
            "base_model": bases,
            "base_model_relation": relation if bases else "",
            "pipeline_tag": pipeline,
            "tags": list(
                dict.fromkeys(
                    tag for tag in (form.lower(), "ggmlq", *tags)
                    if tag != pipeline and tag not in _FORMAT_TAGS
                )
            ),
        }
    )  # fmt: skip


def _lineage(identity: Identity) -> tuple[list[str], str]:
    """The Hub lists a release under these models. It is a quantization of its own source alone."""
    if identity.repository:
        return [identity.repository], "finetune" if identity.merged_adapters else "quantized"
    bases = identity.base_repositories
    if identity.is_adapter:
        return bases, "adapter"
    return bases, "merge" if len(bases) > 1 else "finetune"


def _link(repository: str) -> str:
    return f"[{as_markdown(repository)}]({HUB_PAGES}{repository})"


def _introduction(identity: Identity, name: str) -> str:
    source = _link(identity.repository) if identity.repository else as_markdown(name)
    bases = " and ".join(map(_link, identity.base_repositories))
    if identity.is_adapter:
        text = f"The LoRA adapter {source}{bases and f' for {bases}'}, as llama.cpp takes it."
    else:
        text = f"Quantized files of {source}{bases and f', which comes from {bases}'}."
    if identity.merged_adapters:
        text += f" Merged into it: {as_markdown(', '.join(identity.merged_adapters))}."
    if terms := identity.text("license.name") or identity.text("license"):
        text += f" The original's licence, {as_markdown(terms)}, applies."
    return text


def _advice(files: Sequence[ReleasedFile], best: ReleasedFile, why: str) -> str:
    text = f"**Take {as_markdown(best.target)}** ({size_text(best.nbytes)}): it is {why}."
    if files[0] is not best:
        text += " A larger file is more faithful, and slower."
    if files[-1] is not best:
        text += " Take a smaller one only if this does not fit in your memory."
    return text


def _files_table(files: Sequence[ReleasedFile]) -> str:
    heads, cells = measures(files)
    rows = []
    for file, figures in zip(files, cells, strict=True):
        name = os.path.basename(file.paths[0])
        parts = f" and {len(file.paths) - 1} more" if len(file.paths) > 1 else ""
        link = f"[{as_markdown(name)}]({quote(name)}){parts}"
        rows.append([link, size_text(file.nbytes), f"{file.bits_per_weight:.2f}", *figures])
    heads = [head[0].upper() + head[1:] for head in heads]
    return table(["File", "Size", "Bits per weight", *heads], rows)


def measures(files: Sequence[ReleasedFile]) -> tuple[list[str], list[list[str]]]:
    """The heads of the columns of quality, and each file's cells."""

    def cell(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    if any(file.mean_cosine is not None for file in files):
        cosines = [[cell(file.mean_cosine, ".5f"), cell(file.min_cosine, ".5f")] for file in files]
        return ["mean cosine", "least"], cosines
    if any(file.mean_kld is not None for file in files):
        figures = [[cell(file.mean_kld, ".4f"), cell(file.same_top, ".1%")] for file in files]
        return ["KLD", "same top token"], figures
    return [], [[] for _ in files]


def _key(facts: CardFacts) -> str:
    if not facts.evaluation:
        return "The files' quality was not measured."
    measured = f"Measured in llama.cpp on {as_markdown(facts.evaluation)}."
    if any(file.mean_cosine is not None for file in facts.files):
        return (
            "The cosine says how alike a file's embedding of a passage is to the original's: 1 is "
            f"the same, and above {CLOSE_COSINE} counts as close here. {measured}"
        )
    return (
        "KLD, the mean Kullback-Leibler divergence, says how far a file's predictions are from the "
        f"original's: 0 is the same, and under {CLOSE_KLD} counts as close here. The last column "
        f"says how often both find the same next token likeliest. {measured}"
    )


def _making(calibration: tuple[str, str] | None) -> str:
    if calibration is None:
        return f"With ggmlq {__version__}, without a calibration."
    name, on = calibration
    if not on:
        return f"With ggmlq {__version__}, from the importance matrix {as_markdown(name)}."
    return (
        f"With ggmlq {__version__}, calibrated on {as_markdown(on)}. The calibration is "
        f"[{as_markdown(name)}]({quote(name)}), which is an importance matrix and no model."
    )
