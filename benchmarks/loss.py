"""Time, memory and error of the head's loss, forward and backward, beside the floor and the peers.

    pip install liger-kernel cut-cross-entropy
    python benchmarks/loss.py [--device cpu|cuda] [--only TEXT ...] [--without TEXT ...] [--json FILE]

The floor is the three matrix products alone, on up to 8,192 rows at once, with the vocabulary padded to a multiple of
64. Memory is the allocator's peak beyond the inputs, and so includes the two gradients. The errors are those of the
input's and of the weight's gradient, as a share of the norm of those in the next wider dtype. A GPU computes in bf16,
and a CPU in fp32.
"""

import gc
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from isolation import Row, failure
from measuring import hardware, mean_ms, save
from recipes import argument_parser, chosen
from torch import Tensor
from torch.nn import functional

from opforge.op_builder import LinearCrossEntropyBuilder
from opforge.ops import linear_cross_entropy

GIB = 2**30
ROWS_AT_ONCE = 8192
ROUND_MS = 120
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Case(NamedTuple):
    tokens: int
    width: int
    vocabulary: int
    ignored: float = 0.0
    softcap: float | None = None

    def __str__(self) -> str:
        notes = [f", {self.ignored:.0%} ignored"] * bool(self.ignored) + [", capped"] * bool(self.softcap)
        return f"{self.tokens:,} x {self.width:,} x {self.vocabulary:,}{''.join(notes)}"


CASES = {
    "cuda": [
        *(Case(8192, 4096, 128_256), Case(8192, 2048, 128_256), Case(8192, 1024, 151_936)),
        *(Case(8192, 2048, 128_256, ignored=0.5), Case(8192, 4096, 32_000), Case(8192, 768, 50_257)),
        *(Case(8192, 2560, 262_144), Case(8192, 2304, 256_000, softcap=30.0)),
        *(Case(512, 2048, 128_256), Case(65_536, 2048, 128_256)),
    ],
    "cpu": [Case(64, 576, 49_152), Case(1024, 256, 32_000), Case(4096, 64, 50_257)],
}


def plain(hidden: Tensor, weight: Tensor, target: Tensor, softcap: float | None, reduction: str = "mean") -> Tensor:
    logits = functional.linear(hidden, weight)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    return functional.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)), target, reduction=reduction
    )


def liger(case: Case) -> Loss:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return partial(liger_fused_linear_cross_entropy, softcap=case.softcap)


def cut_cross_entropy(case: Case) -> Loss:
    from cut_cross_entropy import linear_cross_entropy as theirs

    return partial(theirs, softcap=case.softcap)


def torch_chunked(case: Case) -> Loss | None:
    if case.softcap or not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        return None
    return partial(functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())


def compiled(case: Case) -> Loss:
    torch.compiler.reset()
    return torch.compile(partial(plain, softcap=case.softcap), dynamic=False)


CONTENDERS: dict[str, Callable[[Case], Loss | None]] = {
    "opforge": lambda case: partial(linear_cross_entropy, softcap=case.softcap),
    "plain": lambda case: partial(plain, softcap=case.softcap),
    "torch.compile": compiled,
    "torch chunked": torch_chunked,
    "Liger": liger,
    "cut-cross-entropy": cut_cross_entropy,
}


def make_inputs(case: Case, device: str) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    like: dict[str, Any] = {"device": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}
    hidden, weight = (
        torch.randn(case.tokens, case.width, **like),
        0.02 * torch.randn(case.vocabulary, case.width, **like),
    )
    target = torch.randint(case.vocabulary, (case.tokens,), device=device)
    target[torch.randperm(case.tokens)[: round(case.ignored * case.tokens)]] = -100
    return hidden.requires_grad_(), weight.requires_grad_(), target


def precise_gradients(case: Case, hidden: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    dtype = torch.float32 if hidden.is_cuda else torch.float64
    wide = [each.detach().to(dtype).requires_grad_() for each in (hidden, weight)]
    for start in range(0, case.tokens, 2048):
        rows = slice(start, start + 2048)
        (plain(wide[0][rows], wide[1], target[rows], case.softcap, "sum") / (target >= 0).sum()).backward()
    return [each.grad for each in wide]


def floor_of(hidden: Tensor, weight: Tensor) -> Callable[[], object]:
    weight = functional.pad(weight.detach(), (0, 0, 0, -len(weight) % 64))  # An odd size would slow the products.

    @torch.no_grad()
    def products() -> None:
        for rows in hidden.split(ROWS_AT_ONCE):
            logits = rows @ weight.T
            _ = logits @ weight, logits.T @ rows

    return products


def gradients_of(loss: Loss, hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss(hidden, weight, target), [hidden, weight])


def inspect(step: Callable[[], tuple[Tensor, ...]], expected: list[Tensor], device: str) -> Row:
    step()
    row: Row = {}
    if device == "cuda":
        gc.collect()  # A peer's garbage would otherwise be freed during the step, and hide as much of its memory.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    gradients = step()
    if device == "cuda":
        row["gib"] = round((torch.cuda.max_memory_allocated() - before) / GIB, 3)
    errors = ((own - right).norm() / right.norm() for own, right in zip(gradients, expected, strict=True))
    return row | {"errors": [float(f"{float(error):.3g}") for error in errors]}


def measure(case: Case, names: list[str], device: str, rounds: int) -> list[Row]:
    inputs = make_inputs(case, device)
    expected, steps, rows = precise_gradients(case, *inputs), {"floor": floor_of(*inputs[:2])}, {"floor": {}}
    for name in names:
        try:
            if (loss := CONTENDERS[name](case)) is not None:
                step = partial(gradients_of, loss, *inputs)
                rows[name], steps[name] = inspect(step, expected, device), step
        except torch.OutOfMemoryError:
            rows[name] = {"failure": "out of memory"}
        except Exception as error:
            rows[name] = {"failure": failure(error)}
    if "opforge" in names:
        assert max(rows["opforge"]["errors"]) < 0.005 and LinearCrossEntropyBuilder().load().backend(device) == device
    counts = {name: max(1, round(ROUND_MS / mean_ms(step, 1, device))) for name, step in steps.items()}
    samples = [{name: mean_ms(step, counts[name], device) for name, step in steps.items()} for _ in range(rounds)]
    times = {name: {"ms": round(statistics.median(each[name] for each in samples), 3)} for name in steps}
    return [{"case": str(case), "route": name} | times.get(name, {}) | row for name, row in rows.items()]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.only = arguments.only or (["opforge", "plain", "torch"] if arguments.device == "cpu" else None)
    print(hardware(arguments.device), flush=True)
    rows: list[Row] = []
    for case in CASES[arguments.device]:
        rows += (own := measure(case, chosen(CONTENDERS, arguments), arguments.device, arguments.rounds))
        for row in own:
            over = f"{row['ms'] / own[0]['ms']:.3f}x" if "ms" in row else ""
            print(*row.values(), over, sep="  ", flush=True)
        save(arguments.json, arguments.device, rows)


if __name__ == "__main__":
    main()
