"""The projector of an open checkpoint, as a model of its own that reads the same files."""

from dataclasses import replace

from ...errors import BadValueError, printable, quoted
from ...files.folder import Folder
from ...inputs import parse_json, read_text
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.naming import MMPROJ, SAMPLING, TAGS, TYPE, text_values
from ...model.tensor import LazyTensor, Tensors
from ...remarks import warn
from ...runtimes.architectures import PROJECTOR, tagged
from ...settings import Settings, is_number
from ..backwards import CheckpointOrigin
from ..mapper import Mapper
from ..mapping import VERSION, parse_mapping
from .encoder import INNER, TEXT_WIDTH, WIDTH, Encoder, with_changed_rows
from .registry import encoder_name, encoders_of

_LACKS = {"vision": "is blind", "audio": "is deaf"}
_OF_THE_TEXT_MODEL = (SAMPLING, TAGS, "general.file_type")


def encoder_tensors(model: LazyModel) -> dict[Encoder, Tensors]:
    """Returns the stored tensors of each encoder that a built-in family's checkpoint may have."""
    origin = model.origin
    if not (isinstance(origin, CheckpointOrigin) and origin.is_built_in):
        return {}
    return {
        encoder: {
            name: _channels_first(tensor)
            for tensor in origin.stored
            if (name := encoder_name((encoder,), tensor.name))
        }
        for encoder in encoders_of(origin.config_file)
    }


def _channels_first(tensor: LazyTensor) -> LazyTensor:
    """MLX stores a convolution's input channels after its kernel, and torch before it."""
    shape = tensor.shape
    follow_square = len(shape) > 3 and shape[-3] == shape[-2] != shape[-1]
    follow_taps = tensor.name.endswith("conv1d.weight") and shape[2:] == (1,)
    if not (tensor.size and (follow_square or follow_taps)):
        return tensor
    turned = with_changed_rows(tensor, lambda x: x.reshape(len(x), -1, shape[-1]).swapaxes(1, 2))
    return replace(turned, shape=(shape[0], shape[-1], *shape[1:-1]))


def _refuse_twins(encoder: Encoder, kept: Tensors, origin: CheckpointOrigin) -> None:
    """Refuses a tensor that is stored under two of the names that it may have."""
    for tensor in origin.stored:
        name = encoder_name((encoder,), tensor.name)
        if name and kept[name].name != tensor.name:
            raise BadValueError(
                f"{printable(origin.folder.path)} has both {quoted(tensor.name)} and "
                f"{quoted(kept[name].name)}. Save the checkpoint with one of them."
            )


def projector_of(model: LazyModel) -> LazyModel | None:
    """Converts the encoders whose weights the checkpoint has. Returns None if there are none."""
    tensors: list[LazyTensor] = []
    values: dict[str, Value] = {}
    for encoder, stored in encoder_tensors(model).items():
        assert isinstance(model.origin, CheckpointOrigin)
        if stored:
            placed, own_values = _converted(encoder, stored, model, model.origin)
            tensors, values = tensors + placed, values | own_values
        elif model.origin.config_file.get(f"{encoder.sense}_config") is not None:
            warn(
                f"{printable(model.path)} has no weights for its {encoder.sense}_config, so the "
                f"result {_LACKS[encoder.sense]}."
            )
    if not tensors:
        return None
    metadata = {
        key: value
        for key, value in model.metadata.items()
        if key.startswith("general.") and not key.startswith(_OF_THE_TEXT_MODEL)
    }
    metadata |= text_values({"general.architecture": PROJECTOR, TYPE: MMPROJ})
    metadata |= {f"{PROJECTOR}.{key}": value for key, value in values.items()}
    return tagged(LazyModel(model.path, model.format, tensors, model.files, metadata))


def _converted(
    encoder: Encoder, stored: Tensors, model: LazyModel, origin: CheckpointOrigin
) -> tuple[list[LazyTensor], dict[str, Value]]:
    _refuse_twins(encoder, stored, origin)
    sense, whole = encoder.sense, origin.config_file
    document = {"version": VERSION, "architecture": PROJECTOR, **encoder.table}
    mapping = parse_mapping(document, f"the {sense} encoder's mapping", built_in=True)
    width = model.count_setting("embedding_length")
    config = mapping.configured(whole.section(f"{sense}_config"), **{TEXT_WIDTH: width})
    config = encoder.configure(config, whole)
    mapping.check(config)
    values = {
        f"has_{sense}_encoder": Value.of(Kind.BOOL, True),
        f"{sense}.projection_dim": Value.of(Kind.U32, width),
    }
    processing = Settings({}, "")
    if sense == "vision":
        processing = image_processing(origin.folder, encoder)
        values |= _normalization(processing)
    values |= mapping.values(config) | encoder.values(config, processing)
    tensors = Mapper(mapping, config, model.path).place(encoder.prepare(stored, config, model))
    if encoder.was_misnamed and config.count(INNER) == config.count(WIDTH):
        tensors = list(map(_misnamed, tensors))
    return tensors, values


def _misnamed(tensor: LazyTensor) -> LazyTensor:
    """llama.cpp takes square feed-forward matrices for misnamed ones, and always exchanges them."""
    names = ("ffn_up", "ffn_down") if "ffn_up" in tensor.name else ("ffn_down", "ffn_up")
    return replace(tensor, name=tensor.name.replace(*names))


def image_processing(folder: Folder, encoder: Encoder) -> Settings:
    """Reads the image processor's settings, from either of the files that may hold them.

    They are not counted among the text model's files, so that its resumed run, and Ray's workers,
    find the same ones with a projector and without.
    """

    def read(name: str) -> Settings:
        path = folder.find(name)
        return Settings(parse_json(read_text(path), path) if path else {}, path or folder.path)

    found = read("processor_config.json").section("image_processor")
    found = found if found.values else read("preprocessor_config.json")
    if not found.values:
        warn(
            f"{printable(folder.path)} has no preprocessor_config.json, so pictures are prepared "
            "as is usual in this family."
        )
    return Settings(found.values, found.origin, encoder.usual_processing, found.path)


def _normalization(processing: Settings) -> dict[str, Value]:
    """llama.cpp divides each byte by 255, subtracts the mean, and divides by the deviation."""
    rescales = processing.flag("do_rescale", True)
    scale = round(255 * processing.positive("rescale_factor", 1 / 255), 6) if rescales else 255
    values = {}
    for key, neutral in (("image_mean", 0), ("image_std", 1)):
        given = processing.get(key) if processing.flag("do_normalize", True) else neutral
        colours = given if isinstance(given, list) else [given] * 3
        if len(colours) != 3 or not all(is_number(x) and (x or not neutral) for x in colours):
            raise processing.wrong(key, "a list of three numbers")
        values[f"vision.{key}"] = Value.array(Kind.F32, [x / scale for x in colours])
    return values
