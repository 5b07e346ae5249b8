"""What sentence-transformers does around a model of any family, as far as GGUF can say it."""

from ..containers.folder import Folder
from ..errors import MissingPathError, printable, quoted
from ..model.metadata import Kind, Value
from ..model.tensor import LazyTensor
from ..parsing.settings import Settings, shown
from ..parsing.text_files import parse_json
from ..remarks import object_to, warn
from .family import Checkpoint

POOLING_KEY = "pooling_type"
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
# Before version 6, each mode had a flag of its own.
_FLAGS = {"cls_token": "cls", "mean_tokens": "mean"}
# llama.cpp normalises embeddings by default, and LogitScore is left to the families that rerank.
_NEED_NO_KEY = ("Transformer", "Pooling", "Normalize", "Dropout", "LogitScore")


def module_settings(folder: Folder, kind: str) -> Settings | None:
    """Those of the first module of this class."""
    for found, path in _modules(folder):
        if found == kind:
            return folder.settings(f"{path}/config.json", required=True)
    return None


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    origin = folder.find("modules.json")
    if origin is None:
        return []
    document = parse_json(f'{{"modules": {folder.text("modules.json")}}}', origin)
    modules = []
    for module in Settings(document, origin).sections("modules"):
        path = module.typed("path", str, "").removeprefix("./").removesuffix("/")
        path = "" if path == "." else path
        if not path.isprintable() or path.startswith((".", "/")) or set(path) & set("/\\:"):
            raise module.wrong("path", "the name of a folder beside it")
        modules.append((module.typed("type", str).rpartition(".")[2], path))
    return modules


def embedding_keys(checkpoint: Checkpoint) -> dict[str, Value]:
    """Warns of all that the caller of llama.cpp would have to do."""
    folder, keys = checkpoint.folder, {}
    if checkpoint.config.get("is_causal") is False:
        keys["attention.causal"] = Value.of(Kind.BOOL, False)
    modules = _modules(folder)
    if not modules:
        return keys
    try:
        pooling = module_settings(folder, "Pooling")
    except MissingPathError as error:
        object_to(f"The file gets no pooling: {error}")
        pooling = None
    if pooling and (number := _pooling_type(pooling)):
        keys[POOLING_KEY] = Value.of(Kind.U32, number)
    for kind, path in modules:
        if kind not in _NEED_NO_KEY:
            object_to(
                f"GGUF cannot hold sentence-transformers' {printable(kind)} module in "
                f"{quoted(path)}, so llama.cpp gives the vectors from before it."
            )
    _warn_of_prompts(folder.settings("config_sentence_transformers.json"), pooling)
    if folder.settings("sentence_bert_config.json").flag("do_lower_case"):
        warn("sentence-transformers lowercases this model's texts first, and llama.cpp does not.")
    return keys


def without_need_of_output(config: Settings, stored: list[LazyTensor]) -> Settings:
    """An embedder is often saved without its output matrix, whatever config.json says of that."""
    has_output = any(tensor.name == "lm_head.weight" for tensor in stored)
    return config if has_output else config.changed(tie_word_embeddings=True)


def _pooling_type(pooling: Settings) -> int | None:
    if pooling.get("pooling_mode") is not None:
        modes = pooling.strings("pooling_mode")
    else:
        flags = (key for key in pooling.values if key.startswith("pooling_mode_"))
        names = [key.removeprefix("pooling_mode_") for key in flags if pooling.flag(key)]
        modes = [_FLAGS.get(name, name) for name in names] or ["mean"]
    if len(modes) == 1 and modes[0] in _POOLING_TYPES:
        return _POOLING_TYPES[modes[0]]
    object_to(
        f"{printable(pooling.origin)}: llama.cpp cannot pool by {shown(modes)}, so it gives a "
        "vector for each token. Pool those yourself."
    )
    return None


def _warn_of_prompts(settings: Settings, pooling: Settings | None) -> None:
    prompts = {name: text for name, text in settings.typed("prompts", dict, {}).items() if text}
    if not prompts:
        return
    warn(f"GGUF cannot hold this model's prompts; start each text with its own: {shown(prompts)}.")
    if pooling and not pooling.flag("include_prompt", True):
        warn("The model leaves its prompt out of the pooling, and llama.cpp cannot.")
