"""ggmlq beside whisper-quantize, and its output in whisper-cli."""

import filecmp
import shutil
import subprocess
import wave
from pathlib import Path

import pytest

from ggmlq import QType, open_model, quantize_file
from ggmlq.files.legacy import FTYPES
from testkit import peers
from testkit.builders import ints, record, small_whisper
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
    source = real_file("whisper-tiny-f16.bin")
    with open_model(source) as model:
        records = [record(tensor.name, tensor.read()) for tensor in model.tensors]
        first = model.tensors[0]
    data = source.read_bytes()
    header = data[: data.index(first.name.encode()) - 12 - 4 * len(first.shape)]
    Path("wide.bin").write_bytes(b"".join([header[:44], ints(0), header[48:], *records]))
    quantize_file("wide.bin", "out.bin", "q8_0")
    assert_transcribes("out.bin", speech)


@pytest.mark.parametrize(
    "qtype", [q for q in FTYPES if q is not QType.F32], ids=lambda qtype: qtype.name
)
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
