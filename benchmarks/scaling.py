"""Times the calls that visit every tensor, on some tiny tensors and on ten times as many.

python benchmarks/scaling.py [--json FILE]
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from measuring import save
from torch import Tensor

from opforge import ops

COUNTS, ROUNDS = (200, 2000), 5
Call = Callable[[], object]


def train(optimizer: ops.FusedOptimizer, params: list[Tensor]) -> None:
    torch.autograd.backward(params, [torch.ones_like(param) for param in params])
    optimizer.step()
    assert optimizer.backends == {"cpu"}, optimizer.backends


def first_muon_step(params: list[Tensor]) -> Call:
    """Each bucket has four gradients, as those of a large model do."""
    optimizer = ops.Muon(params, step_in_backward=True, bucket_bytes=4 * params[0].nbytes)
    return lambda: train(optimizer, params)


def averaged(params: list[Tensor]) -> Call:
    train(optimizer := ops.AdamW(params, ema_decay=0.9), params)

    def enter_and_leave() -> None:
        with optimizer.averaged():
            pass

    return enter_and_leave


def adding_groups(params: list[Tensor]) -> Call:
    optimizer = ops.AdamW(params[:1])
    return lambda: [optimizer.add_param_group({"params": [param]}) for param in params[1:]]


def full_states(params: list[Tensor]) -> Call:
    train(optimizer := ops.AdamW([{"params": [param]} for param in params]), params)
    return lambda: [optimizer.full_state(param) for param in params]


CASES = {
    "Muon's first step in backward": first_muon_step,
    "averaged()": averaged,
    "add_param_group for each tensor": adding_groups,
    "full_state of each tensor, with a group each": full_states,
}


def milliseconds(prepare: Callable[[list[Tensor]], Call], count: int) -> float:
    call = prepare([torch.randn(4, 4, requires_grad=True) for _ in range(count)])
    gc.collect()
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    path, rows = parser.parse_args().json, []
    for name, prepare in CASES.items():
        milliseconds(prepare, 8)  # This builds the kernels.
        rounds = [{count: milliseconds(prepare, count) for count in COUNTS} for _ in range(ROUNDS)]
        rows.append(
            {"case": name, "ms": {it: round(statistics.median(each[it] for each in rounds), 2) for it in COUNTS}}
        )
        print(rows[-1], flush=True)
        save(path, "cpu", rows)


if __name__ == "__main__":
    main()
