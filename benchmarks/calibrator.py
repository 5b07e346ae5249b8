"""What `Calibrator` gains on a vision model and a speech model.

    python -m benchmarks.calibrator

It needs torch, transformers, pillow, scikit-image and Debian's package `pocketsphinx-testdata`.
Every other photograph or recording calibrates, and the rest judge.
"""

import copy
import wave
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import ggmlq
from testkit.cache import download
from testkit.peers import UnavailableError

from .tables import print_table

TYPES = ("q4_0", "q5_0")  # both models have rows of 384, which K-quants do not fit
_PHOTOGRAPHS = "astronaut camera chelsea coffee rocket coins hubble_deep_field retina brick moon"
_SPEECH = Path("/usr/share/pocketsphinx/test/data")
_SIDE = 224


class Case(NamedTuple):
    title: str
    model: Any
    samples: Sequence[Any]
    run: Callable[[Any, Any], Any]  # a model on a sample
    loss: Callable[[Any, Any], float]  # of outputs, beside the original's


def vision() -> Case:
    import torch
    from PIL import Image
    from skimage import data
    from transformers import AutoModel

    def pixels(name: str) -> Any:
        image = Image.fromarray(getattr(data, name)()).convert("RGB").resize((2 * _SIDE,) * 2)
        values = torch.tensor(np.array(image) / 255, dtype=torch.float32)
        values = (values - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
            [0.229, 0.224, 0.225]
        )
        return values.reshape(2, _SIDE, 2, _SIDE, 3).permute(0, 2, 4, 1, 3).flatten(0, 1)

    return Case(
        "DINOv2-small, relative error of the last hidden state",
        AutoModel.from_pretrained(download("facebook/dinov2-small")),
        [pixels(name) for name in _PHOTOGRAPHS.split()],  # each in four quarters
        lambda model, sample: model(sample).last_hidden_state.flatten(0, 1),
        lambda original, changed: float((changed - original).norm() / original.norm()),
    )


def speech() -> Case:
    import torch
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

    recordings = sorted(_SPEECH.glob("*/*.wav"))
    if not recordings:
        raise UnavailableError("the speech needs Debian's package `pocketsphinx-testdata`")
    folder = download("openai/whisper-tiny")
    whisper = WhisperForConditionalGeneration.from_pretrained(folder)
    extractor = WhisperFeatureExtractor.from_pretrained(folder)

    def transcribed(path: Path) -> dict[str, Any]:
        with wave.open(str(path)) as file:
            audio = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        features = extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
        tokens = whisper.generate(features, language="en", return_dict_in_generate=True).sequences
        return {"input_features": features, "decoder_input_ids": tokens[:, :-1]}

    return Case(
        "whisper-tiny, KL divergence on its own transcripts",
        whisper,
        [transcribed(path) for path in recordings],
        lambda model, sample: model(**sample).logits[0].log_softmax(-1),
        lambda original, changed: float(
            torch.nn.functional.kl_div(changed, original, reduction="batchmean", log_target=True)
        ),
    )


def measure(case: Case) -> None:
    import torch

    def outputs(model: Any) -> Any:
        return torch.cat([case.run(model, sample) for sample in case.samples[1::2]])

    def loss(qtype: str, keywords: Sequence[str]) -> float:
        rounded = copy.deepcopy(case.model)
        for name, weight in rounded.named_parameters():
            if name in calibrator:
                known = {key: calibrator[name][key] for key in keywords}
                weight.copy_(ggmlq.fake_quantize_array(weight, qtype, **known))
        return case.loss(original, outputs(rounded))

    with ggmlq.Calibrator().watch(case.model) as calibrator:
        for sample in case.samples[::2]:
            case.run(case.model, sample)
    original = outputs(case.model)
    given = {"plain": (), "importance": ("importance",), "both": ("importance", "correlations")}
    lines = [[qtype, *(f"{loss(qtype, keys):.3g}" for keys in given.values())] for qtype in TYPES]
    print_table(case.title, ["type", *given], lines)


def main() -> None:
    import torch

    with torch.no_grad():
        for make_case in (vision, speech):
            measure(make_case())


if __name__ == "__main__":
    main()
