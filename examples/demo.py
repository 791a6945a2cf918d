"""Trains a small transformer twice, with opforge's AdamW and with torch's, and compares the runs."""

import argparse
import statistics
from pathlib import Path

import torch
from language_model import DEVICE, load_text, train

from opforge.ops import AdamW


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to train on (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    text, steps = load_text(arguments.text), arguments.steps

    ours = train("opforge", lambda params: AdamW(params, lr=2e-3), text, steps)
    theirs = train("torch", lambda params: torch.optim.AdamW(params, lr=2e-3, fused=True), text, steps)

    print(f"\n{len(text):,} bytes of text on {DEVICE}; backend: {', '.join(sorted(ours.optimizer.backends))}\n")
    print(f"{'steps':>9}  {'opforge':>8}  {'torch':>8}")
    stride = -(-steps // 10)
    for start in range(0, steps, stride):
        own, other = (statistics.mean(run.losses[start : start + stride]) for run in (ours, theirs))
        span = f"{start + 1}-{min(start + stride, steps)}"
        print(f"{span:>9}  {own:8.4f}  {other:8.4f}  {'#' * round(40 * own / ours.losses[0])}")
    print(f"\noptimizer.step(): opforge {ours.step_ms:.3f} ms, torch fused {theirs.step_ms:.3f} ms")


if __name__ == "__main__":
    main()
