"""How far 8-bit moments take Adam's update from that of fp32 Adam, when all are fed the same gradients.

    pip install flashoptim bitsandbytes
    python benchmarks/quality.py [--device cpu|cuda] [--only TEXT ...] [--without TEXT ...] [--json FILE]

The error is sqrt(sum (u - u32)^2 / sum u32^2) over the last fifth of the steps. Each optimizer steps fp32 weights that
were zeroed just before, with lr 1 and no decay, so the weights then are -u, and no rounding of weights enters.

Synthetic gradients are size * randn, where size = scale * exp(sigma * randn) is drawn once. The transformer is that of
the examples, trained by torch's Adam. Its tensors under 4,096 elements are left out, since only FlashOptim quantizes
those. The rest are joined into one: their sizes are multiples of every block, so the blocks stay what they were.
"""

import argparse
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from isolation import Row, failure
from measuring import hardware, save
from recipes import RECIPES, argument_parser, chosen, require_native
from torch import Tensor

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import language_model

ADAM: dict[str, Any] = {"lr": 1.0, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
CONTENDERS = {
    "opforge": RECIPES["opforge compact"]._replace(options={"state_dtype": "int8"}),
    "FlashOptim": RECIPES["FlashOptim"]._replace(options={"master_weight_bits": None}),
    "bitsandbytes": RECIPES["bitsandbytes"],
}
SYNTHETIC = {
    "scale 1e-3, sigma 0.5": (1e-3, 0.5, 1.0),
    "scale 1e-6, sigma 0.5": (1e-6, 0.5, 1.0),
    "scale 1e-3, sigma 2": (1e-3, 2.0, 1.0),
    "scale 1e-3, sigma 0.5, ten times smaller after a quarter": (1e-3, 0.5, 0.1),
}
"""The scale, sigma, and a factor on the gradients after the first quarter of the steps."""
ELEMENTS = 2**15


class Follower:
    """An optimizer with a parameter for each case."""

    def __init__(self, make: Any, grads: Tensor) -> None:
        self.params = [torch.zeros_like(grad, requires_grad=True) for grad in grads]
        self.optimizer = make(self.params, **ADAM)

    @torch.no_grad()
    def updates(self, grads: Tensor) -> Tensor:
        for param, grad in zip(self.params, grads, strict=True):
            param.zero_().grad = grad.clone()
        self.optimizer.step()
        return -torch.stack(self.params)


class Comparison:
    """Sums each contender's error. A peer that fails or runs out of time drops out."""

    def __init__(self, cases: Iterable[str], arguments: argparse.Namespace) -> None:
        self.cases, self.arguments, self.step = list(cases), arguments, 0
        self.seconds = dict.fromkeys(chosen(CONTENDERS, arguments), 0.0)
        self.followers: dict[str, Follower] = {}
        self.failures: dict[str, str] = {}
        zeros = torch.zeros(len(self.cases), dtype=torch.float64, device=arguments.device)
        self.total, self.errors = zeros, {name: zeros.clone() for name in self.seconds}

    def updates(self, name: str, make: Any, grads: Tensor) -> Tensor:
        if name not in self.followers:
            self.followers[name] = Follower(make, grads)
        return self.followers[name].updates(grads)

    def feed(self, grads: Tensor) -> None:
        """Takes a row of gradients for each case."""
        self.step += 1
        counts = self.step > self.arguments.steps * 4 // 5
        exact = self.updates("fp32", torch.optim.Adam, grads)
        if counts:
            self.total += exact.double().square().sum(1)
        for name in [name for name in self.seconds if name not in self.failures]:
            recipe, start = CONTENDERS[name], time.perf_counter()
            try:
                updates = self.updates(name, recipe.make, grads)
            except Exception as error:
                if recipe.is_ours:
                    raise
                self.failures[name] = failure(error)
                continue
            if recipe.is_ours and self.step in (1, self.arguments.steps):
                require_native(self.followers[name].optimizer, self.arguments.device)
            if counts:
                self.errors[name] += (updates - exact).double().square().sum(1)
            self.seconds[name] += time.perf_counter() - start
            if self.seconds[name] > self.arguments.limit and not recipe.is_ours:
                self.failures[name] = f"over {self.arguments.limit:g} s"

    def rows(self) -> list[Row]:
        errors = {name: (sums / self.total).sqrt().tolist() for name, sums in self.errors.items()}
        return [
            {"case": case, "error": {name: self.failures.get(name, errors[name][index]) for name in errors}}
            for index, case in enumerate(self.cases)
        ]


def synthetic(arguments: argparse.Namespace) -> list[Row]:
    comparison = Comparison(SYNTHETIC, arguments)
    generator = torch.Generator(arguments.device).manual_seed(0)

    def noise() -> Tensor:
        return torch.randn(len(SYNTHETIC), ELEMENTS, device=arguments.device, generator=generator)

    scale, sigma, later = torch.tensor(list(SYNTHETIC.values()), device=arguments.device).T[..., None]
    size = scale * (sigma * noise()).exp()
    for step in range(arguments.steps):
        comparison.feed((size if step < arguments.steps // 4 else size * later) * noise())
    return comparison.rows()


def transformer(arguments: argparse.Namespace) -> list[Row]:
    comparison = Comparison(["a small transformer's, on text"], arguments)

    def feed(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        grads = [param.grad.flatten() for param in optimizer.param_groups[0]["params"] if param.numel() >= 4096]
        comparison.feed(torch.cat(grads)[None].to(arguments.device))

    def watched_adam(model: torch.nn.Module) -> torch.optim.Optimizer:
        optimizer = torch.optim.Adam(model.parameters(), **ADAM | {"lr": 1e-3})
        optimizer.register_step_pre_hook(feed)
        return optimizer

    language_model.train("transformer", watched_adam, language_model.load_text(), arguments.steps)
    return comparison.rows()


def main() -> None:
    sources = {"synthetic": synthetic, "transformer": transformer}
    parser = argument_parser(__doc__)
    parser.add_argument("--gradients", nargs="+", choices=sources, default=list(sources))
    parser.add_argument("--steps", type=int, default=2500)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    print(hardware(arguments.device), flush=True)
    rows = []
    for source in arguments.gradients:
        for row in sources[source](arguments):
            cells = (f"{name} {e if isinstance(e, str) else format(e, '.4g')}" for name, e in row["error"].items())
            print(f"{row['case']:<58} {', '.join(cells)}", flush=True)
            rows.append(row)
        save(arguments.json, arguments.device, rows)


if __name__ == "__main__":
    main()
