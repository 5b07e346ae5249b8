"""Speed and memory, as ratios from one run, beside whichever peers are installed.

    python -m benchmarks [PART...] [--chart FILE]

Run it when the machine is otherwise idle. `python -m benchmarks.quality` measures KL divergence.
"""

import argparse
import platform

import numpy as np

from ggmlq.kernels.cpu import backend
from testkit.peers import UnavailableError

from . import fake_quantization, files, kernels, large_model, packed, running_memory, scale

PARTS = {
    "formulas": kernels.formulas,
    "decoders": kernels.decoders,
    "searches": kernels.searches,
    "efforts": kernels.efforts,
    "feedback": kernels.feedback,
    "uniform": fake_quantization.uniform_grids,
    "threads": kernels.threads,
    "files": files.beside_peers,
    "large": files.large_files,
    "checkpoints": files.checkpoints,
    "packed": packed.beside_the_converter,
    "planning": files.planning,
    "1.7B": large_model.beside_llama_quantize,
    "cold": large_model.cold_cache,
    "memory": running_memory.beside_the_weights,
    "scale": scale.on_a_cluster,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--chart", metavar="FILE", help="draw the searches' speed and error")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    versions = f"Python {platform.python_version()}, NumPy {np.__version__}"
    print(f"{platform.system()} {platform.machine()}, {backend().name} kernels, {versions}")
    steps = {name: PARTS[name] for name in arguments.parts or PARTS}
    if arguments.chart:
        steps["chart"] = lambda: kernels.draw_chart(arguments.chart)
    for name, step in steps.items():
        try:
            step()
        except UnavailableError as reason:
            print(f"\nSkipped {name}: {reason}")


main()
