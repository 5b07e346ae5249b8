"""What sentence-transformers does around a model. What GGUF cannot say is refused."""

from dataclasses import replace
from typing import NamedTuple

from ...errors import BadValueError, printable, quoted
from ...files.folder import Folder
from ...inputs import parse_json
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...remarks import note
from ...settings import Settings, shown
from ..family import Checkpoint
from ..tokenizers.vocabulary import steps
from ..unpack import unpacked
from ..weights import read_weights, weights_name_in

POOLING_KEY = "pooling_type"
SETTINGS_FILE = "config_sentence_transformers.json"
POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
# Before version 6, each mode had a flag of its own.
_FLAGS = {"cls_token": "cls", "mean_tokens": "mean"}
# llama.cpp can stand in for these modules, and applies them in this order.
_USUAL_MODULES = ("Pooling", "Normalize")
_MODULES = {
    "qwen3": ("Pooling", "Dense", "Normalize", "LogitScore"),
    "EmbeddingGemma": ("Pooling", "Dense", "Dense", "Normalize"),
}


class SentenceModule(NamedTuple):
    """An entry of modules.json: the name of its class, and its folder."""

    kind: str
    path: str

    def settings(self, folder: Folder) -> Settings:
        return folder.settings(f"{self.path}/config.json", required=True)


def modules_of(folder: Folder, kind: str | None = None) -> list[SentenceModule]:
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
        modules.append(SentenceModule(module.typed("type", str).rpartition(".")[2], path))
    return [module for module in modules if kind in (None, module.kind)]


def module_settings(folder: Folder, kind: str) -> Settings | None:
    """Reads the settings of the first module of this class, if there is one."""
    return next((module.settings(folder) for module in modules_of(folder, kind)), None)


def embedding_keys(checkpoint: Checkpoint) -> dict[str, Value]:
    """Returns the metadata for the pooling, the Dense modules and the prompts."""
    (folder, config), keys = checkpoint, {}
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        keys["attention.causal"] = Value.of(Kind.BOOL, False)
    _check_modules(checkpoint)
    if pooling := module_settings(folder, "Pooling"):
        keys[POOLING_KEY] = Value.of(Kind.U32, _pooling_type(pooling))
        settings = folder.settings(SETTINGS_FILE)
        keys |= _dense_keys(checkpoint) | _prompt_keys(settings)
        if settings.get("truncate_dim") is not None:
            raise settings.error(
                "truncate_dim is set, but llama.cpp gives whole vectors. Remove it, and cut the "
                "vectors yourself"
            )
    return keys


def without_need_of_output(config: Settings, stored: list[LazyTensor]) -> Settings:
    """Ties the output if it is absent, since embedders lack it whatever config.json says."""
    has_output = any(tensor.name == "lm_head.weight" for tensor in stored)
    return config if has_output else config.changed(tie_word_embeddings=True)


def _kind_of_model(config: Settings) -> str:
    """Returns the model type, but tells EmbeddingGemma, the only Gemma with Dense modules."""
    model_type = str(config.get("model_type"))
    is_bidirectional = config.get("use_bidirectional_attention") is True
    return "EmbeddingGemma" if model_type == "gemma3_text" and is_bidirectional else model_type


def _check_modules(checkpoint: Checkpoint) -> None:
    folder, config = checkpoint
    model, is_pooled = _kind_of_model(config), False
    to_come = iter(_MODULES.get(model, _USUAL_MODULES))
    for kind, path in modules_of(folder):
        if kind in ("Transformer", "Dropout"):
            continue
        if kind not in to_come or (kind == "Dense" and not is_pooled):
            raise BadValueError(
                f"{printable(folder.find('modules.json'))}: for {printable(model)}, llama.cpp has "
                f"no place for the {printable(kind)} module in {quoted(path)}, so the results "
                "would differ. To apply it yourself, remove it and those after it from this list."
            )
        is_pooled |= kind == "Pooling"


def _pooling_type(pooling: Settings) -> int:
    if pooling.get("pooling_mode") is not None:
        modes = pooling.strings("pooling_mode")
    else:
        flags = (key for key in pooling.values if key.startswith("pooling_mode_"))
        names = [key.removeprefix("pooling_mode_") for key in flags if pooling.flag(key)]
        modes = [_FLAGS.get(name, name) for name in names] or ["mean"]
    if len(modes) != 1 or modes[0] not in POOLING_TYPES:
        problem = f"llama.cpp cannot pool by {shown(modes)}"
    elif modes != ["lasttoken"] and not pooling.flag("include_prompt", True):
        problem = "include_prompt is false, but llama.cpp pools a prompt with its text"
    else:
        return POOLING_TYPES[modes[0]]
    raise pooling.error(
        f"{problem}. For a vector of each token, to pool yourself, remove this module and those "
        "after it from modules.json"
    )


def _dense_shape(dense: Settings) -> tuple[int, int]:
    return dense.count("out_features"), dense.count("in_features")


def _dense_keys(checkpoint: Checkpoint) -> dict[str, Value]:
    """Returns the sizes of the Dense modules, and refuses those that llama.cpp lacks.

    Qwen3 takes a matrix and its bias. EmbeddingGemma takes one, or two that keep the width.
    """
    folder, config = checkpoint
    settings = [module.settings(folder) for module in modules_of(folder, "Dense")]
    if not settings:
        return {}
    is_gemma = _kind_of_model(config) == "EmbeddingGemma"
    width = inputs = config.count("hidden_size")
    counts: dict[str, int] = {}
    for number, dense in enumerate(settings, 2):
        shape = _dense_shape(dense)
        if shape[1] != inputs:
            raise dense.wrong("in_features", f"{inputs}, the width of the vectors that it gets")
        activation = dense.typed("activation_function", str, "Tanh").rpartition(".")[2]
        lacks = {
            f"the activation {printable(activation)}": activation != "Identity",
            "a bias in EmbeddingGemma": is_gemma and dense.flag("bias", True),
            "use_residual": dense.flag("use_residual"),
            "token embeddings": dense.get("module_input_name") == "token_embeddings",
            f"a last width other than {width}": number == 3 and shape[0] != width,
        }
        if lack := next((what for what, applies in lacks.items() if applies), None):
            raise dense.error(
                f"llama.cpp has no Dense module with {lack}. To apply it yourself, remove it and "
                "the modules after it from modules.json"
            )
        if is_gemma:
            counts |= {f"dense_{number}_feat_in": inputs, f"dense_{number}_feat_out": shape[0]}
        inputs = shape[0]
    if not is_gemma:
        note("Older builds of llama.cpp, such as 9222, do not load a Qwen3 with a Dense module.")
    if inputs != width:
        counts["embedding_length_out"] = inputs
    return {key: Value.of(Kind.U32, count) for key, count in counts.items()}


def stated_prompts(settings: Settings) -> tuple[dict[str, str], str]:
    """Returns the prompts that are not empty, and the name of the default among them or nothing."""
    section = settings.section("prompts")
    prompts = {name: text for name in section.values if (text := section.typed(name, str, ""))}
    default = settings.typed("default_prompt_name", str, "")
    return prompts, default if default in prompts else ""


def _prompt_keys(settings: Settings) -> dict[str, Value]:
    prompts, default = stated_prompts(settings)
    if not prompts:
        return {}
    note(f"Start each text with its prompt, which the file lists too: {shown(prompts)}.")
    keys = {
        "ggmlq.prompts.names": Value.array(Kind.STRING, list(prompts)),
        "ggmlq.prompts.texts": Value.array(Kind.STRING, list(prompts.values())),
    }
    return keys | ({"ggmlq.prompts.default": Value.of(Kind.STRING, default)} if default else {})


def with_sentence_modules(model: LazyModel, folder: Folder) -> LazyModel:
    """Adds the Dense modules' tensors and lowercasing, once `embedding_keys` has passed them."""
    if model.refusal or model.gguf_refusal or not modules_of(folder):
        return model
    return replace(
        model,
        tensors=model.tensors + _dense_tensors(folder),
        metadata=model.metadata | _lowercasing(model, folder),
    )


def _dense_tensors(folder: Folder) -> list[LazyTensor]:
    tensors = []
    for number, module in enumerate(modules_of(folder, "Dense"), 2):
        dense = module.settings(folder)
        weights = read_weights(folder, weights_name_in(folder, module.path))
        stored = sorted(unpacked(weights.entries, dense), key=lambda tensor: tensor.name)
        expected: dict[str, tuple[int, ...]] = {"linear.weight": _dense_shape(dense)}
        if dense.flag("bias", True):
            expected["linear.bias"] = _dense_shape(dense)[:1]
        if (found := {tensor.name: tensor.shape for tensor in stored}) != expected:
            raise dense.error(
                f"it implies {shown(expected)}, but the module's weights are {shown(found)}. "
                "Download the model again"
            )
        for tensor in stored:
            name = tensor.name.replace("linear", f"dense_{number}")
            tensor = views.as_float32(tensor) if name.endswith("bias") else tensor
            tensors.append(replace(tensor, name=name))
    return tensors


def _lowercasing(model: LazyModel, folder: Folder) -> dict[str, Value]:
    settings = folder.settings("sentence_bert_config.json")
    if not settings.flag("do_lower_case"):
        return {}
    if model.setting("tokenizer.ggml.model") == "bert":
        return {"tokenizer.ggml.normalizer.lowercase": Value.of(Kind.BOOL, True)}
    normalizers = steps(folder.settings("tokenizer.json"), "normalizer")
    if any(step.get("type") == "Lowercase" for step in normalizers):
        return {}
    raise settings.error(
        "do_lower_case is true, but llama.cpp lowercases only for WordPiece. Set it to false, and "
        "lowercase your texts yourself"
    )
