"""Small synthetic Bark model files, byte-identical on every platform."""

import math
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from testkit.builders import ints

Spec = tuple[str, tuple[int, ...]]  # tensor name, shape with the row length first
MAGIC, CONTEXT = 0x67676D6C, 24
# part: (input vocabulary, output vocabulary, output heads, embedding tables)
PARTS = {"text": (160, 72, 1, 1), "coarse": (88, 88, 1, 1), "fine": (33, 33, 7, 8)}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "!", "bark", "##ing", "été", "犬"]


def weights(key: str, count: int) -> NDArray[np.float64]:
    """Sum four 16-bit hash fields (deviation 0.018); scale 1 value in 509 by 6."""
    z = np.arange(count, dtype=np.uint64) + np.uint64(zlib.crc32(key.encode()) << 32)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        z = (z ^ (z >> np.uint64(31))) * np.uint64(factor)
    bell = z.astype("<u8").view("<u2").reshape(-1, 4).sum(1, dtype=np.int64) - 131070
    return np.asarray(np.where(z % np.uint64(509), bell, 6 * bell) / 2**21)


def tensor(spec: Spec, key: str, half: bool) -> bytes:
    name, shape = spec
    half = half and len(shape) > 1 and not name.endswith(("wpe", "embed"))
    data = weights(f"{key}/{name}", math.prod(shape)) + name.endswith("/g")
    shape = () if shape == (1,) else shape  # as in real files: zero dimensions
    head = ints(len(shape), len(name), half, *shape) + name.encode()
    return head + data.astype("<f4").astype("<f2" if half else "<f4").tobytes()


def gpt_specs(part: str, layers: int, w: int) -> Iterator[Spec]:
    n_in, n_out, heads, tables = PARTS[part]
    norms = "gb" if part == "fine" else "g"  # only the fine model has norm biases
    yield from ((f"model/wte/{i}", (w, n_in)) for i in range(tables))
    yield "model/wpe", (w, CONTEXT)
    for i in range(layers):
        yield from ((f"model/h{i}/ln_{n}/{k}", (w,)) for n in "12" for k in norms)
        yield f"model/h{i}/attn/c_attn/w", (w, 3 * w)
        yield f"model/h{i}/attn/c_proj/w", (w, w)
        yield f"model/h{i}/mlp/c_fc/w", (w, 4 * w)
        yield f"model/h{i}/mlp/c_proj/w", (4 * w, w)
    yield from ((f"model/ln_f/{k}", (w,)) for k in norms)
    yield from ((f"model/lm_head/{i}", (w, n_out)) for i in range(heads))


def codec_specs() -> Iterator[Spec]:
    """An EnCodec decoder and codebooks: 2 filters, 32 latent channels, 8 bins."""
    convs = {"0.conv.conv": (7, 32, 32), "15.conv.conv": (7, 2, 1)}
    for at, stride, c in ((3, 8, 16), (6, 5, 8), (9, 4, 4), (12, 2, 2)):
        convs[f"{at}.convtr.convtr"] = (2 * stride, c, 2 * c)
        convs[f"{at + 1}.block.1.conv.conv"] = (3, c, c // 2)
        convs[f"{at + 1}.block.3.conv.conv"] = (1, c // 2, c)
        convs[f"{at + 1}.shortcut.conv.conv"] = (1, c, c)
    for name, shape in convs.items():
        yield f"decoder.model.{name}.bias", (shape[1 if "convtr" in name else 2],)
        yield f"decoder.model.{name}.weight", shape
    for gate in ("ih_l0", "hh_l0", "ih_l1", "hh_l1"):
        yield f"decoder.model.1.lstm.weight_{gate}", (32, 128)
        yield f"decoder.model.1.lstm.bias_{gate}", (128,)
    yield from ((f"quantizer.vq.layers.{i}._codebook.embed", (32, 8)) for i in range(8))


def build(layout: str, dtype: str, seed: int, layers: int, width: int) -> bytes:
    """`early` is one GPT (the fine one); `bundle` is vocabulary, 3 GPTs and codec."""
    half, bundle, out = dtype == "f16", layout == "bundle", [ints(MAGIC)]
    if bundle:
        out += [ints(len(WORDS)), *(ints(len(w.encode())) + w.encode() for w in WORDS)]
    for part in PARTS if bundle else ["fine"]:
        specs = list(gpt_specs(part, layers, width))
        bias, count = ([part == "fine"], [len(specs)]) if bundle else ([], [])
        out.append(ints(layers, 2, width, CONTEXT, *bias, *PARTS[part], half, *count))
        out += [tensor(spec, f"{seed}/{part}", half) for spec in specs]
    if bundle:
        out.append(ints(MAGIC, 1, 32, 2, 7, 3, 8, 24, 24000, half))
        out += [tensor(spec, f"{seed}/codec", half) for spec in codec_specs()]
    return b"".join(out)
