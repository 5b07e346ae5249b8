"""Running a plan: independent jobs that each read a piece, encode it and write it at its offset."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ..containers.output_file import OutputFile
from ..encoding.codec import Conversion, Difference, code_counts, difference
from ..encoding.pieces import Piece, pieces
from ..encoding.threads import run_jobs
from ..errors import BadValueError, printable
from ..planning.plan import Decision, Plan
from ..qtype import INTEGERS, nbytes

Progress = Callable[[int, int], object]


@dataclass
class Outcome:
    """Of a piece or a whole tensor."""

    difference: Difference = field(default_factory=Difference)
    histogram: list[int] | None = None

    def add(self, other: "Outcome") -> None:
        self.difference.add(other.difference)
        if other.histogram is not None:
            counts = zip(self.histogram or [0] * 16, other.histogram, strict=True)
            self.histogram = [a + b for a, b in counts]


@dataclass(frozen=True)
class _Job:
    index: int
    decision: Decision
    conversion: Conversion
    piece: Piece
    file: OutputFile


def run_plan(
    plan: Plan,
    files: Sequence[OutputFile],
    effort: int,
    threads: int | None,
    progress: Progress | None,
) -> list[Outcome]:
    file_of = {tensor: file for file in files for tensor in file.layout.offsets}
    outcomes = [Outcome() for _ in plan.decisions]
    done, total = 0, sum(decision.tensor.size for decision in plan.decisions)

    def jobs() -> Iterator[_Job]:
        for index, decision in enumerate(plan.decisions):
            tensor, importance = decision.tensor, decision.importance
            weighting = importance.load() if importance else None
            conversion = Conversion(tensor.shape, tensor.qtype, decision.qtype, weighting, effort)
            for piece in pieces(tensor.shape, by_matrix=conversion.by_matrix):
                yield _Job(index, decision, conversion, piece, file_of[tensor])

    def work(job: _Job) -> tuple[_Job, Outcome]:
        tensor, qtype = job.decision.typed
        written = data = tensor.read(job.piece)
        if job.decision.converts:
            try:
                written = job.conversion.convert(data, job.piece)
            except BadValueError as error:
                raise BadValueError(
                    f"{printable(plan.model.path)}: {tensor.label}: {error}"
                ) from None
        job.file.write(job.file.layout.offsets[tensor] + nbytes(qtype, job.piece.start), written)
        if qtype in INTEGERS:
            return job, Outcome()
        return job, Outcome(
            difference(data, tensor.qtype, written, qtype), code_counts(written, qtype)
        )

    def collect(result: tuple[_Job, Outcome]) -> None:
        nonlocal done
        job, outcome = result
        outcomes[job.index].add(outcome)
        done += job.piece.size
        if progress:
            progress(done, total)

    if progress:
        progress(0, total)
    run_jobs(work, jobs(), threads, collect)
    return outcomes
