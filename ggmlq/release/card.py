"""The text of a release's model card."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

import yaml

from .. import __version__
from ..inputs import format_layers, size_text
from ..model.naming import HUB_PAGES, last_name
from ..plan.options import Options
from ..plan.presets import find_preset
from .identity import Identity, has_name
from .licences import licence_fields
from .markdown import as_markdown, file_link, one_line
from .report import (
    CLOSE_COSINE,
    CLOSE_KLD,
    CLOSE_ORDER,
    ReleasedFile,
    figures_table,
    relative_loss,
)
from .usage import TEXT_USES, embedders_prompts, how_to_run, use_of

# They describe the source's files, and not these.
_FORMAT_TAGS = frozenset(
    """safetensors onnx openvino pytorch tf jax rust coreml tflite transformers
    transformers.js""".split()
)
_TEXT_ONLY = "ggmlq.text_only"
_PIPELINE_TAGS = frozenset(
    """text-generation feature-extraction sentence-similarity text-ranking text-classification
    translation summarization automatic-speech-recognition text-to-speech text-to-image
    text-to-video image-to-video image-to-image""".split()
)
# They promise sight or hearing, which a text model's file does not have.
_OTHER_SENSES = re.compile(
    r"(.*[-_ ])?(image|video|audio|speech|any)-(text-)?to-.*|vlm|vqa|ocr|image-captioning"
    r"|document-question-answering"
    r"|(.*[-_ ])?(multi-?modal|vision|visual|audio|image|video)([-_ ].*)?",
    re.I,
)
_SEEING = "image-text-to-text"
_LANGUAGE = re.compile(r"[a-z]{2,3}|code|multilingual")  # the Hub refuses a card with any other
# With these options a file is not what its name leads a downloader to expect.
_UNUSUAL_OPTIONS = """pure include exclude tensor_type output_tensor_type token_embedding_type
    leave_output_tensor include_weights exclude_weights""".split()


@dataclass(frozen=True)
class CardFacts:
    """All that the card is written from."""

    identity: Identity
    options: Options
    files: Sequence[ReleasedFile]  # from the largest down
    pruned: Sequence[str]  # the targets whose files lack some of the original's weights
    recommendation: tuple[ReleasedFile, str]  # the file to take, and why
    is_requantized: bool
    verification: str  # sentences on what was verified
    projector: str | None  # its name
    senses: Sequence[str]  # that it gives
    chart: str | None
    licences: Sequence[str]  # the files' names
    left_out: Sequence[str]  # targets of the usual ladder
    calibration: str | None  # on what; empty for an imatrix that was given, and None for none
    imatrix: str | None  # its name, if it is published
    evaluation: str  # on what, such as "4,080 tokens of the publisher's text", or nothing
    original_perplexity: float | None

    @property
    def lost_tags(self) -> list[str]:
        """Return the source's tags that are about the part of it that was left behind."""
        is_text = use_of(self.identity) in TEXT_USES or _TEXT_ONLY in self.identity.keys
        if self.projector or not is_text:
            return []
        return list(filter(_OTHER_SENSES.fullmatch, self.identity.texts("tags")))


def card_text(facts: CardFacts) -> str:
    identity = facts.identity
    best, why = facts.recommendation
    name = last_name(identity.text("name")) if has_name(identity.keys) else identity.stem
    sections = [
        _front_matter(facts),
        f"# {as_markdown(name)}, {identity.form}",
        _introduction(facts, name),
        *_cautions(facts),
        "## Which file to take",
        _advice(facts, best, why),
        _files_table(facts.files, best),
        _memory_key(facts, best),
        _tags(facts),
        _table_key(facts),
        f"Left out of the usual set: {', '.join(facts.left_out)}." if facts.left_out else "",
        f"![Loss against file size]({quote(facts.chart)})" if facts.chart else "",
        "## How to run it",
        *how_to_run(identity, best, facts.projector, facts.senses),
        embedders_prompts(identity),
        "## How the files were made",
        _making(facts),
        as_markdown(facts.verification),
        _unusual_options(facts.options),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _front_matter(facts: CardFacts) -> str:
    identity, lost = facts.identity, facts.lost_tags
    # A tag with a slash holds a path, or names a model that the Hub links by itself.
    tags = [tag for tag in identity.texts("tags") if tag not in lost and tag == last_name(tag)]
    pipeline = next((tag for tag in reversed(tags) if tag in _PIPELINE_TAGS), "")
    others = [tag for tag in tags if tag != pipeline and tag not in _FORMAT_TAGS]
    if "vision" in facts.senses and use_of(identity) in ("chat", "completion"):
        pipeline, others = _SEEING, [tag for tag in others if tag != _SEEING]
    languages = [text.lower().partition("-")[0] for text in identity.texts("languages")]
    bases, relation = _lineage(facts)
    return _as_yaml(
        {
            **licence_fields(identity, facts.licences),
            "language": list(dict.fromkeys(filter(_LANGUAGE.fullmatch, languages))),
            "base_model": bases,
            "base_model_relation": relation if bases else "",
            "pipeline_tag": pipeline,
            "tags": list(dict.fromkeys([identity.form.lower(), "ggmlq", *others])),
        }
    )


def _lineage(facts: CardFacts) -> tuple[list[str], str]:
    """Return the models under which the Hub lists the release, and its relation to them."""
    identity = facts.identity
    if identity.repository:
        is_changed = identity.merged_adapters or len(facts.pruned) == len(facts.files)
        return [identity.repository], "finetune" if is_changed else "quantized"
    bases = identity.base_repositories
    if identity.is_adapter:
        return bases, "adapter"
    return bases, "merge" if len(bases) > 1 else "finetune"


def _link(repository: str) -> str:
    return f"[{as_markdown(repository)}]({HUB_PAGES}{repository})"


def _introduction(facts: CardFacts, name: str) -> str:
    identity = facts.identity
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
    if facts.licences:
        text += f" See {', '.join(map(file_link, facts.licences))}."
    return text


def _cautions(facts: CardFacts) -> Iterator[str]:
    text_only = "**These files are text only.**"
    if _TEXT_ONLY in facts.identity.keys and not facts.projector:
        yield f"{text_only} The original's parts for images or sound are left out."
    elif facts.lost_tags:
        yield f"{text_only} They take no images or sound."
    if facts.pruned:
        targets = as_markdown(", ".join(facts.pruned))
        text = f"**Pruned: {targets}.** Parts of the original are left out"
        if layers := sorted(set(facts.options.prune_layers)):
            text += f" (layers {format_layers(layers)}, counted from 0)"
        yield f"{text}, so expect more loss than from quantizing alone."
    if facts.is_requantized:
        yield "**The source was already quantized.** Its errors add to these files' own."


def _unusual_options(options: Options) -> str:
    given = [f"`--{x.replace('_', '-')}`" for x in options.shaping() if x in _UNUSUAL_OPTIONS]
    text = f"They differ from the usual files of their names, being made with {', '.join(given)}."
    return text if given else ""


def _advice(facts: CardFacts, best: ReleasedFile, why: str) -> str:
    files = facts.files
    text = f"**Take {as_markdown(best.target)}** ({size_text(best.nbytes)}): it is {why}."
    larger = [relative_loss(file) for file in files[: files.index(best)]]
    is_beaten = all((loss or 0) <= (relative_loss(best) or 0) for loss in larger)
    if larger and is_beaten and len(facts.pruned) in (0, len(files)):
        text += " A larger file is more faithful, and slower."
    if files[-1] is not best:
        text += " Take a smaller one only if this does not fit in your memory."
    return text


def _memory_key(facts: CardFacts, file: ReleasedFile) -> str:
    if file.context is None:
        return ""
    parts = "weights, cache and buffers" + (", with the projector's" if facts.projector else "")
    return (
        f"The memory is what llama.cpp takes on a CPU for one sequence of {file.context:,} tokens "
        f"(`-c {file.context}`): {parts}."
    )


def _tags(facts: CardFacts) -> str:
    if (
        all(find_preset(file.target) for file in facts.files)
        or use_of(facts.identity) not in TEXT_USES
    ):
        return ""
    return (
        "A file that was made to a size or a recipe mixes types. A type that ends its name is only "
        "a tag near its bits per weight."
    )


def _files_table(files: Sequence[ReleasedFile], best: ReleasedFile) -> str:
    heads, cells = figures_table(files, with_errors=True)
    rows = []
    for file, figures in zip(files, cells, strict=True):
        name = file_link(os.path.basename(file.paths[0]))
        name += f" and {len(file.paths) - 1} more" if len(file.paths) > 1 else ""
        is_marked = file is best and len(files) > 1
        rows.append([f"**{name}** (recommended)" if is_marked else name, *figures])
    heads = ["File", *(head[0].upper() + head[1:] for head in heads)]
    rule = ["---", *["--:"] * (len(heads) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (heads, rule, *rows))


def _table_key(facts: CardFacts) -> str:
    if not facts.evaluation:
        return "The files were not run, and their quality was not measured."
    original = "quantized source" if facts.is_requantized else "unquantized GGUF"
    which = "Those with figures" if None in map(relative_loss, facts.files) else "All"
    measured = (
        f"The original here is the {original} that the files were made from. {which} were run "
        f"as stored, in llama.cpp, and scored on {as_markdown(facts.evaluation)}."
    )
    if facts.original_perplexity is not None:
        measured += f" The {original}'s perplexity is {facts.original_perplexity:.2f}."
    if any(file.same_order is not None for file in facts.files):
        meaning = (
            "The score change is how far a file's scores are from the original's, on average. The "
            f"same order is how often both rank two inputs alike: {CLOSE_ORDER:.0%} counts as "
            "close here."
        )
    elif any(file.mean_cosine is not None for file in facts.files):
        meaning = (
            "The cosine says how alike a file's embedding of a passage is to the original's: 1 is "
            f"the same, and above {CLOSE_COSINE} counts as close here."
        )
    else:
        meaning = (
            "KLD, the mean Kullback-Leibler divergence, says how far a file's predictions are from "
            f"the original's: 0 is the same, and under {CLOSE_KLD} counts as close here. The same "
            "top token is how often both find the same next token likeliest. After each ± is "
            "a standard error."
        )
    return f"{meaning}\n\n{measured}"


def _making(facts: CardFacts) -> str:
    start = f"With ggmlq {__version__}"
    if facts.calibration is None:
        return f"{start}, without a calibration."
    if not facts.calibration:
        return f"{start}, from an importance matrix that is not published here."
    text = f"{start}, calibrated on {as_markdown(facts.calibration)}."
    if facts.imatrix is None:
        return f"{text} The calibration is not published."
    link = file_link(facts.imatrix)
    return f"{text} The calibration is {link}, which is an importance matrix and no model."


def _as_yaml(values: Mapping[str, str | list[str]]) -> str:
    """Return a card's front matter, without the values that are empty."""

    def plain(text: str) -> str:
        # Some readers end the front matter at three hyphens, wherever they stand.
        return re.sub("-{3,}", "--", one_line(text))

    fields = {
        key: plain(value) if isinstance(value, str) else list(map(plain, value))
        for key, value in values.items()
        if value
    }
    return f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)}---"
