"""Times the step of each rule in fp32, beside torch's foreach step and its compiled one.

    python benchmarks/family.py [--device cpu|cuda] [--only TEXT ...] [--without TEXT ...] [--together N] [--json FILE]

With `--followed` it times the optimizers that follow another package, beside that package.
Each contender runs in a process of its own, with empty caches. A first step includes making the optimizer and
compiling, but no imports. A floor is the time to read the gradients, and to read and write the weights and the state.
"""

import gc
import os
import pkgutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import floor
import torch
from compact import bytes_in
from isolation import Row, exit_if_ours_failed, rows_in_turn
from measuring import hardware, median_ms, save, synchronize
from recipes import argument_parser, chosen, require_native
from torch import Tensor
from workloads import WORKLOADS

from opforge import catalog, ops

CHECKED_TENSORS, CHECKED_STEPS = 9, 2
PACKAGES = {entry.name: entry.replaces for entry in catalog.ENTRIES if entry.replaces}
PACKAGES["AdamWScheduleFree"] = "schedulefree:AdamWScheduleFree"
TWO_PASS_BYTES = {"Prodigy": 48, "StableAdamW": 36}
"""These need a sum before they update. The figures are the fewest bytes that two passes move for an element."""
WITHOUT_FLOOR = ("Muon", "NorMuon", "Adafactor", "TransformersAdafactor", "CAME", "ProdigyPlusScheduleFree")


@dataclass(frozen=True)
class Case:
    optimizer: str
    workload: str
    options: dict[str, Any] = field(default_factory=dict)
    compiles: bool = True
    settings: dict[str, Any] = field(default_factory=dict)
    """Keywords that are no part of the name."""

    @property
    def name(self) -> str:
        return " ".join([self.optimizer, *(f"+ {option}" for option in self.options), self.workload])

    def make(self, library: Any, params: list[Tensor], **options: Any) -> Any:
        """`library` is None for the package that this optimizer follows."""
        cls = getattr(library, self.optimizer) if library else pkgutil.resolve_name(PACKAGES[self.optimizer])
        optimizer = cls(params, **self.settings | self.options | options)
        getattr(optimizer, "train", int)()
        return optimizer

    def tensors(self, device: str) -> list[Tensor]:
        shapes = WORKLOADS[self.workload]
        if self.optimizer.endswith("Muon"):  # the hidden matrices: embeddings come first
            shapes = [shape for shape in shapes[EMBEDDINGS.get(self.workload, 0) :] if len(shape) == 2]
        torch.manual_seed(0)
        params = [torch.randn(shape, device=device).mul_(0.02) for shape in shapes]
        for param in params:
            param.requires_grad_().grad = torch.randn_like(param)
        return params


EMBEDDINGS = {"llama-1b": 1, "gpt2-124m": 2}


def cases(device: str) -> dict[str, Case]:
    large = "llama-1b" if device == "cuda" else "gpt2-124m"
    names = ("Adagrad", "RMSprop", "Adadelta", "Rprop", "NAdam", "RAdam", "Adamax", "ASGD", "Adafactor")
    listed = [Case("SGD", large, {"momentum": 0.9}), *(Case(name, large) for name in names)]
    listed += [Case(name, large, compiles=False) for name in ("AdEMAMix", "AdamWScheduleFree")]
    listed.append(Case("AdamW", large, {"ema_decay": 0.999}, compiles=False))
    workloads = ("llama-1b", "gpt2-124m", "lora-448") if device == "cuda" else ("lora-448",)
    listed += [Case("Adafactor", workload, compiles=False) for workload in ("convs-1x1", "resnet50")]
    listed += [Case("Muon", workload, compiles=workload == "gpt2-124m") for workload in workloads]
    return {case.name: case for case in listed}


def followed_cases(device: str) -> dict[str, Case]:
    large = "llama-1b" if device == "cuda" else "gpt2-124m"
    settings: dict[str, dict[str, Any]] = {
        # From the default d0, the checked steps would move the weights by little more than their rounding.
        # The timed steps repeat one gradient, on which d would overflow if it could grow freely.
        "Prodigy": {"d0": 1e-3, "growth_rate": 1.001},
        "ProdigyPlusScheduleFree": {"d0": 1e-3},
        "CAME": {"lr": 1e-3},
        "TransformersAdafactor": {"lr": 1e-3, "scale_parameter": False, "relative_step": False},
        "StableAdamW": {"lr": 1e-3},
        "RAdamScheduleFree": {"silent_sgd_phase": False},
    }
    names = ("Prodigy", "CAME", "TransformersAdafactor", "ProdigyPlusScheduleFree", "Muon", "NorMuon")
    pairs = [(name, workload) for name in names for workload in ("lora-448", large)]
    pairs += [(name, large) for name in ("Adan", "ADOPT", "StableAdamW", "RAdamScheduleFree")]
    listed = [Case(name, workload, {}, False, settings.get(name, {})) for name, workload in pairs]
    listed.append(Case("Prodigy", large, {"state_dtype": "int8"}, False, settings["Prodigy"]))
    listed += [Case("CAME", "smollm-135m", each, False, settings["CAME"]) for each in ({}, {"state_dtype": "int8"})]
    return {case.name: case for case in listed}


def peers_step(case: Case, params: list[Tensor]) -> Callable[[], object] | None:
    """torch's quickest step that needs no compiler, or that of the package which ours follows."""
    if "state_dtype" in case.options:
        return None
    if "ema_decay" in case.options:
        optimizer, averages = torch.optim.AdamW(params, fused=True), [param.detach().clone() for param in params]
        average = torch.optim.swa_utils.get_ema_multi_avg_fn(case.options["ema_decay"])
        return lambda: (optimizer.step(), average(averages, params, None))
    if case.optimizer not in PACKAGES and not hasattr(torch.optim, case.optimizer):
        return None
    library = None if case.optimizer in PACKAGES else torch.optim
    has_foreach = case.optimizer in ("ADOPT", "Adan") if library is None else case.optimizer != "Muon"
    step: Callable[[], object] = case.make(library, params, **{"foreach": True} if has_foreach else {}).step
    return step


def distance_from_peer(case: Case, step: Callable[[], object], params: list[Tensor], starts: list[Tensor]) -> float:
    """The largest relative difference in a tensor's movement. `step` has been taken once."""
    twins = [start.clone() for start in starts]
    with mock.patch.dict(os.environ, OPFORGE_FALLBACK="always"):
        other = peers_step(case, twins) or case.make(ops, twins).step
        for count in range(CHECKED_STEPS):
            for twin, param in zip(twins, params, strict=True):
                twin.grad = (param.grad.normal_() if count else param.grad).clone()
            other()
            step() if count else None
    pairs = zip(params, twins, starts, strict=True)
    return max(float((param.detach() - twin).norm() / (twin - start).norm()) for param, twin, start in pairs)


def first_step(make: Callable[[], Any], device: str) -> tuple[Any, Row]:
    synchronize(device)
    start = time.perf_counter()
    if (step := make()) is not None:
        step()
    synchronize(device)
    return step, {"first_step_s": round(time.perf_counter() - start, 3)}


def ours(case: Case, device: str, bytes_per_ms: float | None) -> Row:
    params = case.tensors(device)
    starts = [param.detach().clone() for param in params[-CHECKED_TENSORS:]]
    step, row = first_step(lambda: case.make(ops, params).step, device)
    checked, checked_step = params[-CHECKED_TENSORS:], step
    if "Prodigy" in case.optimizer:  # Its d comes from all tensors, so a few can be compared only by themselves.
        checked = [start.clone() for start in starts]
        for twin in checked:
            twin.grad = torch.randn_like(twin)
        (checked_step := case.make(ops, checked).step)()
    row["from_peer"] = distance_from_peer(case, checked_step, checked, starts)
    # Muon multiplies in 16 bits, and 8-bit codes may round apart.
    assert row["from_peer"] < (0.05 if "Muon" in case.optimizer or "state_dtype" in case.options else 1e-3), row
    require_native(step.__self__, device)
    count, state = sum(param.numel() for param in params), bytes_in(list(step.__self__.state.values()))
    row["state_bytes"] = round(state / count, 3)
    moved = count * TWO_PASS_BYTES.get(case.optimizer, 0) or 2 * state + 3 * bytes_in(params)
    if case.optimizer in WITHOUT_FLOOR or "state_dtype" in case.options:
        return row | median_ms({"ms": step}, device)
    steps = {"ms": step} | ({} if bytes_per_ms else {"floor": floor.cpu_loop(moved)})
    return row | median_ms(steps, device) | ({"floor": round(moved / bytes_per_ms, 4)} if bytes_per_ms else {})


def theirs(case: Case, device: str) -> Row:
    step = peers_step(case, case.tensors(device))
    return {} if step is None else median_ms({"ms": step}, device, rounds=3)


def start_cold(cache: str, device: str) -> None:
    for variable in ("OPFORGE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = tempfile.mkdtemp(dir=cache)
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # the driver's own cache would flatter a cold build
    torch.optim.SGD([torch.zeros(1, device=device)])  # a process's first optimizer imports much of torch


def job(measure: Callable[[Case, str], Row], listed: list[Case], device: str, cache: str) -> Iterator[Row]:
    start_cold(cache, device)
    yield {}
    for case in listed:
        row = measure(case, device)
        gc.collect()
        torch.cuda.empty_cache()
        yield row


def compiled_job(case: Case, device: str, cache: str) -> Iterator[Row]:
    """It compiles while it prepares, so that several can do so at once."""
    start_cold(cache, device)
    params = case.tensors(device)
    step, row = first_step(lambda: torch.compile(case.make(torch.optim, params).step), device)
    step()  # some compile again once their state exists
    torch.cuda.empty_cache()
    yield {}
    yield row | median_ms({"ms": step}, device)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--together", type=int, default=1, help="how many steps torch compiles at once, or 0 for none")
    parser.add_argument("--followed", action="store_true", help="time the optimizers that follow another package")
    arguments = parser.parse_args()
    arguments.only = arguments.only or [""]
    device, limit, together = arguments.device, arguments.limit, arguments.together
    known = (followed_cases if arguments.followed else cases)(device)
    listed = [known[name] for name in chosen(known, arguments)]
    print(hardware(device), flush=True)
    measures = {"opforge": partial(ours, bytes_per_ms=floor.gpu_bytes_per_ms() if device == "cuda" else None)}
    torch.cuda.empty_cache()
    rows: list[Row] = []

    def record(row: Row) -> None:
        print(*(f"{key} {value}" for key, value in row.items()), sep=", ", flush=True)
        rows.append(row)
        save(arguments.json, device, rows)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        jobs = {name: partial(job, each, listed, device, cache) for name, each in (measures | {"peer": theirs}).items()}
        for row in rows_in_turn(jobs, [case.name for case in listed], limit):
            record(row)
        compiling = [case for case in listed if case.compiles]
        for start in range(0, len(compiling), together) if together else ():
            jobs = {
                case.name: partial(compiled_job, case, device, cache) for case in compiling[start : start + together]
            }
            for row in rows_in_turn(jobs, ["compiled"], limit, preparation=limit):
                record(row | {"case": row["optimizer"], "optimizer": row["case"]})
    exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
