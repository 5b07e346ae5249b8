"""`quantize`: a `Job` on any source, for any kind of target."""

from collections.abc import Sequence

from ..inputs import StrPath, as_path
from ..job import Job
from ..plan.options import Options
from ..plan.plan import Edit, Inputs, Source
from ..plan.recipes import Prune
from ..source import SourceSpec, conversion_options


def source_at(path: StrPath, options: Options, keyword: str = "source") -> SourceSpec:
    """Return a file, a folder or a place on the Hub as a source, with the options that open it."""
    given = options.lora, options.arch, options.pre_tokenizer, options.mapping
    return SourceSpec(as_path(path, keyword), conversion_options(*given), options.stream)


def new_job(source: Source, options: Options, *, headers_only: bool = False) -> Job:
    """Return a job that can plan any recipe, prunings included. Entering it opens the source."""
    return Job(source, options, _pruning_edits, headers_only=headers_only)


def _pruning_edits(
    prunes: Sequence[Prune], inputs: Inputs, options: Options, *, scored: bool
) -> Sequence[Edit]:
    from ..pruning.planning import pruning_edits  # late, since it loads every family

    return pruning_edits(prunes, inputs, options, scored=scored)
