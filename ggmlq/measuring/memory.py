"""The memory that a model takes to run, as its headers tell, and the memory that there is."""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..inputs import size_text
from ..kernels.cpu import cgroup_folders, read_system_file
from ..model.model import LazyModel
from ..model.tensor import Role, TensorInfo
from ..qtype import QType, nbytes
from ..runtimes.cache import Cache

CHUNK = 512  # tokens, as in llama-imatrix and llama-perplexity
PROGRAM = 230 << 20  # bytes of two Python processes, with llama.cpp and its tokenizer
ALL_LAYERS = 1 << 20  # on a GPU
GPU_TOKENS = 32 * CHUNK  # whose cache a layer on a GPU has room for

_USABLE_GPU = 0.9
# The system frees pages only roughly in the order of their last use, so a stage leaves it slack.
_SHARE_OF_A_STAGE = 0.6
_NO_LIMIT = sys.maxsize
_MULTIPLICATIONS_A_SECOND = 30e9  # of one thread with AVX2, with all else that measuring does


def free_memory(root: str = "/") -> int:
    """Return the bytes that this process may use without swapping, within its cgroups' limits."""
    rooms = (_room_in(folder) for folder in cgroup_folders("memory", root))
    return min(_free_on_machine(root), *rooms, _NO_LIMIT)


def _free_on_machine(root: str) -> int:
    if free := re.search(r"^MemAvailable: *([0-9]+)", read_system_file(root, "proc/meminfo"), re.M):
        return int(free[1]) << 10
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4


def _room_in(cgroup: str) -> int:
    """Return a cgroup's limit, less what it holds that is not the cache of files."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"  # the last is version 1's
    limits = [text for name in names if (text := read_system_file(cgroup, name).strip()).isdigit()]
    counts = read_system_file(cgroup, "memory.stat")
    held = re.findall(r"^(?:anon|shmem|total_rss|total_shmem) ([0-9]+)", counts, re.M)
    return max(min(map(int, limits)) - sum(map(int, held)), 0) if limits else _NO_LIMIT


@dataclass(frozen=True)
class Footprint:
    """A model's needs, in bytes. Where architectures differ, they are on the high side."""

    layers: tuple[int, ...] = ()  # of each one's weights
    head: int = 0  # of the output matrix
    weights: int = 0  # of all
    kept: Cache = field(default_factory=Cache)  # of one sequence
    width: int = 0  # of the floats that one layer hands the next, for a token
    inner_width: int = 0  # and of those within a layer
    logits: int = 0  # of one token
    multiplications: int = 0  # for one token

    @classmethod
    def of(cls, model: LazyModel, converted_to: QType | None = None) -> "Footprint":
        def largest(key: str) -> int:
            value = model.setting(f"{model.architecture}.{key}")
            values = value if isinstance(value, list) else [value]
            return max((each for each in values if isinstance(each, int)), default=0)

        def size(tensor: TensorInfo) -> int:
            return tensor.nbytes if converted_to is None else nbytes(converted_to, tensor.size)

        # The layers that predict further tokens are not run.
        count = min(model.layer_count - largest("nextn_predict_layers"), len(model.blocks))
        layers = [0] * count
        for tensor in model.tensors:
            if tensor.tags.block is not None and tensor.tags.block < count:
                layers[tensor.tags.block] += size(tensor)
        role = Role.EMBEDDING if model.tied else Role.OUTPUT
        head = [tensor for tensor in model.tensors if tensor.tags.role is role][:1]
        experts, used = largest("expert_count"), largest("expert_used_count")
        multiplied = [*head, *(t for t in model.tensors if t.tags.layer is not None)]
        width = largest("embedding_length")
        hidden = max(largest("feed_forward_length"), used * largest("expert_feed_forward_length"))
        return cls(
            layers=tuple(layers),
            head=sum(map(size, head)),
            weights=sum(map(size, model.tensors)),
            kept=Cache.of(model),
            width=4 * width,
            inner_width=4 * (3 * hidden + (4 + used) * width),
            logits=4 * sum(tensor.size // tensor.columns for tensor in head),
            multiplications=sum(
                t.size * used // experts if t.experts == experts else t.size for t in multiplied
            ),
        )

    def cache(self, tokens: int) -> int:
        """Return what a sequence of so many tokens keeps in all the layers."""
        return self.kept.size(tokens, trims_windows=False)

    def batch(self, tokens: int = CHUNK) -> int:
        """Return what running so many tokens at once takes. llama.cpp holds their logits twice."""
        return tokens * (self.inner_width + 2 * self.logits)

    def reading(self, chunk_size: int = CHUNK) -> int:
        """Return all that running chunks takes beside the weights."""
        return PROGRAM + self.cache(chunk_size) + self.batch()

    def carried(self, tokens: int) -> int:
        """Return the disk space of running in stages: two cuts, each with a norm's two sides."""
        return 4 * tokens * self.width

    def seconds(self, tokens: int, threads: int) -> float:
        """Return roughly how long a CPU takes to run so many tokens."""
        return tokens * self.multiplications / (_MULTIPLICATIONS_A_SECOND * threads)

    def layers_within(self, gpu_memory: int) -> int:
        """Return how many layers fit a GPU. llama.cpp puts the head there first, then the last."""
        room = _USABLE_GPU * gpu_memory - self.batch()
        cache = self.cache(CHUNK) * (GPU_TOKENS // CHUNK) // (len(self.layers) or 1)
        if self.weights + cache * len(self.layers) <= room:
            return ALL_LAYERS
        for count, size in enumerate([self.head, *(size + cache for size in self.layers[::-1])]):
            if (room := room - size) < 0:
                return count
        return len(self.layers) + 1


@dataclass(frozen=True)
class Placement:
    """Where a model's weights go. By default they stay in memory, which has room."""

    footprint: Footprint = Footprint()
    memory: int = _NO_LIMIT
    gpu_layers: int = 0  # as llama.cpp counts them

    @property
    def weights_in_memory(self) -> int:
        """The bytes of weights that are not on a GPU."""
        known = self.footprint
        if self.gpu_layers == ALL_LAYERS:
            return 0
        return known.weights - sum([known.head, *known.layers[::-1]][: self.gpu_layers])

    @property
    def spare(self) -> int:
        """The memory beside those weights, which is negative if they do not fit."""
        return self.memory - self.weights_in_memory

    @property
    def has_room_for_a_copy(self) -> bool:
        return self.spare >= self.weights_in_memory + self.footprint.reading()

    def cuts(
        self, fixed: int | None = None, extras: Sequence[int] = (), most_extra: int = _NO_LIMIT
    ) -> tuple[int, ...]:
        """Return the layers at which a new stage starts, so that each stage's weights fit.

        `fixed` is what else is in memory, and `extras` what the caller holds for each layer while
        its stage runs. A stage has one layer at least, and on a GPU there is only one stage.
        """
        known = self.footprint
        fixed = known.reading() if fixed is None else fixed
        if self.gpu_layers or not known.layers:
            return ()
        room: float = self.memory - fixed
        if known.weights + sum(extras) > room:
            room *= _SHARE_OF_A_STAGE
        sizes = [*known.layers[:-1], known.layers[-1] + known.head]
        cuts, held, extra_held = [], 0, 0
        for layer, (size, extra) in enumerate(zip(sizes, extras or [0] * len(sizes), strict=True)):
            held, extra_held = held + size + extra, extra_held + extra
            if layer and (held > room or extra_held > most_extra):
                cuts.append(layer)
                held, extra_held = size + extra, extra
        return tuple(cuts)


def forecast(action: str, placement: Placement, memory: int, disk: int, seconds: float) -> str:
    """Return a sentence on what a run will take. `memory` is what it needs beside the weights."""
    time = f"{seconds / 3600:.0f} hours" if seconds > 7200 else f"{seconds / 60:.0f} minutes"
    time = "a minute" if seconds < 90 else time
    weights = f"{size_text(placement.weights_in_memory)} of weights"
    if placement.gpu_layers:
        layers = len(placement.footprint.layers)
        share = f"{min(placement.gpu_layers - 1, layers)} of {layers}" if layers else "its"
        time = f"less than {time}, with {share} layers on the GPU"
    else:
        time = f"roughly {time}"
        if memory > placement.spare and len(placement.footprint.layers) > 1:
            weights += ", which are read a few layers at a time"
    return (
        f"{action} will take {time}. It needs {size_text(disk)} of disk, and {size_text(memory)} "
        f"of memory beside {weights}; {size_text(placement.memory)} is available."
    )
