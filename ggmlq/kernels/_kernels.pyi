from typing import TypedDict, type_check_only

import numpy as np
from numpy.typing import NDArray

FEEDBACK_ROWS: int
LINEAR_COLUMNS: int
LINEAR_PANEL: int
ATTENTION_STEP: int

class RefusedValue(Exception): ...

# csrc/ggmlq.h says what these fields mean.
@type_check_only
class Trials(TypedDict):
    count: int
    first: float
    step: float

@type_check_only
class TrialPlan(TypedDict):
    peaks: Trials
    opposite_peaks: Trials
    widths: Trials
    shifts: Trials
    scales: Trials
    wider_scales: Trials
    refits: int
    top_multipliers: Trials
    wider_tops: Trials
    top_margins: Trials
    rungs: int
    neighbours: int

@type_check_only
class Tuning(TypedDict):
    emphasis: float
    emphasis_with_importance: float
    scale_per_rms: float
    scale_per_peak: float
    efforts: list[TrialPlan]

class Backend:
    @property
    def name(self) -> str: ...
    def convert(
        self,
        source: NDArray[np.uint8],
        source_type: int,
        out: NDArray[np.uint8],
        out_type: int,
        importance: NDArray[np.float32] | None = None,
        effort: int = 1,
        streaming: bool = False,
        tuning: Tuning | None = None,
    ) -> None: ...
    def convert_and_measure(
        self,
        source: NDArray[np.uint8],
        source_type: int,
        out: NDArray[np.uint8],
        out_type: int,
        importance: NDArray[np.float32] | None = None,
        effort: int = 1,
    ) -> tuple[tuple[float, float, float, int], list[int]]: ...
    def compare(
        self,
        a: NDArray[np.uint8],
        a_type: int,
        b: NDArray[np.uint8],
        b_type: int,
        importance: NDArray[np.float32] | None = None,
    ) -> tuple[float, float, float, int]: ...
    def histogram(self, data: NDArray[np.uint8], type: int) -> list[int]: ...
    def add_product(
        self, matrix: NDArray[np.float32], left: NDArray[np.float32], right: NDArray[np.float32]
    ) -> None: ...
    def row_energies(
        self, matrix: NDArray[np.float32], weights: NDArray[np.float32], out: NDArray[np.float32]
    ) -> None: ...
    def transpose(
        self, matrix: NDArray[np.uint8], out: NDArray[np.uint8], item_bytes: int
    ) -> None: ...

class FeedbackPlan:
    def __init__(
        self,
        backend: Backend,
        importance: NDArray[np.float32],
        correlations: NDArray[np.float32],
        damping: float,
        floor: float,
        least_gain: float,
        grouped: bool,
    ) -> None: ...
    def convert(
        self,
        source: NDArray[np.uint8],
        source_type: int,
        out: NDArray[np.uint8],
        out_type: int,
        effort: int = 1,
    ) -> None: ...

class RowReader:
    def __init__(
        self,
        backend: Backend,
        file: int,
        offset: int,
        type: int,
        row_bytes: int,
        columns: int,
        step: int,
        rows: int,
        numbers: NDArray[np.int64] | None = None,
        left: NDArray[np.float32] | None = None,
        right: NDArray[np.float32] | None = None,
    ) -> None: ...
    def row_energies(self, weights: NDArray[np.float32], out: NDArray[np.float32]) -> bool: ...
    def encode(
        self,
        out: NDArray[np.uint8],
        type: int,
        importance: NDArray[np.float32] | None,
        effort: int,
        feedback: FeedbackPlan | None,
    ) -> tuple[tuple[float, float, float, int], list[int]] | None: ...

def formats() -> list[tuple[str, int, int, int]]: ...
def tuning(type: int) -> Tuning: ...
def backends() -> list[Backend]: ...
def skip_strings(data: bytes, at: int, count: int, width: int) -> tuple[int, int]: ...
def move_to_levels(
    backend: Backend,
    source: NDArray[np.uint8],
    type: int,
    out: NDArray[np.uint8],
    settings: dict[str, float],
    streaming: bool,
) -> None: ...
def survey_part(
    backend: Backend, source: NDArray[np.uint8], type: int, grid: int, threshold: float
) -> tuple[float, float, float, float]: ...
def apply_linear(
    backend: Backend,
    weights: NDArray[np.uint8],
    type: int,
    steps: NDArray[np.float32],
    inputs: NDArray[np.float32],
    outputs: NDArray[np.float32],
) -> None: ...
def attend(
    backend: Backend,
    queries: NDArray[np.float32],
    keys: NDArray[np.uint16],
    values: NDArray[np.uint16],
    mask: NDArray[np.uint16],
    scale: float,
    outputs: NDArray[np.float32],
) -> None: ...
