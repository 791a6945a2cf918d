"""Times load() in new processes, imports excluded: with an empty cache, then with a warm one.

python benchmarks/loading.py [--device cpu|cuda] [--without DeepSpeed] [--json FILE]
"""

import argparse
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from measuring import save

_SCRIPT = """
import sys, time, torch
library, device = sys.argv[1:]
if library == "opforge":
    import opforge.ops
    from opforge import op_builder
else:
    from deepspeed.ops import op_builder
torch.zeros(1, device=device)
builder = op_builder.FusedAdamBuilder() if device == "cuda" else op_builder.CPUAdamBuilder()
start = time.perf_counter()
functions = builder.load(verbose=False)
seconds = time.perf_counter() - start
assert library != "opforge" or functions.backends == {device}
print(seconds)
"""


def seconds_to_load(library: str, device: str, cache: str) -> float:
    # The driver and NVRTC have a cache of their own, which would flatter a cold build.
    environment = os.environ | {"OPFORGE_CACHE_DIR": cache, "TORCH_EXTENSIONS_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    if library == "opforge" and device == "cuda":
        environment["PATH"] = ""  # no nvcc and no host compiler
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT, library, device], env=environment, text=True)
    return float(output.split()[-1])


def cold_and_warm(library: str, device: str, repeats: int) -> list[float]:
    pairs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append([seconds_to_load(library, device, cache) for _ in range(2)])
    return [round(statistics.median(column), 4) for column in zip(*pairs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--without", nargs="+", default=[])
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    has_peer = "DeepSpeed" not in arguments.without and importlib.util.find_spec("deepspeed")
    ours = cold_and_warm("opforge", arguments.device, 3)
    theirs = cold_and_warm("DeepSpeed", arguments.device, 1) if has_peer else ["missing"] * 2
    rows = [
        {"case": name, "seconds": {"opforge": own, "DeepSpeed": other}}
        for name, own, other in zip(("cold", "warm"), ours, theirs, strict=True)
    ]
    print(*rows, sep="\n")
    save(arguments.json, arguments.device, rows)


if __name__ == "__main__":
    main()
