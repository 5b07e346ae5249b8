"""The commands that a card gives for running a file.

The text of a release's model card.
"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import quote

from .. import __version__
from ..checkpoints.model_names import as_text
from ..inputs import size_text
from ..model import naming as keys
from ..model.metadata import Kind
from ..model.model import Container, LazyModel
from ..model.naming import HUB_PAGES, last_name
from ..plan.presets import find_preset
from ..runtimes.architectures import architecture_of, predicts_tokens
from ..runtimes.runtime import ImageLoaders, runtime_of
from .card_file import licence_fields
from .files import CLOSE_COSINE, CLOSE_KLD, CLOSE_ORDER, SHARD, ReleasedFile, recommended
from .identity import Identity, has_name
from .markup import as_markdown, front_matter, table

_RANKING = 4  # as a pooling_type
_OLLAMA_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
}


class Use(Enum):
    CHAT = auto()
    COMPLETION = auto()
    EMBEDDING = auto()
    RANKING = auto()
    ADAPTER = auto()
    SPEECH = auto()
    IMAGES = auto()
    UNKNOWN = auto()


def use_of(model: LazyModel, identity: Identity) -> Use:
    if identity.is_adapter:
        return Use.ADAPTER
    if model.container is Container.LEGACY:
        return Use.SPEECH if model.format == "whisper" else Use.UNKNOWN
    if isinstance(runtime_of(model), ImageLoaders):
        return Use.IMAGES
    if not architecture_of(model).for_llama_cpp or "tokenizer.ggml.model" not in model.metadata:
        return Use.UNKNOWN
    if model.count_setting("pooling_type") == _RANKING:
        return Use.RANKING
    if not predicts_tokens(model):
        return Use.EMBEDDING
    return Use.CHAT if "tokenizer.chat_template" in identity.keys else Use.COMPLETION


def how_to_run(use: Use, identity: Identity, file: ReleasedFile) -> str:
    """Markdown. A file's name needs no quoting."""
    name = os.path.basename(file.paths[0])
    program, command = {
        Use.CHAT: ("llama.cpp, to chat in a browser", f"llama-server -m {name}"),
        Use.COMPLETION: ("llama.cpp", f'llama-completion -m {name} -p "Once upon a time"'),
        Use.EMBEDDING: ("llama.cpp", f"llama-server -m {name} --embeddings"),
        Use.RANKING: ("llama.cpp", f"llama-server -m {name} --reranking"),
        Use.ADAPTER: ("llama.cpp and the base model", f"llama-cli -m BASE.gguf --lora {name}"),
        Use.SPEECH: ("whisper.cpp", f"whisper-cli -m {name} -f speech.wav"),
        Use.IMAGES: ("ComfyUI-GGUF, stable-diffusion.cpp or diffusers", ""),
        Use.UNKNOWN: ("a program that reads this model in GGML's formats", ""),
    }[use]
    if not command:
        return f"Load the file with {program}, in place of the original's weights."
    download = "Download all parts of the file" if len(file.paths) > 1 else "Download the file"
    text = f"{download}. Then, with {program}:\n\n```sh\n{command}\n```"
    if use is Use.CHAT and len(file.paths) == 1:
        text += f"\n\n{_with_ollama(identity, name)}"
    return text


def _with_ollama(identity: Identity, name: str) -> str:
    lines = [f"FROM ./{name}"]
    for key, parameter in _OLLAMA_PARAMETERS.items():
        value = identity.keys.get(keys.SAMPLING + key)
        if value and value.kind in (Kind.F32, Kind.I32, Kind.U32):
            lines.append(f"PARAMETER {parameter} {value.decode():g}")
    model = re.sub("[^a-z0-9.]+", "-", identity.stem.lower())[:60].strip("-.") or "model"
    modelfile = "\n".join(lines)
    return (
        f"Or with Ollama, from this `Modelfile`:\n\n```text\n{modelfile}\n```\n\n"
        f"```sh\nollama create {model}\nollama run {model}\n```"
    )


# They describe the source's files, and not these.
_FORMAT_TAGS = frozenset(
    """safetensors onnx openvino pytorch tf jax rust coreml tflite transformers
    transformers.js""".split()
)
_TEXT_USES = (Use.CHAT, Use.COMPLETION, Use.EMBEDDING, Use.RANKING)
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
_LANGUAGE = re.compile(r"[a-z]{2,3}|code|multilingual")  # the Hub refuses a card with any other
_COLUMNS = (
    ("mean_kld", "KLD", ".4f"),
    ("mean_score_change", "score change", ".4f"),
    ("same_order", "same order", ".1%"),
    ("same_top", "same top token", ".1%"),
    ("perplexity", "perplexity", ".2f"),
    ("mean_cosine", "mean cosine", ".5f"),
    ("min_cosine", "least", ".5f"),
)


@dataclass(frozen=True)
class CardFacts:
    identity: Identity
    use: Use
    files: Sequence[ReleasedFile]  # from the largest down
    chart: str | None
    licences: Sequence[str]  # the files' names
    left_out: Sequence[str]  # targets of the usual ladder
    calibration: str | None  # on what; empty for an imatrix that was given, and None for none
    imatrix: str | None  # its name, if it is published
    evaluation: str  # on what, such as "4,080 tokens of the publisher's text", or nothing
    original_perplexity: float | None

    @property
    def lost_tags(self) -> list[str]:
        """Returns the source's tags that are about the part of it that was left behind."""
        if not (self.use in _TEXT_USES or _TEXT_ONLY in self.identity.keys):
            return []
        return list(filter(_OTHER_SENSES.fullmatch, self.identity.texts("tags")))


def card_text(facts: CardFacts) -> str:
    identity = facts.identity
    best, why = recommended(facts.files)
    name = last_name(identity.text("name")) if has_name(identity.keys) else identity.stem
    form = "GGML" if identity.container is Container.LEGACY else "GGUF"
    sections = [
        _front_matter(facts, form),
        f"# {as_markdown(name)}, {form}",
        _introduction(identity, name),
        _text_only(facts),
        "## Which file to take",
        _advice(facts.files, best, why),
        _files_table(facts.files),
        _tags(facts, best),
        _key(facts),
        f"Left out of the usual set: {', '.join(facts.left_out)}." if facts.left_out else "",
        f"![Loss against file size]({quote(facts.chart)})" if facts.chart else "",
        "## How to run it",
        how_to_run(facts.use, identity, best),
        _prompts(identity),
        "## How the files were made",
        _making(facts),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _front_matter(facts: CardFacts, form: str) -> str:
    identity, lost = facts.identity, facts.lost_tags
    # A tag with a slash holds a path, or names a model that the Hub links by itself.
    tags = [tag for tag in identity.texts("tags") if tag not in lost and tag == last_name(tag)]
    pipeline = next((tag for tag in reversed(tags) if tag in _PIPELINE_TAGS), "")
    languages = [text.lower().partition("-")[0] for text in identity.texts("languages")]
    bases, relation = _lineage(identity)
    return front_matter(
        {
            **licence_fields(identity, facts.licences),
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


def _text_only(facts: CardFacts) -> str:
    if _TEXT_ONLY in facts.identity.keys:
        return (
            "**These files are text only.** The original's parts for images or sound are left out."
        )
    return "**These files are text only.** They take no images or sound." if facts.lost_tags else ""


def _prompts(identity: Identity) -> str:
    """An embedder's prompts may be empty, and their spaces matter."""
    names, texts = (identity.keys.get(_PROMPTS + key) for key in ("names", "texts"))
    lists = [value.decode() for value in (names, texts) if value]
    if len(lists) < 2 or not all(isinstance(items, list) and items for items in lists):
        return ""
    prompts = {str(name): str(text) for name, text in zip(*lists, strict=False)}
    text = "The model expects a prompt before each text, and llama.cpp adds none: add it yourself."
    if default := keys.text_in(identity.keys, _PROMPTS + "default"):
        text += f" The original uses {as_markdown(default)} unless another is asked for."
    return f"{text}\n\n```json\n{as_text(json.dumps(prompts, indent=2, ensure_ascii=False))}\n```"


def _advice(files: Sequence[ReleasedFile], best: ReleasedFile, why: str) -> str:
    text = f"**Take {as_markdown(best.target)}** ({size_text(best.nbytes)}): it is {why}."
    if files[0] is not best:
        text += " A larger file is more faithful, and slower."
    if files[-1] is not best:
        text += " Take a smaller one only if this does not fit in your memory."
    return text


def _tags(facts: CardFacts, best: ReleasedFile) -> str:
    """Without a tag, llama.cpp downloads Q4_K_M, whichever file the card recommends."""
    if facts.use not in _TEXT_USES or all(find_preset(file.target) for file in facts.files):
        return ""
    tag = SHARD.sub("", best.paths[0]).removesuffix(".gguf").rpartition("-")[2]
    return (
        "A file that was made to a size or a recipe mixes types. A type that ends its name is only "
        f"a tag near its bits per weight. With llama.cpp's `-hf`, add `:{tag}` to this "
        f"repository's name to get {as_markdown(best.target)}."
    )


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

    columns = [
        (head, [cell(getattr(file, name), form) for file in files])
        for name, head, form in _COLUMNS
        if any(getattr(file, name) is not None for file in files)
    ]
    heads = [head for head, _ in columns]
    if "KLD" not in heads:
        heads = [head.replace("token", "label") for head in heads]
    return heads, [[cells[row] for _, cells in columns] for row in range(len(files))]


def _key(facts: CardFacts) -> str:
    if not facts.evaluation:
        return "The files were not run, and their quality was not measured."
    measured = (
        "The original here is the unquantized GGUF that the files were made from. All were run as "
        f"stored, in llama.cpp, and scored on {as_markdown(facts.evaluation)}."
    )
    if facts.original_perplexity is not None:
        measured += f" The unquantized GGUF's perplexity is {facts.original_perplexity:.2f}."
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
    text = f"{start}, calibrated on {as_markdown(facts.calibration)}."
    if facts.imatrix is None:
        return f"{text} The calibration is not published."
    link = f"[{as_markdown(facts.imatrix)}]({quote(facts.imatrix)})"
    return f"{text} The calibration is {link}, which is an importance matrix and no model."
