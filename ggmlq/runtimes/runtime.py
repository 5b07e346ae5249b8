"""What each kind of runtime needs of a file: its types, its limits, its order and its layout."""

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import BadValueError, option, printable
from ..files import gguf
from ..files.legacy import FTYPES, lay_out_legacy
from ..files.output_file import FileLayout, OutputTensor
from ..model.metadata import Value, encode_name
from ..model.model import LazyModel
from ..model.tensor import TensorInfo, listed
from ..qtype import FLOATS, INTEGERS, QType, is_quantized
from ..remarks import warn_unless_strict
from . import image_architectures as image
from .architectures import LLAMA_CPP_ARCHITECTURES, PROJECTOR, architecture_of
from .legacy_loaders import refuse_wrong_tensors

_GGUF_OPTIONS = ("override_kv", "metadata", "keep_split", "split_max_size")
_HALVED_IN_PROJECTORS = (
    "v.patch_embd.weight",
    "mm.patch_merger.weight",
    "mm.input_projection.weight",
)


class Contents(NamedTuple):
    """All that decides where each byte of a model's files goes."""

    tensors: Sequence[OutputTensor]
    weight_type: QType | None  # the target's base type
    metadata: dict[str, Value]
    keep_split: bool = False
    split_max_size: int | None = None


class Runtime:
    """A GGUF reader of the user's own, of which nothing is known but that it uses ggml."""

    format = "gguf"
    ending = ".gguf"
    title = "ggml"
    types = frozenset(QType)  # that a size target may choose
    # A loader that takes one type for all weights lists its choices, with their numbers.
    weight_types: dict[QType, int] = {}  # noqa: RUF012
    uses_mixtures = False  # llama-quantize's, and its order of tensors
    refused_options: tuple[str, ...] = ()
    most_name_bytes, most_rank = 63, 4
    is_known = False  # so what it would not load is refused
    decodes = False  # the file holds floats, whatever the types

    def __init__(self, model: LazyModel) -> None:
        self.model = model

    def float_type(self, tensor: TensorInfo, weight_type: QType | None) -> QType:
        """Return the type that it needs for a tensor which no target converts."""
        return tensor.qtype

    def check_model(self) -> None:
        """Refuse a model that it would not load, whatever the types."""
        if self.model.gguf_refusal:
            raise self.model.gguf_refusal
        tensors = self.model.tensors
        long = [t for t in tensors if len(encode_name(t.name)) > self.most_name_bytes]
        deep = [t for t in tensors if len(t.shape) > self.most_rank]
        for found, what in (
            (long, f"names of more than {self.most_name_bytes} bytes"),
            (deep, f"tensors of rank above {self.most_rank}"),
        ):
            if found:
                problem = (
                    f"ggml's loader refuses {what}, and this model has {len(found)}, such as "
                    f"{found[0].label}."
                )
                if self.is_known:
                    raise self._refusal(f"{problem} Rename, reshape or remove those in the source.")
                warn_unless_strict(problem)

    def check_types(self, outputs: Sequence[OutputTensor], weight_type: QType | None) -> None:
        """Refuse types that it would not load."""

    def lay_out(self, path: str, contents: Contents) -> list[FileLayout]:
        """Place every byte of the file, or of its shards."""
        tensors, metadata = contents.tensors, contents.metadata
        if contents.split_max_size is not None:
            shards = gguf.split_by_size(path, metadata, tensors, contents.split_max_size)
        elif contents.keep_split:
            shards = [[] for _ in range(self.model.shards)]
            for output in tensors:
                shards[output.tensor.shard].append(output)
        else:
            return [gguf.lay_out_file(path, metadata, tensors)]
        return gguf.lay_out_shards(path, metadata, shards)

    def _refusal(self, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.model.path)}: {problem}")


class LlamaCpp(Runtime):
    """llama.cpp, or for an architecture that it lacks, a runtime that follows its conventions."""

    uses_mixtures = True

    def __init__(self, model: LazyModel) -> None:
        super().__init__(model)
        self.is_known = model.architecture in LLAMA_CPP_ARCHITECTURES

    def check_types(self, outputs: Sequence[OutputTensor], weight_type: QType | None) -> None:
        # F32 is the one type that it takes for any tensor.
        kept = (x for x in outputs if x.tensor.tags.kept and x.qtype is not QType.F32)
        forced = [x.tensor for x in kept if x.qtype is not self.float_type(x.tensor, weight_type)]
        if forced and self.is_known:
            raise self._refusal(
                f"llama.cpp needs {listed(forced)} unconverted. Narrow or leave out "
                f"{option('include')}."
            )


class Projectors(LlamaCpp):
    """llama.cpp's library for pictures and sound, which takes some kept matrices as F16 too."""

    def float_type(self, tensor: TensorInfo, weight_type: QType | None) -> QType:
        may_halve = tensor.qtype in FLOATS and tensor.name.startswith(_HALVED_IN_PROJECTORS)
        return QType.F16 if may_halve and weight_type is QType.F16 else tensor.qtype


class ImageLoaders(Runtime):
    """ComfyUI-GGUF, stable-diffusion.cpp and diffusers, which all should load the one file."""

    types = image.TYPES
    most_name_bytes, most_rank = image.MAX_NAME_BYTES, image.MAX_RANK
    is_known = True

    def float_type(self, tensor: TensorInfo, weight_type: QType | None) -> QType:
        return tensor.qtype if weight_type is None else image.float_type(tensor, weight_type)

    def check_types(self, outputs: Sequence[OutputTensor], weight_type: QType | None) -> None:
        # Blocks that the source already had are not this plan's doing, and pass.
        chosen = [x for x in outputs if not (is_quantized(x.qtype) and x.qtype is x.tensor.qtype)]
        chosen = [output for output in chosen if output.qtype not in INTEGERS]
        unknown = [output for output in chosen if output.qtype not in self.types]
        if unknown and self.model.architecture != image.ANY_TYPE_LOADER:
            raise self._refusal(
                f"diffusers cannot load {unknown[0].qtype.name}, and ComfyUI-GGUF has no quick "
                f"decoder for it: {listed([output.tensor for output in unknown], 2)}. A K-quant "
                "suits every loader. For a file that only stable-diffusion.cpp takes, pass "
                f"{option('arch', image.ANY_TYPE_LOADER)}."
            )
        unusual = (output.tensor for output in chosen if output.qtype not in (QType.F32, QType.F16))
        if misread := [tensor for tensor in unusual if not image.is_linear(tensor)]:
            raise self._refusal(
                f"ComfyUI-GGUF and diffusers need {listed(misread, 2)} as F32 or F16. Any target "
                "but `copy` sees to that, unless a rule or a flag selects them."
            )


class Legacy(Runtime):
    """whisper.cpp, bark.cpp or one of ggml's examples, whose loaders fix each tensor's type."""

    ending = ".bin"
    is_known = True
    refused_options = (
        *("leave_output_tensor", "output_tensor_type", "token_embedding_type", "prune_layers"),
        *("keep_layers", *_GGUF_OPTIONS),
    )

    def __init__(self, model: LazyModel) -> None:
        super().__init__(model)
        loader = architecture_of(model).loader
        assert loader is not None
        self._loader, self.format, self.title = loader, model.format, loader.title
        self.weight_types = {t: n for t, n in FTYPES.items() if n <= FTYPES[loader.newest_type]}

    def float_type(self, tensor: TensorInfo, weight_type: QType | None) -> QType:
        assert weight_type is not None
        return self._loader.float_type(tensor, weight_type)

    def check_model(self) -> None:
        refuse_wrong_tensors(self.model)

    def check_types(self, outputs: Sequence[OutputTensor], weight_type: QType | None) -> None:
        if self.format == "whisper" and weight_type is QType.F32:
            raise self._refusal(
                "whisper.cpp aborts on running an F32 model. F16 is the widest type that it runs."
            )

        def needed(tensor: TensorInfo) -> QType | None:
            return self.float_type(tensor, weight_type) if tensor.tags.kept else weight_type

        if odd := [x.tensor for x in outputs if x.qtype is not needed(x.tensor)]:
            raise self._refusal(
                f"{self.title}'s loader would refuse the result, since it fixes each tensor's type "
                f"and expects another for {listed(odd)}. Leave out the flags or rules that choose "
                "tensors, and give one type as the target."
            )

    def lay_out(self, path: str, contents: Contents) -> list[FileLayout]:
        assert contents.weight_type is not None
        return [lay_out_legacy(path, self.model.sections, contents.tensors, contents.weight_type)]


class Safetensors(Runtime):
    """torch, which gets as floats the very weights that the model's own runtime would get.

    So that runtime's types and sizes apply, but none of its limits. `exporting` writes the file.
    """

    format = "safetensors"
    ending = ".safetensors"
    decodes = True

    def __init__(self, own: Runtime) -> None:
        super().__init__(own.model)
        self._own, self.title, self.uses_mixtures = own, own.title, own.uses_mixtures
        self.types, self.weight_types = own.types, own.weight_types
        self.refused_options = (*own.refused_options, *_GGUF_OPTIONS)

    def float_type(self, tensor: TensorInfo, weight_type: QType | None) -> QType:
        return self._own.float_type(tensor, weight_type)

    def check_model(self) -> None:
        if self.weight_types:  # such a file may be cut off between two tensors
            self._own.check_model()

    def lay_out(self, path: str, contents: Contents) -> list[FileLayout]:
        return self._own.lay_out(path, contents)


def runtime_of(model: LazyModel, destination: str = "") -> Runtime:
    """Return the runtime that will read the model, once it is written to `destination`."""
    architecture = architecture_of(model)
    if destination.lower().endswith(Safetensors.ending):
        return Safetensors(runtime_of(model))
    if architecture.loader:
        return Legacy(model)
    if isinstance(architecture, image.ImageArchitecture):
        return ImageLoaders(model)
    if model.architecture == PROJECTOR and not model.bare:
        return Projectors(model)
    return LlamaCpp(model) if architecture.for_llama_cpp else Runtime(model)


def output_order(tensor: TensorInfo) -> tuple[int, bytes]:
    """Return the key by which llama-quantize sorts a file's tensors."""
    block = tensor.tags.block
    return -1 if block is None else block, encode_name(tensor.name)
