"""Times optimizer.step(), Python included, beside the peers and the floor.

python benchmarks/steps.py [--device cpu|cuda] [--only TEXT ...] [--without PEER ...] [--rounds N] [--json FILE]
"""

import argparse
import gc
import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import floor
import torch
from contenders import Step, contenders, in_the_fallback
from measuring import ROUNDS, median_ms, save
from torch import Tensor
from workloads import WORKLOADS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
TABLES = {"cuda": (10_000_000, 262_144), "cpu": (1_000_000, 65_536)}
"""Rows of width 128, and the ids that a gradient names."""


@dataclass(frozen=True)
class Case:
    kind: str
    dtype: str
    workload: str
    bytes_per_element: int
    twist: str = ""

    @property
    def name(self) -> str:
        return f"{self.kind} {self.dtype} {self.workload}" + (f", {self.twist}" if self.twist else "")


def cases(device: str) -> list[Case]:
    large = "gpt2-1.5b" if device == "cuda" else "gpt2-124m"
    return [
        *(Case("AdamW", "fp32", name, 28) for name in dict.fromkeys([large, "gpt2-124m", "resnet50"])),
        Case("AdamW", "bf16", large, 14),
        *(Case("AdamW", "fp32", name, 28, twist) for twist in ("", "moving") for name in ("lora-448", "tiny-2000")),
        Case("AdamW", "fp32", "lora-448", 28, "a group each"),
        *([Case("AdamW, no host compiler", "fp32", "lora-448", 28)] if device == "cuda" else []),
        Case("AdamW", "fp32", "demo-42", 28),
        Case("AdamW and fallback", "fp32", "tiny-2000", 28),
        *(Case("clip + AdamW", "fp32", name, 32) for name in (large, "demo-42")),
        Case("AdamW + master", "bf16", large, 30),
        Case("AdamW, to nearest", "bf16", large, 14),
        Case("LARS", "fp32", "resnet50", 28),
        Case("LAMB", "fp32", "gpt2-124m", 40),
        Case("Lion", "fp32", large, 20),
        Case("sparse Adam", "fp32", "uniform", 28),
        Case("sparse Adam", "fp32", "Zipf", 28),
        Case("row-wise Adam", "fp32", "uniform", 20),
        Case("dense row-wise Adam", "fp32", "matrices-500", 20),
        Case("sparse SGD", "fp32", "uniform", 12),
        Case("sparse Adagrad", "fp32", "uniform", 20),
        Case("row-wise Adagrad", "fp32", "uniform", 12),
    ]


def make_tensors(case: Case, device: str) -> tuple[list[Tensor], int]:
    """Parameters with gradients, and the bytes that a step must move."""
    if case.workload in WORKLOADS:
        params = [torch.randn(shape, device=device, dtype=DTYPES[case.dtype]) for shape in WORKLOADS[case.workload]]
        for param in params:
            param.requires_grad_().grad = torch.randn_like(param)
        return params, case.bytes_per_element * sum(param.numel() for param in params)
    rows, count = TABLES[device]
    draws = torch.rand(count, device=device, dtype=torch.float64)
    # With exponent 1, the logarithm of a Zipf rank is uniform. Ranks are then scattered over the table.
    ids = ((draws * math.log(rows)).exp().long() * 7919 if case.workload == "Zipf" else (draws * rows).long()) % rows
    table = torch.randn(rows, 128, device=device, requires_grad=True)
    values = torch.randn(count, 128, device=device)
    table.grad = torch.sparse_coo_tensor(ids[None], values, table.shape, check_invariants=False)
    return [table], 128 * (4 * count + (case.bytes_per_element - 4) * len(ids.unique()))


def checked_step(case: Case, params: list[Tensor], device: str) -> Step:
    """Our step, once it has matched the fallback and run natively."""
    make, grouped = contenders(case.kind, device)["opforge"], case.twist == "a group each"
    twins = [param.detach().clone() for param in params]
    for twin, param in zip(twins, params, strict=True):
        twin.grad = param.grad
    in_the_fallback(make)(twins, grouped)
    gc.collect()  # the largest cases need the fallback's memory back
    step: Any = make(params, grouped)
    step()
    assert step.__self__.backends == {device}, step.__self__.backends
    for twin, param in zip(twins, params, strict=True):
        # A step moves a weight by about 1e-3, and bf16 may round it either way.
        close = torch.isclose(param, twin, rtol=1e-6 if case.dtype == "fp32" else 2**-7, atol=1e-5)
        assert close.all(), case.name
    return step


def with_moving_grads(step: Step, params: list[Tensor]) -> Step:
    """Swaps between two sets of gradients, as after zero_grad()."""
    turns = itertools.cycle([[torch.randn_like(param) for param in params] for _ in range(2)])

    def move_and_step() -> None:
        for param, grad in zip(params, next(turns), strict=True):
            param.grad = grad
        step()

    return move_and_step


def measure(case: Case, device: str, without: list[str], rounds: int) -> dict[str, Any]:
    params, moved_bytes = make_tensors(case, device)
    steps: dict[str, Step | None] = {"opforge": checked_step(case, params, device)}
    for name, make in contenders(case.kind, device).items():
        if name != "opforge":
            steps[name] = None if name in without else make(params, case.twist == "a group each")
    present = {name: step for name, step in steps.items() if step is not None}
    if case.twist == "moving":
        present = {name: with_moving_grads(step, params) for name, step in (present | {"swap": lambda: None}).items()}
    if device == "cpu":
        present["floor"] = floor.cpu_loop(moved_bytes)
    times = median_ms(present, device, rounds)
    least = times.pop("floor") if device == "cpu" else round(moved_bytes / floor.gpu_bytes_per_ms(), 4)
    swap = times.pop("swap", 0.0)  # the user's assignments, which are not the optimizer's time
    ms = {name: round(times[name] - swap, 4) if name in times else None for name in steps}
    return {"case": case.name, "floor": least, "ms": ms}


def describe(row: dict[str, Any]) -> str:
    ours = row["ms"]["opforge"]
    peers = [
        f"{name} missing" if ms is None else f"{name} {ms:.3f} ({ms / ours:.2f}x)"
        for name, ms in row["ms"].items()
        if name != "opforge"
    ]
    return f"{row['case']:<38} {ours:8.3f} ms  {ours / row['floor']:6.3f}x floor  {', '.join(peers)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names contain one of these")
    parser.add_argument("--without", nargs="+", default=[], help="peers to leave out")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="a noisy machine needs more")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        print(f"copy bandwidth: {floor.gpu_bytes_per_ms() / 1e9:.3f} TB/s")
    rows = []
    for case in cases(arguments.device):
        if any(text in case.name for text in arguments.only):
            torch.manual_seed(0)
            rows.append(measure(case, arguments.device, arguments.without, arguments.rounds))
            print(describe(rows[-1]), flush=True)
            save(arguments.json, arguments.device, rows)
            gc.collect()


if __name__ == "__main__":
    main()
