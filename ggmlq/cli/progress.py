"""Progress on a terminal: one bar at a time, for the stage that is under way."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from ..run.passes import Progress
from ..stages import watching

_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt} of {total_fmt}, ETA {remaining}"


class _Bars:
    def __init__(self) -> None:
        self._bar: Any = None
        self._stage = ""

    def show(self, stage: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if stage != self._stage:
            self.close()
            self._bar = tqdm(
                desc=stage,
                total=total,
                initial=done,
                unit_scale=total > 9999,
                bar_format=_LAYOUT,
                leave=False,
            )
            self._stage = stage
        self._bar.update(done - self._bar.n)

    def show_weights(self, done: int, total: int) -> None:
        if done or not self._stage:  # other stages report no weights done, as a sign of life
            self.show("quantizing", done, total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def progress_bars(wanted: bool) -> Iterator[Progress | None]:
    if not wanted:
        yield None
        return
    with closing(_Bars()) as bars, watching(bars.show):
        yield bars.show_weights
