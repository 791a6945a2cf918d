"""Times AdamW's step with compact state, beside the peers and each one's floor, and counts the bytes that each holds.

    pip install flashoptim bitsandbytes torchao
    python benchmarks/compact.py [--device cpu|cuda] [--only TEXT ...] [--without TEXT ...] [--json FILE]

Each optimizer runs in a process of its own, with empty caches. Its first step, on the first workload, includes making
the optimizer and compiling, but no imports. torchao compiles for each shape: `--without torchao` halves the run.
A floor is the time to read the gradients, and to read and write the weights and the state.
"""

import gc
import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import floor
import torch
from isolation import Row, exit_if_ours_failed, rows_in_turn
from measuring import ROUNDS, hardware, median_ms, save, synchronize
from recipes import RECIPES, Recipe, argument_parser, chosen, require_native
from torch import Tensor
from workloads import WORKLOADS

HYPERPARAMETERS = {"lr": 1e-3, "weight_decay": 0.01}
CHECKED_TENSORS, CHECKED_STEPS = 9, 3
TOLERANCE = 0.1
"""Of a tensor's norm. Two runs may round every code and every bf16 weight differently, and squares can have 2 bits."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    """torchao keeps its codes inside a tensor subclass, and FlashOptim inside an object."""
    if hasattr(value, "__tensor_flatten__"):
        yield from tensors_in([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)
    elif hasattr(value, "__dict__"):
        yield from tensors_in(vars(value))


def bytes_in(value: Any) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors_in(value))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def distance_from_fallback(recipe: Recipe, optimizer: Any, params: list[Tensor], starts: list[Tensor]) -> float:
    """The largest relative difference in any slot or any weight's movement. `optimizer` has taken one step."""
    grads = [[param.grad.clone() for param in params]]
    for _ in range(CHECKED_STEPS - 1):
        # On a constant gradient Adam steps by its sign, whatever the state holds.
        grads.append([param.grad.normal_().clone() for param in params])
        optimizer.step()
    twins = [start.clone() for start in starts]
    with mock.patch.dict(os.environ, OPFORGE_FALLBACK="always"):
        fallback = recipe.make(twins, **HYPERPARAMETERS)
        for step_grads in grads:
            for twin, grad in zip(twins, step_grads, strict=True):
                twin.grad = grad
            fallback.step()
    assert fallback.backends == {"foreach"}, fallback.backends

    def outcome(stepper: Any, param: Tensor, start: Tensor) -> Iterator[Tensor]:
        state = stepper.full_state(param)
        yield from (state["exp_avg"], state["exp_avg_sq"])
        yield from (weights.float() - start for weights in (param.detach(), state.get("master", param.detach())))

    distances = [
        (ours - theirs).norm() / theirs.norm()
        for param, twin, start in zip(params, twins, starts, strict=True)
        for ours, theirs in zip(outcome(optimizer, param, start), outcome(fallback, twin, start), strict=True)
    ]
    return torch.stack(distances).max().item()


def measure(recipe: Recipe, workload: str, device: str, rounds: int, bytes_per_ms: float | None) -> Row:
    torch.manual_seed(0)
    # Weights of a trained model's size, beside which a step is not lost to bf16.
    params = [torch.randn(shape, device=device, dtype=recipe.dtype).mul_(0.02) for shape in WORKLOADS[workload]]
    for param in params:
        param.requires_grad_().grad = torch.randn_like(param)
    checked = params[-CHECKED_TENSORS:]
    starts = [param.detach().clone() for param in checked]

    synchronize(device)
    start = time.perf_counter()
    optimizer = recipe.make(params, **HYPERPARAMETERS)
    optimizer.step()
    synchronize(device)
    row = {"first_step_s": round(time.perf_counter() - start, 3)}
    if recipe.is_ours:
        row["from_fallback"] = distance_from_fallback(recipe, optimizer, checked, starts)
        assert row["from_fallback"] < TOLERANCE, row
        require_native(optimizer, device)

    updated, read = bytes_in([params, list(optimizer.state.values())]), bytes_in([param.grad for param in params])
    moved = 2 * updated + read
    steps = {"ms": optimizer.step} | ({} if bytes_per_ms else {"floor": floor.cpu_loop(moved)})
    row |= median_ms(steps, device, rounds) | ({"floor": round(moved / bytes_per_ms, 4)} if bytes_per_ms else {})
    assert all(param.isfinite().all() and not param.equal(start) for param, start in zip(checked, starts, strict=True))
    return row | {"bytes": round((updated + read) / sum(param.numel() for param in params), 3)}


def job(name: str, workloads: list[str], device: str, cache: str, **settings: Any) -> Iterator[Row]:
    for variable in ("OPFORGE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = tempfile.mkdtemp(dir=cache)
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # the driver's own cache would flatter a cold build
    RECIPES[name].load()
    torch.optim.SGD([torch.zeros(1, device=device)])  # a process's first optimizer imports much of torch
    yield {}
    for index, workload in enumerate(workloads):
        row = measure(RECIPES[name], workload, device, **settings)
        if index:
            del row["first_step_s"]  # the caches are warm by now
        gc.collect()
        yield row


def describe(row: Row) -> str:
    figures = row.get("failure") or (
        f"{row['ms']:8.3f} ms  {row['ms'] / row['floor']:7.3f}x its floor of {row['floor']:.3f}"
        f"  {row['bytes']:5.2f} bytes a parameter"
        + (f"  first step {row['first_step_s']:.2f} s" if "first_step_s" in row else "")
        + (f"  {row['from_fallback']:.1e} from the fallback" if "from_fallback" in row else "")
    )
    return f"{row['case']:<10} {row['optimizer']:<18} {figures}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="llama-1b and lora-448; gpt2-124m on a CPU")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="a noisy machine needs more")
    arguments = parser.parse_args()
    device, names = arguments.device, chosen(RECIPES, arguments)
    workloads = arguments.workloads or (["llama-1b", "lora-448"] if device == "cuda" else ["gpt2-124m"])
    print(hardware(device), flush=True)
    bytes_per_ms = floor.gpu_bytes_per_ms() if device == "cuda" else None
    if bytes_per_ms:
        print(f"copy bandwidth: {bytes_per_ms / 1e9:.3f} TB/s", flush=True)
    rows = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        settings = {"rounds": arguments.rounds, "bytes_per_ms": bytes_per_ms}
        jobs = {name: partial(job, name, workloads, device, cache, **settings) for name in names}
        for row in rows_in_turn(jobs, workloads, arguments.limit):
            print(describe(row), flush=True)
            rows.append(row)
            save(arguments.json, device, sorted(rows, key=lambda each: workloads.index(each["case"])))
    exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
