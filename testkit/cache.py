"""Files that are made or downloaded once, and then kept."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from .peers import UnavailableError


@contextmanager
def _one_at_a_time(lock: Path) -> Iterator[None]:
    with lock.open("w") as file:
        if os.name == "posix":  # elsewhere each process builds its own copy, which is only slower
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cache_folder() -> Path:
    return Path(os.environ.get("GGMLQ_MODELS") or Path.home() / ".cache" / "ggmlq")


def cached(name: str, build: Callable[[Path], object]) -> Path:
    """The first process to ask builds the file, and the others wait for it."""
    folder = cache_folder()
    target, temporary = folder / name, folder / f"{os.getpid()}.tmp.{name}"
    if target.exists():
        return target
    (folder / "locks").mkdir(parents=True, exist_ok=True)
    with _one_at_a_time(folder / "locks" / name):
        if not target.exists():
            try:
                build(temporary)
                temporary.replace(target)
            finally:
                temporary.unlink(missing_ok=True)
    return target


def download(repository: str, patterns: Sequence[str] = ("*.json", "model.safetensors")) -> Path:
    """A checkpoint's folder, in huggingface_hub's cache."""
    try:
        from huggingface_hub import hf_hub_download, list_repo_files

        # File by file, since snapshot_download lists by commit, and a mirror may have only `main`.
        names = [n for n in list_repo_files(repository) if any(fnmatch(n, p) for p in patterns)]
        paths = {name: Path(hf_hub_download(repository, name)) for name in names}
        return paths["config.json"].parent
    except (ImportError, OSError) as error:
        raise UnavailableError(f"{repository} cannot be downloaded: {error}") from error
