"""ggmlq beside whisper-quantize, and its output in whisper-cli."""

import filecmp
import shutil
import subprocess
import wave
from pathlib import Path

import pytest

from ggmlq import QType, quantize_file
from ggmlq.containers.legacy import FTYPES
from testkit import peers
from testkit.builders import ints, record, vocabulary, weights
from testkit.real import real_file
from testkit.support import refused

pytestmark = pytest.mark.peer

NEWER_THAN_WHISPER = (QType.NVFP4, QType.Q1_0, QType.Q2_0)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    if not (shutil.which("espeak-ng") and shutil.which("sox")):
        raise peers.UnavailableError("making speech needs espeak-ng and sox")
    folder = tmp_path_factory.mktemp("speech")
    sentence = "Please call me tomorrow morning, and we will talk about the weather."
    for command in (
        ["espeak-ng", "-v", "en-us", "-s", "140", "-w", "raw.wav", sentence],
        "sox -R raw.wav -r 16000 -c 1 -b 16 speech.wav gain -3".split(),
    ):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder / "speech.wav"


def transcript(model, audio, context=512):
    settings = f"-l en -nt -np -ac {context} -bs 1 -bo 1 -nf -t 1".split()
    return peers.run("whisper-cli", "-m", model, "-f", audio, *settings).stdout.lower()


def assert_transcribes(model, speech):
    text = transcript(model, speech)
    assert "tomorrow morning" in text and "talk about" in text


@pytest.mark.parametrize("qtype", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_tiny_is_byte_identical_and_transcribes(cli, speech, qtype):
    source = real_file("whisper-tiny-f16.bin")
    peers.run("whisper-quantize", source, "theirs.bin", qtype)
    assert cli("quantize", source, "ours.bin", qtype)[::2] == (0, "")
    assert filecmp.cmp("ours.bin", "theirs.bin", shallow=False)
    assert_transcribes("ours.bin", speech)


def test_base_as_q4_k_transcribes_and_tiny_is_refused(speech):
    with refused("384", "Q4_K"):
        quantize_file(real_file("whisper-tiny-f16.bin"), "out.bin", "q4_k")
    quantize_file(real_file("whisper-base-f16.bin"), "out.bin", "q4_k")
    assert_transcribes("out.bin", speech)


def test_float32_source_gives_a_file_that_loads(speech):
    quantize_file(real_file("whisper-tiny-f16.bin"), "wide.bin", "f32")
    quantize_file("wide.bin", "out.bin", "q8_0")
    assert_transcribes("out.bin", speech)


def small_whisper(width=256, words=64, context=16):
    """Complete, with one layer on each side, so that whisper-cli loads and runs it."""
    floats = {f"{side}coder.positional_embedding": (context, width) for side in ("en", "de")}
    floats |= {f"encoder.conv{n}.bias": (width, 1) for n in (1, 2)}
    halves = {"encoder.conv1.weight": (width, 80, 3), "encoder.conv2.weight": (width, width, 3)}
    halves["decoder.token_embedding.weight"] = (words, width)
    norms = ["encoder.ln_post", "decoder.ln"]
    for block in ("encoder.blocks.0", "decoder.blocks.0"):
        norms.append(f"{block}.mlp_ln")
        linear = {"mlp.0": (4 * width, width), "mlp.2": (width, 4 * width)}
        for attention in ("attn", "cross_attn")[: 1 + block.startswith("de")]:
            norms.append(f"{block}.{attention}_ln")
            linear |= {f"{attention}.{p}": (width, width) for p in ("query", "key", "value", "out")}
        halves |= {f"{block}.{name}.weight": shape for name, shape in linear.items()}
        floats |= {f"{block}.{n}.bias": shape[:1] for n, shape in linear.items() if "key" not in n}
    floats |= {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}
    header = ints(words, context, width, 4, 1, context, width, 4, 1, 80, 1, 80, 201)
    return b"".join(
        [b"lmgg", header, bytes(4 * 80 * 201), vocabulary(b" ")]
        + [record(name, weights(*shape, dtype="f4")) for name, shape in floats.items()]
        + [record(name, weights(*shape)) for name, shape in halves.items()]
    )


@pytest.mark.parametrize("qtype", FTYPES, ids=lambda qtype: qtype.name)
def test_ggmlq_writes_just_the_types_that_whisper_loads(qtype):
    Path("in.bin").write_bytes(small_whisper())
    with wave.open("empty.wav", "wb") as audio:  # too short to be decoded, so the model only loads
        audio.setparams((1, 2, 16000, 0, "NONE", ""))
        audio.writeframes(bytes(320))
    if qtype not in NEWER_THAN_WHISPER:
        quantize_file("in.bin", "out.bin", qtype, effort="fast", allow_estimated_importance=True)
        loaded = peers.run("whisper-cli", "-m", "out.bin", "-f", "empty.wav", "-t", 1).stderr
        assert "model size" in loaded and "error" not in loaded
        return
    with refused("It takes"):
        quantize_file("in.bin", "out.bin", qtype)
    with open("in.bin", "r+b") as file:
        file.seek(44)
        file.write(ints(2000 + FTYPES[qtype]))
    with pytest.raises(RuntimeError):
        transcript("in.bin", "empty.wav")
