"""Builds the extension: one object file per instruction set, under the stable ABI."""

import os
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

# These come after the user's CFLAGS, because fused or reordered arithmetic changes the bytes.
GCC_FLAGS = ["-std=c11", "-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]
# Without this, GCC 12 for AArch64 misorders the portable back end's accesses to shared stack slots.
GCC_FLAGS += ["-fno-strict-aliasing"]
COMPILE_FLAGS = {
    "msvc": ["/std:c11", "/O2", "/fp:precise"],
    # GCC does not align the stack for AVX on Windows.
    "mingw32": [*GCC_FLAGS, "-Wa,-muse-unaligned-vector-move"],
}


def in_parallel(compile_files: Callable[..., list[str]]) -> Callable[..., list[str]]:
    """Each instruction set takes as long as all the rest."""

    def compile_each(sources: list[str], **options: Any) -> list[str]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

    return compile_each


class BuildWithExactArithmetic(build_ext):
    def build_extension(self, ext: Extension) -> None:
        default = [*GCC_FLAGS, "-fvisibility=hidden"]
        ext.extra_compile_args = COMPILE_FLAGS.get(self.compiler.compiler_type, default)
        if self.compiler.compiler_type == "unix":
            self.compiler.compile = in_parallel(self.compiler.compile)
        super().build_extension(ext)


kernels = Extension(
    "ggmlq.kernels._kernels",
    sources=["ggmlq/kernels/_kernels.pyx", *sorted(glob("csrc/*.c"))],
    depends=sorted(
        glob("csrc/**/*.h", recursive=True) + glob("csrc/*.def") + glob("ggmlq/*/*.pxi")
    ),
    include_dirs=["csrc"],
    libraries=[] if os.name == "nt" else ["m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
)

setup(
    ext_modules=cythonize([kernels], build_dir="build"),
    cmdclass={"build_ext": BuildWithExactArithmetic},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
