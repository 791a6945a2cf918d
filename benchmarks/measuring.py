"""Timing, and saving results with the hardware that gave them."""

import functools
import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from opforge.op_builder.toolchains.cpu_isa import usable_isas

ROUNDS = 7
ROUND_MS = 80


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def mean_ms(step: Callable[[], object], count: int, device: str) -> float:
    """Steps run back to back with one sync at the end, so the device runs ahead as it does in training."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize(device)
    return 1e3 * (time.perf_counter() - start) / count


def median_ms(steps: Mapping[str, Callable[[], object]], device: str, rounds: int = ROUNDS) -> dict[str, float]:
    """Contenders take turns in each round, so drift hits all alike."""
    counts = {}
    for name, step in steps.items():
        mean_ms(step, 2, device)
        counts[name] = max(6 if device == "cuda" else 3, round(ROUND_MS / mean_ms(step, 2, device)))
    samples = [{name: mean_ms(step, counts[name], device) for name, step in steps.items()} for _ in range(rounds)]
    return {name: round(statistics.median(each[name] for each in samples), 4) for name in steps}


@functools.cache
def hardware(device: str) -> str:
    cpu = f"{cpuinfo.get_cpu_info()['brand_raw']}, {torch.get_num_threads()} threads, {usable_isas()[0]}"
    return f"{torch.cuda.get_device_name() if device == 'cuda' else cpu}, torch {torch.__version__}"


def save(path: Path | None, device: str, rows: list[dict[str, Any]], measured_on: str = "") -> None:
    if path is not None:
        lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
        path.write_text(f'{{"hardware": {json.dumps(measured_on or hardware(device))}, "rows": [\n{lines}\n]}}\n')
