"""Records the digests of the frozen runs, with the opforge that PYTHONPATH names.

PYTHONPATH=RELEASE python tests/released/record_results.py --device cuda --out tests/released/digests/cuda.json
PYTHONPATH=RELEASE OPFORGE_CPU_ISA=avx2 python tests/released/record_results.py --out tests/released/digests/avx2.json
"""

import argparse
import json
import os
from pathlib import Path

from frozen_runs import RUNS, digests_of

import opforge


def record(out, device, backend):
    lines = [f"{json.dumps(run)}: {json.dumps(digests_of(run, device, backend))}" for run in RUNS]
    out.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    if arguments.device == "cpu" and not os.environ.get("OPFORGE_CPU_ISA"):
        parser.error("sums depend on the SIMD width. Set OPFORGE_CPU_ISA to the level to record.")
    os.environ["OPFORGE_FALLBACK"] = "never"
    record(arguments.out, arguments.device, arguments.device)
    print(f"Recorded {len(RUNS)} runs of {Path(opforge.__file__).parent} in {arguments.out}")


if __name__ == "__main__":
    main()
