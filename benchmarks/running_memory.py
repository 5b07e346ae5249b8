"""The memory that calibrating and evaluating SmolLM2-1.7B take beside its mapped weights."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ggmlq import quantize_file
from testkit.peers import UnavailableError

from .files import scratch
from .subjects import SUBJECTS
from .tables import print_table

_SUBJECT = SUBJECTS["SmolLM2-1.7B"]
_LAYERS, _FEWER_LAYERS = 24, 6
_WRITING_SECONDS = 25  # of CPU time, by when the cache and any statistics are allocated


def _family(process: int) -> list[int]:
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
    return [process, *map(int, children)]


def _unmapped_bytes(process: int) -> int:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) << 10 if found else 0


def _cpu_seconds(process: int) -> float:
    return int(Path(f"/proc/{process}/schedstat").read_text().split()[0]) / 1e9


def _peak(*arguments: object, seconds: float = float("inf")) -> str:
    """Return the most MiB that ggmlq's processes hold together, until its child has run so long."""
    command = [sys.executable, "-m", "ggmlq", *map(str, arguments), "--threads", "1", "--quiet"]
    peak, is_stopped = 0, False
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):  # a process has just ended
                family = _family(process.pid)
                peak = max(peak, sum(map(_unmapped_bytes, family)))
                if not is_stopped and any(_cpu_seconds(each) > seconds for each in family[1:]):
                    is_stopped = True
                    process.terminate()
            time.sleep(0.02)
    if process.returncode and not is_stopped:
        raise subprocess.CalledProcessError(process.returncode, command)
    return f"{peak / 2**20:.0f}"


def beside_the_weights() -> None:
    """Memory does not grow with the tokens, so the runs are short."""
    if sys.platform != "linux":
        raise UnavailableError("telling mapped memory from the rest needs Linux")
    rows = []
    with scratch() as folder:
        whole, pruned, out = _SUBJECT.path(), folder / "pruned.gguf", folder / "out.gguf"
        quantize_file(whole, pruned, "copy", prune_layers=f"{_FEWER_LAYERS}-{_LAYERS - 1}")
        text = folder / "text.txt"
        text.write_text(Path(subprocess.__file__).read_text("utf-8"), "utf-8")
        for layers, model in ((_FEWER_LAYERS, pruned), (_LAYERS, whole)):
            size = model.stat().st_size
            calibrate = ("calibrate", model, out, "--force", "--memory", size + (1 << 30))
            writing = _peak(*calibrate, seconds=_WRITING_SECONDS)
            reading = _peak(*calibrate, "--text", text, "--tokens", 512)
            evaluating = _peak("evaluate", model, model, "--tokens", 512, "--memory", size // 2)
            rows.append([str(layers), writing, reading, evaluating])
    heads = ["layers", "writing its text", "reading and probing", "evaluating"]
    print_table("SmolLM2-1.7B: MiB beside the mapped weights, when told to fit 1 GiB", heads, rows)
