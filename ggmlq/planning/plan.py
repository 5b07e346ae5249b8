"""A plan is plain data: each tensor's type, the reason for it, and where everything goes.

It pickles, and says how to open its inputs again. So any process can carry it out.
"""

from dataclasses import dataclass

from ..containers.layout import FileLayout, OutputTensor
from ..encoding.array_checks import Effort
from ..errors import BadValueError, printable
from ..qtype import QType
from .importance import Origin
from .inputs import Inputs, InputSpec


@dataclass
class Decision(OutputTensor):
    reason: str
    selected: bool = True  # False for tensors that no preset or rule may convert
    fallback_from: QType | None = None
    importance: Origin | None = None
    feedback: bool = False  # with the imatrix's correlations

    @property
    def converts(self) -> bool:
        return self.qtype is not self.tensor.qtype


@dataclass(frozen=True)
class Plan:
    inputs: InputSpec
    effort: Effort
    base: str  # the preset or type that the file's header names
    decisions: list[Decision]  # in the output's order
    layouts: list[FileLayout]

    def check_inputs(self, inputs: Inputs) -> None:
        """For inputs that were opened again."""
        planned = {d.index: (d.tensor.name, d.tensor.shape, d.tensor.qtype) for d in self.decisions}
        found = {n: (t.name, t.shape, t.qtype) for n, t in enumerate(inputs.model.tensors)}
        if planned != found:
            raise BadValueError(
                f"{printable(inputs.model.path)} no longer has the tensors that were planned for; "
                "run again."
            )
