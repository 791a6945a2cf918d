"""Compares `opforge memory` with the peaks that finetune.py has measured. It needs no GPU.

python benchmarks/planner.py [--json FILE]
"""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any

import finetune
from isolation import Row
from measuring import save

from opforge.planner import models
from opforge.planner.plan import Job, Planner
from opforge.planner.recipes import RECIPES, Offloading, Recipe

MEASURED = Path(__file__).parent / "results" / "finetune-h100.json"


@functools.cache
def planner_for(size: str, lora: bool) -> Planner:
    return Planner(models.from_settings(finetune.settings_of(size), size, 16 if lora else None))


def recipe_for(options: dict[str, Any]) -> Recipe:
    """The planner's recipe for the options of `offloaders.ours`."""
    setting = Offloading(
        options.get("gpu_blocks", 0), options.get("ends_stay", False), options.get("activations", False)
    )
    kind = options.get("optimizer", "AdamW"), options.get("in_backward", False), setting.gpu_blocks is None
    recipe = next(it for it in RECIPES[2:] if (it.optimizer, it.steps_in_backward, it.offloading is None) == kind)
    return recipe._replace(offloading=recipe.offloading and setting)


def compared(measured: Row) -> Row:
    name = measured["optimizer"]
    contender: Any = finetune.CONTENDERS[name]
    load = next(each for each in contender.loads if str(each) == measured["case"])
    options, start = contender.prepare.keywords, time.perf_counter()
    planner = planner_for(name.split()[-1], options.get("lora", False))
    peaks = planner.outcome(recipe_for(options), Job(load.length, load.rows, load.batches)).peaks
    row = {key: measured[key] for key in ("case", "optimizer", "peak_gib", "host_gib")}
    row |= {"planned_gib": round(peaks.gpu / finetune.GIB, 2), "planned_host_gib": round(peaks.host / finetune.GIB, 1)}
    return row | {"seconds": round(time.perf_counter() - start, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    arguments, rows = parser.parse_args(), []
    for measured in json.loads(MEASURED.read_text())["rows"]:
        if measured["optimizer"].startswith(("opforge", "resident")) and "peak_gib" in measured:
            rows.append(row := compared(measured))
            gpu, host = row["planned_gib"] / row["peak_gib"] - 1, row["planned_host_gib"] / row["host_gib"] - 1
            print(f"{row['optimizer']:<36} {row['case']:<23} GPU {gpu:+6.1%}  host {host:+6.1%}  {row['seconds']} s")
    save(arguments.json, "cpu", rows, json.loads(MEASURED.read_text())["hardware"])


if __name__ == "__main__":
    main()
