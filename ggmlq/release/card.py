"""The text of a release's model card."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

import yaml

from .. import __version__
from ..checkpoints.description import as_text
from ..inputs import format_layers, size_text
from ..model import naming as keys
from ..model.metadata import Kind
from ..model.naming import HUB_PAGES, last_name
from ..plan.options import Options
from ..plan.presets import find_preset
from ..runtimes.architectures import predicts_tokens
from ..runtimes.runtime import ImageLoaders, LlamaCpp
from .identity import SHARD, Identity, has_name
from .licences import licence_fields
from .report import (
    CLOSE_COSINE,
    CLOSE_KLD,
    CLOSE_ORDER,
    ReleasedFile,
    figures_table,
    recommended,
    relative_loss,
)

_RANKING = 4  # as a pooling_type
_OLLAMA_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}
# They describe the source's files, and not these.
_FORMAT_TAGS = frozenset(
    """safetensors onnx openvino pytorch tf jax rust coreml tflite transformers
    transformers.js""".split()
)
_TEXT_ONLY, _PROMPTS = "ggmlq.text_only", "ggmlq.prompts."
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
_MEDIA = {
    "vision": ("pictures", '--image picture.jpg -p "Describe this picture."'),
    "audio": ("sound", '--audio speech.wav -p "Transcribe this."'),
}
_LANGUAGE = re.compile(r"[a-z]{2,3}|code|multilingual")  # the Hub refuses a card with any other
# Underscores within a word, and full stops outside a link, mean nothing to Markdown.
_ACTIVE = re.compile(r"[\\`*\[\]|#~!${}]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|@")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# With these options a file is not what its name leads a downloader to expect.
_UNUSUAL_OPTIONS = """pure include exclude tensor_type output_tensor_type token_embedding_type
    leave_output_tensor include_weights exclude_weights""".split()

_Use = Literal["chat", "completion", "embedding", "ranking", "adapter", "speech", "images", "other"]
_TEXT_USES = ("chat", "completion", "embedding", "ranking")


def _use_of(identity: Identity) -> _Use:
    runtime, model = identity.runtime, identity.runtime.model
    if identity.is_adapter:
        return "adapter"
    if runtime.format == "whisper":
        return "speech"
    if isinstance(runtime, ImageLoaders):
        return "images"
    if not isinstance(runtime, LlamaCpp) or "tokenizer.ggml.model" not in model.metadata:
        return "other"
    if model.count_setting("pooling_type") == _RANKING:
        return "ranking"
    if not predicts_tokens(model):
        return "embedding"
    return "chat" if "tokenizer.chat_template" in identity.keys else "completion"


def _how_to_run(identity: Identity, file: ReleasedFile, projector: str | None) -> str:
    use, name = _use_of(identity), os.path.basename(file.paths[0])  # which needs no quoting
    program, command = {
        "chat": ("llama.cpp, to chat in a browser", f"llama-server -m {name}"),
        "completion": ("llama.cpp", f'llama-completion -m {name} -p "Once upon a time"'),
        "embedding": ("llama.cpp", f"llama-server -m {name} --embeddings"),
        "ranking": ("llama.cpp", f"llama-server -m {name} --reranking"),
        "adapter": ("llama.cpp and the base model", f"llama-cli -m BASE.gguf --lora {name}"),
        "speech": ("whisper.cpp", f"whisper-cli -m {name} -f speech.wav"),
        "images": ("ComfyUI-GGUF, stable-diffusion.cpp or diffusers", ""),
        "other": ("a program that reads this model in GGML's formats", ""),
    }[use]
    if not command:
        return f"Load the file with {program}, in place of the original's weights."
    download = "Download all parts of the file" if len(file.paths) > 1 else "Download the file"
    if projector:
        download += " and the projector"
        command += f" --mmproj {projector}" if command.startswith("llama-server") else ""
    text = f"{download}. Then, with {program}:\n\n```sh\n{command}\n```"
    if use == "chat" and len(file.paths) == 1:
        text += f"\n\nOr{', for text alone,' if projector else ''} {_with_ollama(identity, name)}"
    return text


def _projector(facts: "CardFacts", file: ReleasedFile) -> str:
    if not facts.projector:
        return ""
    media = [_MEDIA[sense] for sense in facts.senses]
    link = f"[{_as_markdown(facts.projector)}]({quote(facts.projector)})"
    text = f"For {' and '.join(what for what, _ in media)}, any file needs the projector, {link}."
    if _use_of(facts.identity) != "chat":
        return text
    start = f"llama-mtmd-cli -m {os.path.basename(file.paths[0])} --mmproj {facts.projector}"
    commands = "\n".join(f"{start} {flags} --jinja" for _, flags in media)
    return f"{text}\n\n```sh\n{commands}\n```"


def _with_ollama(identity: Identity, name: str) -> str:
    lines = [f"FROM ./{name}"]
    for key, parameter in _OLLAMA_PARAMETERS.items():
        value = identity.keys.get(keys.SAMPLING + key)
        if value and value.kind in (Kind.F32, Kind.I32, Kind.U32):
            lines.append(f"PARAMETER {parameter} {value.decode():g}")
    model = re.sub("[^a-z0-9.]+", "-", identity.stem.lower())[:60].strip("-.") or "model"
    modelfile = "\n".join(lines)
    return (
        f"with Ollama, from this `Modelfile`:\n\n```text\n{modelfile}\n```\n\n"
        f"```sh\nollama create {model}\nollama run {model}\n```"
    )


@dataclass(frozen=True)
class CardFacts:
    """All that the card is written from."""

    identity: Identity
    options: Options
    files: Sequence[ReleasedFile]  # from the largest down
    pruned: Sequence[str]  # the targets whose files lack some of the original's weights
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
    def recommendation(self) -> tuple[ReleasedFile, str]:
        """Return the file to take, and why. Only a measurement can speak for a pruned one."""
        whole = [file for file in self.files if file.target not in self.pruned]
        if self.evaluation or len(whole) in (0, len(self.files)):
            return recommended(self.files)
        best, why = recommended(whole)
        return best, f"{why} among those that are not pruned"

    @property
    def lost_tags(self) -> list[str]:
        """Return the source's tags that are about the part of it that was left behind."""
        is_text = _use_of(self.identity) in _TEXT_USES or _TEXT_ONLY in self.identity.keys
        if self.projector or not is_text:
            return []
        return list(filter(_OTHER_SENSES.fullmatch, self.identity.texts("tags")))


def card_text(facts: CardFacts) -> str:
    identity = facts.identity
    best, why = facts.recommendation
    name = last_name(identity.text("name")) if has_name(identity.keys) else identity.stem
    sections = [
        _front_matter(facts),
        f"# {_as_markdown(name)}, {identity.form}",
        _introduction(identity, name),
        *_cautions(facts),
        "## Which file to take",
        _advice(facts, best, why),
        _files_table(facts.files),
        _tags(facts, best),
        _table_key(facts),
        f"Left out of the usual set: {', '.join(facts.left_out)}." if facts.left_out else "",
        f"![Loss against file size]({quote(facts.chart)})" if facts.chart else "",
        "## How to run it",
        _projector(facts, best),
        _how_to_run(identity, best, facts.projector),
        _prompts(identity),
        "## How the files were made",
        _making(facts),
        _as_markdown(facts.verification),
        _unusual_options(facts.options),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _front_matter(facts: CardFacts) -> str:
    identity, lost = facts.identity, facts.lost_tags
    # A tag with a slash holds a path, or names a model that the Hub links by itself.
    tags = [tag for tag in identity.texts("tags") if tag not in lost and tag == last_name(tag)]
    pipeline = next((tag for tag in reversed(tags) if tag in _PIPELINE_TAGS), "")
    others = [tag for tag in tags if tag != pipeline and tag not in _FORMAT_TAGS]
    if "vision" in facts.senses and _use_of(identity) in ("chat", "completion"):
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
    return f"[{_as_markdown(repository)}]({HUB_PAGES}{repository})"


def _introduction(identity: Identity, name: str) -> str:
    source = _link(identity.repository) if identity.repository else _as_markdown(name)
    bases = " and ".join(map(_link, identity.base_repositories))
    if identity.is_adapter:
        text = f"The LoRA adapter {source}{bases and f' for {bases}'}, as llama.cpp takes it."
    else:
        text = f"Quantized files of {source}{bases and f', which comes from {bases}'}."
    if identity.merged_adapters:
        text += f" Merged into it: {_as_markdown(', '.join(identity.merged_adapters))}."
    if terms := identity.text("license.name") or identity.text("license"):
        text += f" The original's licence, {_as_markdown(terms)}, applies."
    return text


def _cautions(facts: CardFacts) -> Iterator[str]:
    text_only = "**These files are text only.**"
    if _TEXT_ONLY in facts.identity.keys and not facts.projector:
        yield f"{text_only} The original's parts for images or sound are left out."
    elif facts.lost_tags:
        yield f"{text_only} They take no images or sound."
    if facts.pruned:
        targets = _as_markdown(", ".join(facts.pruned))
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


def _prompts(identity: Identity) -> str:
    """Show an embedder's prompts as JSON, since they may be empty and their spaces matter."""
    names, texts = (identity.keys.get(_PROMPTS + key) for key in ("names", "texts"))
    lists = [value.decode() for value in (names, texts) if value]
    if len(lists) < 2 or not all(isinstance(items, list) and items for items in lists):
        return ""
    prompts = {str(name): str(text) for name, text in zip(*lists, strict=False)}
    text = "The model expects a prompt before each text, and llama.cpp adds none: add it yourself."
    if default := keys.text_in(identity.keys, _PROMPTS + "default"):
        text += f" The original uses {_as_markdown(default)} unless another is asked for."
    return f"{text}\n\n```json\n{as_text(json.dumps(prompts, indent=2, ensure_ascii=False))}\n```"


def _advice(facts: CardFacts, best: ReleasedFile, why: str) -> str:
    files = facts.files
    text = f"**Take {_as_markdown(best.target)}** ({size_text(best.nbytes)}): it is {why}."
    larger = [relative_loss(file) for file in files[: files.index(best)]]
    is_beaten = all((loss or 0) <= (relative_loss(best) or 0) for loss in larger)
    if larger and is_beaten and len(facts.pruned) in (0, len(files)):
        text += " A larger file is more faithful, and slower."
    if files[-1] is not best:
        text += " Take a smaller one only if this does not fit in your memory."
    return text


def _tags(facts: CardFacts, best: ReleasedFile) -> str:
    """Give the best file's tag, without which llama.cpp downloads Q4_K_M."""
    are_presets = all(find_preset(file.target) for file in facts.files)
    if are_presets or _use_of(facts.identity) not in _TEXT_USES:
        return ""
    tag = SHARD.sub("", best.paths[0]).removesuffix(".gguf").rpartition("-")[2]
    return (
        "A file that was made to a size or a recipe mixes types. A type that ends its name is only "
        f"a tag near its bits per weight. With llama.cpp's `-hf`, add `:{tag}` to this "
        f"repository's name to get {_as_markdown(best.target)}."
    )


def _files_table(files: Sequence[ReleasedFile]) -> str:
    heads, cells = figures_table(files)
    rows = []
    for file, figures in zip(files, cells, strict=True):
        name = os.path.basename(file.paths[0])
        parts = f" and {len(file.paths) - 1} more" if len(file.paths) > 1 else ""
        link = f"[{_as_markdown(name)}]({quote(name)}){parts}"
        rows.append([link, *figures])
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
        f"as stored, in llama.cpp, and scored on {_as_markdown(facts.evaluation)}."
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
            "top token is how often both find the same next token likeliest."
        )
    return f"{meaning}\n\n{measured}"


def _making(facts: CardFacts) -> str:
    start = f"With ggmlq {__version__}"
    if facts.calibration is None:
        return f"{start}, without a calibration."
    if not facts.calibration:
        return f"{start}, from an importance matrix that is not published here."
    text = f"{start}, calibrated on {_as_markdown(facts.calibration)}."
    if facts.imatrix is None:
        return f"{text} The calibration is not published."
    link = f"[{_as_markdown(facts.imatrix)}]({quote(facts.imatrix)})"
    return f"{text} The calibration is {link}, which is an importance matrix and no model."


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _as_markdown(text: str) -> str:
    """Return text from a model on one line, and with no markup, HTML or link."""
    return _ACTIVE.sub(r"\\\g<0>", _one_line(text)).translate(_ENTITIES)


def _as_yaml(values: Mapping[str, str | list[str]]) -> str:
    """Return a card's front matter, without the values that are empty."""

    def plain(text: str) -> str:
        # Some readers end the front matter at three hyphens, wherever they stand.
        return re.sub("-{3,}", "--", _one_line(text))

    fields = {
        key: plain(value) if isinstance(value, str) else list(map(plain, value))
        for key, value in values.items()
        if value
    }
    return f"---\n{yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)}---"
