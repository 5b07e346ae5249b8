"""Bark, which bark.cpp reads as one legacy file: a vocabulary, three GPTs and the EnCodec codec."""

from dataclasses import replace

import numpy as np

from ...errors import BadValueError, printable, quoted
from ...files.folder import Folder
from ...files.legacy import vocabulary_bytes
from ...kernels.array_checks import Bytes, Floats
from ...kernels.codec import Conversion
from ...kernels.pieces import Piece
from ...model import views
from ...model.metadata import Kind, Value, encode_name
from ...model.tensor import LazyTensor
from ...qtype import QType
from ...remarks import note
from ...runtimes.legacy_loaders import BARK
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Step, Table
from ..tokenizers.vocabulary import tokens_by_number

# These are each GPT's section in the file, and its module in the checkpoint.
_GPTS = {"text": "semantic", "coarse": "coarse_acoustics", "fine": "fine_acoustics"}
# These are the fields of each header, with their keys in config.json and transformers' defaults.
_GPT_SIZES = {
    "n_layer": ("num_layers", 12),
    "n_head": ("num_heads", 12),
    "n_embd": ("hidden_size", 768),
    "block_size": ("block_size", 1024),
    "n_in_vocab": ("input_vocab_size", 10048),
    "n_out_vocab": ("output_vocab_size", 10048),
}
_CODEC_SIZES = {
    "in_channels": ("audio_channels", 1),
    "hidden_dim": ("hidden_size", 128),
    "n_filters": ("num_filters", 32),
    "kernel_size": ("kernel_size", 7),
    "residual_kernel_size": ("residual_kernel_size", 3),
    "n_bins": ("codebook_size", 1024),
    "sample_rate": ("sampling_rate", 24000),
}
_SIZES = {
    f"{section}.{field}": (f"{module}_config.{key}", default)
    for section, module in (_GPTS | {"codec": "codec"}).items()
    for field, (key, default) in (_GPT_SIZES if section in _GPTS else _CODEC_SIZES).items()
}

# bark.cpp assumes all of these, and its file has no place for them.
_FINE_CODEBOOKS, _MOST_CODEBOOKS, _STRIDES = 8, 32, [8, 5, 4, 2]
_ASSUMED = {
    "fine_acoustics_config.bias": False,
    "fine_acoustics_config.n_codes_total": _FINE_CODEBOOKS,
    "fine_acoustics_config.n_codes_given": 1,
    "codec_config.model_type": "encodec",
    "codec_config.audio_channels": 1,
    "codec_config.sampling_rate": 24000,
    "codec_config.upsampling_ratios": _STRIDES,
    "codec_config.num_residual_layers": 1,
    "codec_config.num_lstm_layers": 2,
    "codec_config.compress": 2,
    "codec_config.norm_type": "weight_norm",
    "codec_config.pad_mode": "reflect",
    "codec_config.trim_right_ratio": 1,
    "codec_config.use_causal_conv": True,
    "codec_config.use_conv_shortcut": True,
}


class Bark(Family):
    architecture = "bark"
    loader = BARK

    @property
    def table(self) -> Table:
        return {
            "defaults": dict(_SIZES.values())
            | {f"{module}_config.bias": True for module in _GPTS.values()},
            "requires": {key: [value] for key, value in _ASSUMED.items()},
            "metadata": {field: key for field, (key, _) in _SIZES.items()}
            | {f"{gpt}.{n}": 1 for gpt in ("text", "coarse") for n in ("n_wtes", "n_lm_heads")}
            | {"fine.n_wtes": _FINE_CODEBOOKS, "fine.n_lm_heads": _FINE_CODEBOOKS - 1}
            | {"codec.bandwidth": 24, "codec.ftype": 1},  # That is all 32 codebooks, and F16.
            "tensors": [*(rule for gpt in _GPTS for rule in _gpt_rules(gpt)), *_codec_rules()],
        }

    def extras(self, config: Settings) -> Extras:
        # The fine model's flag stands only for its norms, which always have biases.
        flags = {gpt: gpt == "fine" or config.flag(f"{_GPTS[gpt]}_config.bias") for gpt in _GPTS}
        return Extras({f"{gpt}.bias": Value.of(Kind.U32, int(on)) for gpt, on in flags.items()}, [])

    def legacy_header(self, checkpoint: Checkpoint) -> bytes:
        return vocabulary_bytes([encode_name(token) for token in _tokens(checkpoint.folder)])

    def rename(self, name: str) -> str:
        name = name.replace(".parametrizations.weight.original0", ".weight_g")
        return name.replace(".parametrizations.weight.original1", ".weight_v")

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        folder, config = checkpoint
        if "speaker_embeddings_path.json" in folder.names():
            note("The speakers' embeddings are left out, since bark.cpp takes no voice presets.")
        tensors = {tensor.name: tensor for tensor in stored}
        for name in [name for name in tensors if name.endswith(".weight_v")]:
            weight = name.removesuffix("_v")
            if f"{weight}_g" not in tensors or weight in tensors:
                raise BadValueError(
                    f"{printable(folder.path)}: tensor {quoted(name)} needs a weight_g beside it, "
                    "and no weight. Download or save the checkpoint again."
                )
            tensors[weight] = _normalized(weight, tensors.pop(name), tensors.pop(f"{weight}_g"))
        # Each head of the fine model is the next codebook's embedding, and may be stored once.
        is_tied = config.flag("fine_acoustics_config.tie_word_embeddings", True)
        for number in range(_FINE_CODEBOOKS - 1) if is_tied else ():
            head = f"fine_acoustics.lm_heads.{number}.weight"
            embedding = f"fine_acoustics.input_embeds_layers.{number + 1}.weight"
            for present, absent in ((embedding, head), (head, embedding)):
                if present in tensors:
                    tensors.setdefault(absent, replace(tensors[present], name=absent))
        return list(tensors.values())


def _gpt_rules(section: str) -> list[Table]:
    module, is_fine = _GPTS[section], section == "fine"
    width, bias = f"{module}_config.hidden_size", f"{module}_config.bias"
    inputs, outputs = f"{module}_config.input_vocab_size", f"{module}_config.output_vocab_size"

    def rule(source: str, target: str, *shape: str, **operations: object) -> Table:
        names = {"from": f"{module}.{source}", "to": f"{section}:model/{target}"}
        return names | {"shape": shape, "layers": f"{module}_config.num_layers", **operations}

    rules = [
        {"from": f"{module}.layers.{{n}}.attn.bias", "drop": True},  # This is the causal mask.
        rule("position_embeds_layer.weight", "wpe", f"{module}_config.block_size", width,
             float32=True),
    ]  # fmt: skip
    if is_fine:
        rules += [
            rule("input_embeds_layers.{n}.weight", "wte/{n}", inputs, width,
                 layers=_FINE_CODEBOOKS),
            rule("lm_heads.{n}.weight", "lm_head/{n}", outputs, width, layers=_FINE_CODEBOOKS - 1),
        ]  # fmt: skip
    else:
        rules.append(rule("input_embeds_layer.weight", "wte/0", inputs, width))
        rules.append(rule("lm_head.weight", "lm_head/0", outputs, width))
    for source, target in (
        ("layers.{n}.layernorm_1", "h{n}/ln_1"),
        ("layers.{n}.layernorm_2", "h{n}/ln_2"),
        ("layernorm_final", "ln_f"),
    ):
        rules.append(rule(f"{source}.weight", f"{target}/g", width))
        rules.append(rule(f"{source}.bias", f"{target}/b", width, when=None if is_fine else bias))
    for source, target, rows, columns in (
        ("layers.{n}.attn.att_proj", "h{n}/attn/c_attn", f"3 * {width}", width),
        ("layers.{n}.attn.out_proj", "h{n}/attn/c_proj", width, width),
        ("layers.{n}.mlp.in_proj", "h{n}/mlp/c_fc", f"4 * {width}", width),
        ("layers.{n}.mlp.out_proj", "h{n}/mlp/c_proj", width, f"4 * {width}"),
    ):
        rules.append(rule(f"{source}.weight", f"{target}/w", rows, columns))
        rules.append(rule(f"{source}.bias", f"{target}/b", rows, when=bias))
    return rules


def _codec_rules() -> list[Table]:
    width, kernel = "codec_config.hidden_size", "codec_config.kernel_size"
    widths = [f"{2**level} * codec_config.num_filters" for level in range(len(_STRIDES) + 1)]
    rules = [
        *_convolution("encoder", "0", widths[0], 1, kernel),
        *_lstm("encoder", "13", widths[-1]),
        *_convolution("encoder", "15", width, widths[-1], kernel),
        *_convolution("decoder", "0", widths[-1], width, kernel),
        *_lstm("decoder", "1", widths[-1]),
        *_convolution("decoder", "15", 1, widths[0], kernel),
    ]
    # The encoder doubles its channels at each level, and the decoder is its mirror image.
    for level, stride in enumerate(reversed(_STRIDES)):
        narrow, wide, down, up = widths[level], widths[level + 1], 3 + 3 * level, 12 - 3 * level
        rules += _residual_block("encoder", down - 2, narrow)
        rules += _convolution("encoder", str(down), wide, narrow, 2 * stride)
        rules += _convolution("decoder", str(up), wide, narrow, 2 * stride, transposed=True)
        rules += _residual_block("decoder", up + 1, narrow)
    codebook = "codec_model.quantizer.layers.{n}.codebook"
    return [
        *rules,
        # Bark itself reads only the first codebooks, and the loader's own check asks for those.
        {"from": f"{codebook}.embed", "to": "codec:quantizer.vq.layers.{n}._codebook.embed",
         "shape": ["codec_config.codebook_size", width], "float32": True,
         "layers": _MOST_CODEBOOKS, "optional": True},
        *({"from": f"{codebook}.{statistic}", "drop": True}  # These served only in training.
          for statistic in ("inited", "cluster_size", "embed_avg")),
    ]  # fmt: skip


def _convolution(side: str, layer: str, *shape: str | int, transposed: bool = False) -> list[Table]:
    source = f"codec_model.{side}.layers.{layer}.conv"
    target = f"codec:{side}.model.{layer}.{'convtr.convtr' if transposed else 'conv.conv'}"
    outputs = shape[1] if transposed else shape[0]
    return [
        {"from": f"{source}.weight", "to": f"{target}.weight", "shape": shape, "steps": [_FLOAT16]},
        {"from": f"{source}.bias", "to": f"{target}.bias", "shape": [outputs]},
    ]


def _residual_block(side: str, layer: int, width: str) -> list[Table]:
    half, kernel = f"{width} / 2", "codec_config.residual_kernel_size"
    return [
        *_convolution(side, f"{layer}.block.1", half, width, kernel),
        *_convolution(side, f"{layer}.block.3", width, half, 1),
        *_convolution(side, f"{layer}.shortcut", width, width, 1),
    ]


def _lstm(side: str, layer: str, width: str) -> list[Table]:
    kinds: dict[str, Table] = {
        "weight": {"shape": [f"4 * {width}", width], "steps": [_FLOAT16]},
        "bias": {"shape": [f"4 * {width}"]},
    }
    return [
        {"from": f"codec_model.{side}.layers.{layer}.lstm.{kind}_{part}",
         "to": f"codec:{side}.model.{layer}.lstm.{kind}_{part}", **operations}
        for kind, operations in kinds.items()
        for part in ("ih_l0", "hh_l0", "ih_l1", "hh_l1")
    ]  # fmt: skip


def _as_float16(tensor: LazyTensor, config: Settings) -> LazyTensor:
    conversion = Conversion(tensor.shape, tensor.qtype, QType.F16)

    def read(piece: Piece) -> Bytes:
        try:
            return conversion.convert(tensor.read(piece), piece)
        except BadValueError:
            raise BadValueError(
                f"{tensor.label} has a value that is too large for F16, which bark.cpp needs for "
                "its codec. Download or save the checkpoint again."
            ) from None

    return replace(tensor, qtype=QType.F16, read=read)


# bark.cpp aborts on running a codec whose weights have any other type.
_FLOAT16 = Step(_as_float16, undo=lambda tensor, config: tensor)


def _normalized(name: str, direction: LazyTensor, length: LazyTensor) -> LazyTensor:
    """Returns the weight that weight normalization stands for: each row scaled to its length."""
    if len(direction.shape) != 3 or length.shape != (direction.shape[0], 1, 1):
        raise BadValueError(
            f"{length.label} has shape {length.shape}, which does not fit the shape "
            f"{direction.shape} of its weight_v. Download or save the checkpoint again."
        )

    def rows(first: int, stop: int) -> Floats:
        values = views.float_rows(direction, first, stop)
        # A running sum adds in one order on every CPU.
        squares = np.cumsum(np.square(values, dtype=np.float64), axis=1)[:, -1:]
        with np.errstate(all="ignore"):  # Encoding refuses what is not finite.
            values *= views.float_rows(length, first, stop) / np.sqrt(squares).astype(np.float32)
        return values

    return views.from_rows(replace(direction, name=name), direction.shape, QType.F32, rows)


def _tokens(folder: Folder) -> list[str]:
    """Returns the WordPiece vocabulary, from the file that transformers would read."""
    if not folder.find("tokenizer.json"):
        added, tokens = folder.settings("added_tokens.json"), folder.text("vocab.txt")
        return _without_added(tokens.removesuffix("\n").split("\n"), list(added.values), added)
    tokenizer = folder.settings("tokenizer.json")
    model = tokenizer.section("model")
    if model.get("type", "WordPiece") != "WordPiece":
        raise model.wrong("type", '"WordPiece", the only tokenizer that bark.cpp has')
    texts = tokens_by_number(model.section("vocab"))
    if max(texts) >= len(texts):
        raise model.error("the tokens must be numbered from 0 without gaps")
    further = [token.typed("content", str) for token in tokenizer.sections("added_tokens")]
    return _without_added([texts[number] for number in range(len(texts))], further, tokenizer)


def _without_added(tokens: list[str], added: list[str], file: Settings) -> list[str]:
    if new := set(added).difference(tokens):
        raise file.error(
            f"bark.cpp would split the added token {quoted(min(new))} like any other text. If the "
            "model was not trained with it, use Bark's own tokenizer"
        )
    return tokens
