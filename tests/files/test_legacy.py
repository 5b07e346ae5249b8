import hashlib
import struct
from pathlib import Path

import numpy as np
import pytest

from ggmlq import QType, open_model, quantize_file
from testkit.builders import (
    LEGACY_DIALECTS,
    Stored,
    ints,
    legacy_bytes,
    legacy_tensors,
    record,
    small_whisper,
    vocabulary,
    weights,
)
from testkit.support import encoded, refused, types_in

from . import bark

GOLDEN = [
    line.split()
    for line in Path(__file__).with_name("bark_golden.txt").read_text().splitlines()
    if not line.startswith("#")
]
FTYPES = {"q4_0": 2, "q4_1": 3, "q5_0": 8, "q5_1": 9, "q8_0": 7}
SOURCE, RESULT = Path("in.bin"), Path("out.bin")


def write(dialect, **options):
    converted, copied = legacy_tensors(dialect, **options)
    SOURCE.write_bytes(legacy_bytes(dialect, converted | copied))
    return converted, copied


def expected_bytes(dialect, converted, copied, qtype, ftype):
    blocks = {
        name: Stored(x.shape, QType(qtype), encoded(x, qtype)) for name, x in converted.items()
    }
    return legacy_bytes(dialect, blocks | copied, ftype)


def test_all_golden_cases_are_present():
    assert len(GOLDEN) == 40


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: "-".join(case[:6]))
def test_bark_matches_its_own_quantizer(case):
    layout, dtype, seed, layers, width, qtype, source_digest, digest, *histogram = case
    SOURCE.write_bytes(bark.build(layout, dtype, int(seed), int(layers), int(width)))
    assert hashlib.sha256(SOURCE.read_bytes()).hexdigest().startswith(source_digest)
    report = quantize_file(SOURCE, RESULT, qtype)
    assert hashlib.sha256(RESULT.read_bytes()).hexdigest() == digest
    assert (report.nbytes, report.warnings) == (RESULT.stat().st_size, ())
    if layout == "early":
        shares = [round(1000 * count / sum(report.histogram)) for count in report.histogram]
        assert shares == list(map(int, histogram))


@pytest.mark.parametrize("dialect", LEGACY_DIALECTS)
@pytest.mark.parametrize(("qtype", "ftype"), FTYPES.items())
def test_only_the_selected_tensors_and_the_ftype_change(dialect, qtype, ftype):
    expected = expected_bytes(dialect, *write(dialect), qtype, 2000 + ftype)
    for target in (qtype, ftype, QType(qtype)):
        assert quantize_file(SOURCE, RESULT, target, force=True).format == dialect
        assert RESULT.read_bytes() == expected
    with open_model(RESULT) as model:
        assert model.format == dialect


@pytest.mark.parametrize("dialect", sorted(set(LEGACY_DIALECTS) - {"bark-early"}))
@pytest.mark.parametrize("ftype", range(10, 15))
def test_k_quants_where_the_rows_fit(dialect, ftype):
    qtype = f"q{ftype - 8}_k"
    expected = expected_bytes(dialect, *write(dialect, width=256), qtype, 2000 + ftype)
    quantize_file(SOURCE, RESULT, qtype)
    assert RESULT.read_bytes() == expected


def test_bundle_has_sections_and_may_lack_its_codec():
    whole = legacy_bytes("bark")
    SOURCE.write_bytes(whole)
    with open_model(SOURCE) as model:
        assert [t.section for t in model.tensors if t.name == "model/wpe"] == [
            "text",
            "coarse",
            "fine",
        ]
        assert (model.tensors[-1].section, model.metadata["codec.sample_rate"]) == ("codec", 24000)
    SOURCE.write_bytes(whole[: whole.rindex(b"lmgg")])
    assert quantize_file(SOURCE, RESULT, "q4_0").tensors[-1].section == "fine"


def test_codec_is_copied_whatever_the_patterns_say():
    SOURCE.write_bytes(data := legacy_bytes("bark"))
    quantize_file(SOURCE, RESULT, "q4_0", include="lstm")
    assert RESULT.read_bytes().endswith(data[data.rindex(b"lmgg") :])


def test_float32_whisper_gets_f16_convolutions():
    write("whisper", dtype=np.float32)
    report = quantize_file(SOURCE, RESULT, "q5_0")
    assert [types_in(report)[f"encoder.conv{n}.weight"] for n in (1, 2)] == ["F16", "F16"]
    assert report.warnings == ()
    with refused("would refuse", "encoder.conv1.weight"):
        quantize_file(SOURCE, "mixed.bin", "q5_0", exclude="conv1")


def test_whisper_is_never_f32_but_for_the_tensors_that_its_loader_takes_so():
    converted, copied = write("whisper")
    with refused("in.bin", "aborts", "F16"):
        quantize_file(SOURCE, RESULT, "f32")
    halves = {name: values.astype(np.float16) for name, values in copied.items()}
    SOURCE.write_bytes(legacy_bytes("whisper", converted | halves))
    quantize_file(SOURCE, RESULT, "f16")
    widened = {name: halves[name].astype(values.dtype) for name, values in copied.items()}
    assert RESULT.read_bytes() == legacy_bytes("whisper", converted | widened)


@pytest.mark.parametrize(
    ("option", "name"),
    [({"include": "wpe"}, "model/wpe"), ({"exclude": "wte$"}, "model/wte"),
     ({"tensor_type": "wte=q4_0"}, "model/wte")],
)  # fmt: skip
def test_types_that_the_loader_does_not_expect_are_refused(option, name):
    write("gpt2")
    with refused("in.bin", "GPT-2's loader would refuse", name):
        quantize_file(SOURCE, RESULT, "q8_0", **option)


def test_rows_that_do_not_fit_are_refused():
    write("whisper", width=384)
    with refused("in.bin", "decoder.token_embedding.weight", "384", "cannot mix", "Q5_0"):
        quantize_file(SOURCE, RESULT, "q4_k")


@pytest.mark.parametrize(
    ("dialect", "target"),
    [("whisper", "q4_k_m"), ("whisper", 4), ("gptj", "tq1_0"),
     ("bark-early", "q4_k")],
)  # fmt: skip
def test_types_the_loader_lacks_are_refused(dialect, target):
    write(dialect, width=256)
    with refused("in.bin", "It takes", "Q5_0 (8)"):
        quantize_file(SOURCE, RESULT, target)


@pytest.mark.parametrize(
    "option", [{"prune_layers": [0]}, {"keep_split": True}, {"output_tensor_type": "f32"}]
)
def test_gguf_options_are_refused(option):
    write("gpt2")
    with refused(next(iter(option)), "GGUF only"):
        quantize_file(SOURCE, RESULT, "q4_0", **option)


def test_quantized_source():
    write("gptj")
    quantize_file(SOURCE, "q8.bin", "q8_0")
    with refused("q8.bin", "allow_requantize="):
        quantize_file("q8.bin", RESULT, "q4_0")
    quantize_file("q8.bin", RESULT, "q8_0")
    assert RESULT.read_bytes() == Path("q8.bin").read_bytes()
    assert (
        "Q4_0"
        in types_in(
            quantize_file("q8.bin", RESULT, "q4_0", allow_requantize=True, force=True)
        ).values()
    )


@pytest.mark.parametrize("dialect", LEGACY_DIALECTS)
def test_cut_off_files_say_so(dialect):
    data = legacy_bytes(dialect)
    for size in (4, 30, 57, 200, 500, len(data) - 1):
        SOURCE.write_bytes(data[:size])
        with refused("in.bin", "cut off", f"the file has {size}"):
            open_model(SOURCE)


@pytest.mark.parametrize("dialect", LEGACY_DIALECTS)
def test_a_file_that_lacks_any_tensor_is_refused(dialect):
    converted, copied = legacy_tensors(dialect)
    tensors = converted | copied
    # GPT-2's output may be tied, and this Whisper states no layers.
    for lost in sorted(tensors.keys() - {"model/lm_head", "encoder.blocks.0.attn.key.weight"}):
        rest = {name: values for name, values in tensors.items() if name != lost}
        SOURCE.write_bytes(legacy_bytes(dialect, rest))
        with refused("in.bin", f"lacks the tensor '{lost}'", "cut off"):
            quantize_file(SOURCE, RESULT, "q4_0")


@pytest.mark.parametrize("dialect", LEGACY_DIALECTS)
def test_any_tensor_of_another_shape_than_the_header_implies_is_refused(dialect):
    converted, copied = legacy_tensors(dialect)
    tensors = converted | copied
    for name in sorted(tensors.keys() - {"encoder.blocks.0.attn.key.weight"}):
        SOURCE.write_bytes(legacy_bytes(dialect, tensors | {name: tensors[name][1:]}))
        with refused("in.bin", f"'{name}'", f"the header implies {tensors[name].shape}"):
            quantize_file(SOURCE, RESULT, "q4_0")


def test_a_layer_that_the_header_does_not_count_is_refused():
    converted, copied = legacy_tensors("gpt2")
    extra = {"model/h1/ln_1/g": copied["model/h0/ln_1/g"]}
    SOURCE.write_bytes(legacy_bytes("gpt2", converted | copied | extra))
    with refused("in.bin", "model/h1/ln_1/g", "more than the header counts"):
        quantize_file(SOURCE, RESULT, "q4_0")


def test_a_bundle_cut_before_any_tensor_of_its_codec_is_refused():
    data = bark.build("bundle", "f16", 0, 1, 32)
    for spec in bark.codec_specs():
        SOURCE.write_bytes(data[: data.rindex(bark.tensor(spec, "0/codec", half=True))])
        with refused("in.bin", "lacks the tensor", "cut off"):
            quantize_file(SOURCE, RESULT, "q4_0")


def test_whisper_cut_between_its_layers_tensors_is_refused():
    data = small_whisper(width=32)
    SOURCE.write_bytes(data[: data.rindex(b"decoder.blocks.0.cross_attn.out.weight") - 20])
    with refused("in.bin", "decoder.blocks.0.cross_attn.out.weight"):
        quantize_file(SOURCE, RESULT, "q4_0")


@pytest.mark.parametrize("dialect", LEGACY_DIALECTS)
@pytest.mark.parametrize("word", [2, 1008])
def test_blocks_from_before_may_2023_are_refused(dialect, word):
    SOURCE.write_bytes(legacy_bytes(dialect, ftype=word))
    with refused("in.bin", f"quantization version {word // 1000}"):
        open_model(SOURCE)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (ints(10) + b"silero-16k" + ints(5, 1, 2, 512, 64, 4, *[129] * 9), "unrecognised"),
        (record("decoder.model.0.weight", weights(2, 3, 7)), "unrecognised"),
        (vocabulary(*[b"[PAD]"] * 9), "ggml_vocab.bin"),
    ],
    ids=["voice detector", "codec", "vocabulary"],
)
def test_companion_files_are_not_taken_for_models(data, words):
    SOURCE.write_bytes(b"lmgg" + data)
    with refused("in.bin", words):
        open_model(SOURCE)


@pytest.mark.parametrize("head", [(5, 4, 0), (2, -1, 0), (2, 4, 4), (1, 4, 0, -32)])
def test_corrupt_records_are_refused(head):
    SOURCE.write_bytes(legacy_bytes("gpt2") + struct.pack(f"<{len(head)}i", *head) + bytes(64))
    with refused("in.bin", "corrupt"):
        open_model(SOURCE)
