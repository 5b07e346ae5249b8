"""What the fuzzers do with an input. It must end in a result or a GgmlqError, and nothing else."""

import io
import json
import pickle
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np

import ggmlq
from ggmlq import GgmlqError, QType
from ggmlq.cli.quantize import print_report
from testkit import builders
from testkit.builders import Stored, Typed, weights
from testkit.calibrations import calibration
from testkit.torch_files import Called, Raw, Saver

RECIPES = [
    'version = 1\nbase = "q4_k_m"\n',
    'version = 1\nbase = "22bpw"\nkeep_layers = "1,0"\ninclude = ["attn_q"]\n',
    'version = 1\nbase = "copy"\nkeep_layers = [0]\nrules = [{pattern = "ffn", type = "keep"}]\n',
    'version = 1\nbase = "q8_0"\n[[rules]]\npattern = \'attn_(q|k)\\.\'\nlayers = "0-1"\n'
    'type = "q5_0"\n[[rules]]\npattern = "^token"\ntype = "F16" # a comment\n',
]


class Workbench:
    """Each parser has a method that takes an input, and one that gives valid inputs."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.tensors, self.metadata = builders.transformer(width=32, rows=2, experts=2, tied=True)
        self.model = builders.write_gguf(self.folder / "model.gguf", self.tensors, self.metadata)
        self.input, self.output = self.folder / "input", self.folder / "output"

    def run(self, parser, data):
        """Returns whether the input was accepted."""
        self.input.write_bytes(data)
        try:
            with warnings.catch_warnings(action="error"):
                getattr(self, parser)()
        except GgmlqError:
            return False
        return True

    def seeds(self, parser):
        return getattr(self, f"{parser}_seeds")()

    def _quantize(self, source, target, **options):
        report = ggmlq.quantize_file(source, self.output, target, threads=1, force=True, **options)
        json.dumps(report.to_dict(), allow_nan=False)
        with redirect_stdout(io.StringIO()):
            print_report(report)
        return report

    def _model(self, *plans, arch=None):
        common = {"allow_requantize": True, "arch": arch}
        with ggmlq.open_model(self.input) as model:
            dict(model.metadata)
            for tensor in model.tensors:
                assert tensor.read().shape == tensor.shape
                assert tensor.read_raw().nbytes == tensor.nbytes
        for target, options in plans:
            with suppress(GgmlqError):
                self._quantize(self.input, target, dry_run=True, **common, **options)
        try:
            report = self._quantize(self.input, "q5_0", effort="best", **common)
        except GgmlqError:
            return
        try:
            with ggmlq.open_model(self.output) as written:
                assert [t.name for t in written.tensors] == [t.name for t in report.tensors]
        except GgmlqError as error:
            raise AssertionError("ggmlq cannot read what it wrote") from error

    def legacy(self):
        self._model(("f32", {"include": "."}))

    def legacy_seeds(self):
        return [
            builders.legacy_bytes(dialect, {**dict(list(converted.items())[:2]), **copied})
            for dialect in builders.LEGACY_DIALECTS
            for converted, copied in [builders.legacy_tensors(dialect, width=32)]
        ]

    def gguf(self):
        self._model(("iq3_xs", {"prune_layers": [0], "split_max_size": 900}), ("25bpw", {}))

    def gguf_seeds(self):
        every_kind = {f"k{kind}": Typed(kind, 1) for kind in (0, 1, 2, 3, 5, 7, 10, 11, 12)}
        every_kind |= {"llama.x": ["a", "b"], "llama.block_count": 2, "general.alignment": 8}
        odd = {
            "blk.0.ffn_norm.weight": weights(32),
            "blk.1.ffn_up.weight": Stored((2, 256), QType.Q4_K),
            "blk.1.ffn_down.weight": weights(2, 2, dtype=np.float64),
            "empty.weight": weights(0, 32),
            "scalar": np.array(3, np.int32),
        }
        models = [
            builders.transformer(layers=1, width=32, rows=2),
            (odd, {"general.architecture": "llama", "split.count": 0} | every_kind),
        ]
        return [builders.write_gguf(self.input, *model).read_bytes() for model in models]

    def imatrix(self):
        self._quantize(self.model, "iq4_nl", imatrix=self.input)

    def imatrix_seeds(self):
        entries = dict(list(builders.importances(self.tensors).items())[3:7])
        return [
            builders.write_imatrix(self.input, entries, form).read_bytes()
            for form in ("gguf", "legacy")
        ]

    def calibration(self):
        self._quantize(self.model, "iq4_nl", imatrix=self.input)
        self._quantize(self.model, "25bpw", imatrix=self.input, dry_run=True)

    def calibration_seeds(self):
        names = ("blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight")
        parts = {name: self.tensors[name] for name in names}
        stored = calibration(parts, rank=2, sensitivities=dict.fromkeys(names, 0.5))
        attention = parts[names[0]]
        weighted = calibration({names[0]: attention}, rank=2)
        weighted[0][f"importance.{attention.shape[-1]}"] = np.square(attention[0], dtype="f4")
        return [builders.write_gguf(self.input, *seed).read_bytes() for seed in (stored, weighted)]

    def safetensors(self):
        self._model(("25bpw", {}), arch="mine")

    def safetensors_seeds(self):
        plain = {"a.weight": weights(2, 32), "b": Stored((2,), QType.BF16, bytes(4))}
        odd = {
            "e": weights(0, 4),
            "s": np.array(1, np.int64),
            "d": weights(2, 32, dtype=np.float64),
        }
        return [builders.safetensors_bytes(plain), builders.safetensors_bytes(odd)]

    def torch(self):
        self._model(("25bpw", {}), arch="mine")

    def torch_seeds(self):
        def state(saver):
            matrix = weights(4, 32).copy()
            parameter = Called("torch._utils._rebuild_parameter", (saver.tensor(matrix), True, {}))
            views = {"a.weight": parameter, "t": matrix.T, "s": matrix[1:, ::2]}
            others = {"u": np.zeros(2, np.uint16), "e": np.zeros((0, 4)), "n": np.array(1)}
            return {"model": views | others, "step": 2**40, "lr": [0.5, None], "ema": {1: matrix}}

        seeds = [saver.bytes(state(saver)) for saver in (Saver(), Saver(old_form=True))]
        shared = ["text", b"bytes", {1}, frozenset([2]), (1,), (1, 2), (1, 2, 3)]
        plain = [Raw(pickle.dumps([shared, shared], protocol)[2:-1]) for protocol in (4, 2)]
        return [*seeds, Saver().bytes({"w": np.zeros(2), "x": plain})]

    def recipe(self):
        saved = self.folder / "saved.toml"
        first = self._quantize(self.model, self.input, dry_run=True, save_recipe=saved)
        try:
            again = self._quantize(self.model, saved, dry_run=True)
        except GgmlqError as error:
            raise AssertionError("ggmlq refuses the recipe that it saved") from error
        assert [t.qtype for t in first.tensors] == [t.qtype for t in again.tensors]

    def recipe_seeds(self):
        return [text.encode() for text in RECIPES]


PARSERS = ("legacy", "gguf", "imatrix", "calibration", "safetensors", "torch", "recipe")
