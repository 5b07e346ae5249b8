"""What a release says about its model, and what it calls its files.

A downloader asks for a file by a tag, as in llama.cpp's `-hf owner/name:Q4_K_M`. llama.cpp takes
the first file whose name has the tag between hyphens or full stops. Ollama and the Hub's pages go
by the last type in a name. So no two files may share a type in their names.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..checkpoints.description import Card, card_keys, folder_name, is_telling, repository_of
from ..errors import option
from ..files.hub import folder_at, is_folder, split_location
from ..files.input_file import InputFiles
from ..job import Job
from ..model import naming as keys
from ..model.metadata import Value
from ..model.model import LazyModel
from ..model.naming import HUB_PAGES, REPOSITORY, counted_size_label, is_hash, last_name, words_of
from ..plan.presets import PRESETS, WIDE_PRESETS
from ..remarks import note
from ..runtimes.runtime import Legacy, Runtime, runtime_of
from .record import Artifact

_MOST_NAME_BYTES = 150
_MOST_BASE_MODELS = 100
_OWN_URL = "general.repo_url"
_AROUND_A_NAME = re.compile(
    r"^ggml[-_]|(?:(?:^|[-_.])(?:b?f(?:p)?(?:16|32)|gguf))*(?:-[0-9]{5}-of-[0-9]{5})?\.\w+$", re.I
)
# llama.cpp downloads no file as a model whose name has one of these in lower case.
_NO_MODEL = re.compile("imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")
_SIZE_WORD = re.compile(r"(?:[0-9]+x)?[0-9.]+[KMBT]", re.I)
SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=\.gguf$)")
# It matches a type's name where llama.cpp would find it.
_TYPE_WORD = re.compile(
    rf"(?<![^-.])(?:{'|'.join([*PRESETS.keys() - {'COPY'}, *WIDE_PRESETS, 'MXFP4'])})(?![^-.])",
    re.I,
)

# The bits per weight that a downloader expects of each tag.
_USUAL_BITS = {
    "IQ1_S": 1.6, "IQ1_M": 1.8, "IQ2_XXS": 2.1, "IQ2_XS": 2.3, "IQ2_S": 2.5, "IQ2_M": 2.7,
    "Q2_K": 2.9, "IQ3_XXS": 3.1, "IQ3_XS": 3.3, "Q3_K_S": 3.5, "IQ3_S": 3.5, "IQ3_M": 3.7,
    "Q3_K_M": 3.9, "IQ4_XS": 4.3, "Q4_K_S": 4.5, "IQ4_NL": 4.5, "Q4_0": 4.5, "Q4_K_M": 4.85,
    "Q4_1": 5, "Q5_K_S": 5.5, "Q5_0": 5.5, "Q5_K_M": 5.7, "Q5_1": 6, "Q6_K": 6.6, "Q8_0": 8.5,
    "F16": 16, "BF16": 16, "F32": 32,
}  # fmt: skip
_NEAR_BITS, _MOST_BITS_OFF = 0.25, 1


@dataclass(frozen=True)
class Identity:
    """The released model's name and description."""

    stem: str  # that the files' names start with
    keys: Mapping[str, Value]  # as the files have them; for a legacy model, as its card does
    repository: str | None  # of the source, on the Hub
    runtime: Runtime  # whose model has the files' keys
    published_as: str | None  # the release's own repository, if the user has named it

    def text(self, key: str) -> str:
        return keys.text_in(self.keys, f"general.{key}")

    def texts(self, key: str) -> list[str]:
        return keys.texts_in(self.keys, f"general.{key}")

    @property
    def is_legacy(self) -> bool:
        return isinstance(self.runtime, Legacy)

    @property
    def form(self) -> str:
        return "GGML" if self.is_legacy else "GGUF"

    @property
    def is_adapter(self) -> bool:
        return self.text("type") == keys.ADAPTER

    @property
    def merged_adapters(self) -> list[str]:
        return keys.texts_in(self.keys, keys.MERGED_NAMES)

    @property
    def base_repositories(self) -> list[str]:
        urls = (self.text(f"base_model.{n}.repo_url") for n in range(_MOST_BASE_MODELS))
        return list(filter(None, map(_repository_at, urls)))

    def file_name(self, label: str) -> str:
        """Name a file by GGUF's convention, or as whisper.cpp names its files."""
        if self.is_legacy:
            return f"ggml-{self.stem}-{label.lower()}.bin"
        name = f"{self.stem}-{label}{'-LoRA' if self.is_adapter else ''}.gguf"
        return _NO_MODEL.sub(lambda word: word[0].title(), name)

    def final_names(self, file: Artifact) -> list[str]:
        """Return its names. A size's or a recipe's ends in its tag, or a legacy file's one type."""
        if "type" not in file.facts:
            return list(file.stamps)
        tag = file.facts["type" if self.is_legacy else "tag"]
        label = label_in_name(str(file.facts["target"])) + (f"-{tag}" if tag else "")
        start, ending = os.path.splitext(self.file_name(label))
        return [start + "".join(SHARD.findall(name)) + ending for name in file.stamps]

    def tag_in(self, name: str) -> str:
        """Return what asks for the file of this name: the type that ends it, or else its label."""
        label = SHARD.sub("", name).removesuffix(".gguf")[len(self.stem) + 1 :]
        return last if is_type(last := label.rpartition("-")[2]) else label

    @property
    def repository_name(self) -> str:
        """Return the name that the release gets on the Hub unless the user gives one."""
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", self.stem)[:90].strip("-.") or "model"
        return f"{name}-{self.form}"

    @property
    def calibration_name(self) -> str:
        return f"{self.stem}.imatrix.gguf"  # llama.cpp passes over names that hold `imatrix`

    @property
    def chart_name(self) -> str:
        return f"{self.stem}.quality.png"


def identity_of(job: Job) -> Identity:
    model, found = job.model, job.output_metadata()
    runtime = runtime_of(replace(model, metadata=found))
    is_legacy = isinstance(runtime, Legacy)
    if is_legacy and is_folder(model.path):
        found = card_keys(Card(folder_at(model.path, InputFiles())))
    stated = _repository_at(keys.text_in(found, "general.source.repo_url"))
    name = _name_from_path(model) if is_legacy else _conventional_name(model, found)
    given = dict([*job.options.metadata.items, *job.options.override_kv])
    merged = [] if keys.NAME in given else keys.texts_in(found, keys.MERGED_NAMES)
    # With a type in the stem, as in `gemma-3-qat-q4_0`, every file would answer to that tag.
    stem = as_file_name(_TYPE_WORD.sub("", as_file_name("-".join([name, *merged])))) or "model"
    # A GGUF source's own key names the place where that was published.
    own = _repository_at(keys.text_in(found, _OWN_URL)) if _OWN_URL in given else None
    return Identity(stem, found, stated or repository_of(model.path), runtime, own)


def is_type(word: str) -> bool:
    return bool(_TYPE_WORD.fullmatch(word))


def remark_on_gaps(identity: Identity) -> None:
    """Note what a page on the Hub should say, and this one cannot."""
    gaps = {
        "general.name": has_name(identity.keys),
        "general.license": identity.text("license"),
        "general.source.repo_url": identity.repository or identity.is_adapter,
    }
    missing = [key for key, known in gaps.items() if not known]
    if missing and not identity.is_legacy:
        note(
            f"The card lacks what the source does not say: {', '.join(missing)}. "
            f"That can be set with {option('metadata', 'FILE')}."
        )


def _repository_at(url: str) -> str | None:
    repository = url.removeprefix(HUB_PAGES).rstrip("/")
    return repository if url.startswith(HUB_PAGES) and REPOSITORY.fullmatch(repository) else None


def has_name(metadata: Mapping[str, Value]) -> bool:
    """Return whether it has a real name. llama.cpp's converter takes a folder's, even a hash."""
    name = keys.text_in(metadata, keys.NAME)
    return bool(name) and not is_hash(name)


def _conventional_name(model: LazyModel, metadata: Mapping[str, Value]) -> str:
    """Return BaseName-SizeLabel-FineTune-Version, unless those parts belong to another name."""
    basename, size, finetune, version = (
        keys.text_in(metadata, f"general.{key}")
        for key in ("basename", "size_label", "finetune", "version")
    )
    name = last_name(keys.text_in(metadata, keys.NAME)) if has_name(metadata) else ""
    name = name or _name_from_path(model)
    words = words_of(name.lower())
    in_parts = words_of(f"{basename} {size} {finetune} {version}".lower())
    size_words = set(words_of(size.lower()))
    if basename and set(words) - size_words == set(in_parts) - size_words:
        return "-".join(filter(None, (basename, size, finetune, version)))
    is_adapter = keys.text_in(metadata, keys.TYPE) == keys.ADAPTER
    if is_adapter or any(map(_SIZE_WORD.fullmatch, words)) or size_words & set(words):
        return name
    return f"{name}-{size or counted_size_label(model)}"


def _name_from_path(model: LazyModel) -> str:
    if is_folder(model.path):
        names = [folder_name(model.path)]
    else:
        place, file = split_location(model.path)
        names = [_AROUND_A_NAME.sub("", file), folder_name(place or os.curdir)]
    telling = (name for name in names if is_telling(name, published=True))
    return next(telling, model.architecture or model.format)


def as_file_name(text: str) -> str:
    """Return a name that is safe in any file system, shell, URL and Markdown link."""
    name = re.sub(r"(?:[^\w.]|(?<=\.)\.)+", "-", text)
    return name.encode()[:_MOST_NAME_BYTES].decode(errors="ignore").strip("-._")


def label_in_name(label: str) -> str:
    """Return a label as a name has it. A recipe called `my-q4_0` must not answer to that tag."""
    return _TYPE_WORD.sub(r"\g<0>_recipe", label)


def give_tags(files: Sequence[Artifact]) -> None:
    """Give each file that is no preset's a tag: its earlier one if still free, or the nearest.

    One that no free type is near gets none, and is asked for by its target, as in `:12bpw`.
    """
    taken = {str(file.facts["target"]) for file in files if "type" not in file.facts}
    others = [file for file in files if "type" in file.facts]
    for file in sorted(others, key=lambda file: not file.facts.get("tag")):
        if not file.facts.get("tag") or file.facts["tag"] in taken:
            bits = float(file.facts["bits_per_weight"])
            off = {tag: abs(usual - bits) for tag, usual in _USUAL_BITS.items() if tag not in taken}
            tag = min(off, key=off.__getitem__, default="")
            if off.get(main_type := str(file.facts["type"]), _NEAR_BITS) < _NEAR_BITS:
                tag = main_type
            file.facts["tag"] = tag if off.get(tag, 0) <= _MOST_BITS_OFF else ""
        taken.add(str(file.facts["tag"]))
