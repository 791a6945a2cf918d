"""Whole-step time and peak memory of training llama-1b, with compact state and with its peers.

    pip install transformers flashoptim bitsandbytes
    python benchmarks/llama.py [--device cpu|cuda] [--only TEXT ...] [--without TEXT ...] [--json FILE]

A step is forward, backward, clipping at norm 1, AdamW and zero_grad, on sequences of 1,024 random tokens. Ours clip
inside their step, and the others call clip_grad_norm_. torch has fp32 weights under autocast; the rest have bf16.
Each optimizer runs in a process of its own. The peak is that of torch's allocator.
"""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from isolation import Row, exit_if_ours_failed, rows_in_turn
from measuring import hardware, mean_ms, save
from recipes import RECIPES, Recipe, argument_parser, chosen, require_native
from torch import Tensor
from workloads import LLAMA_1B

ALONE = "forward and backward alone"
CONTENDERS = [ALONE, "opforge compact", "opforge masters", "torch fused", "FlashOptim", "bitsandbytes"]
HYPERPARAMETERS: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
WARM_UP_STEPS = 3


class Size(NamedTuple):
    model: dict[str, int]
    length: int
    batches: tuple[int, ...] = (1, 4)


SIZES = {
    "full": Size(LLAMA_1B, 1024),
    "tiny": Size(LLAMA_1B | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}, 8),
}


def build_model(size: Size, dtype: torch.dtype, device: str) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig  # slow, and only the workers need it

    torch.manual_seed(0)
    config = LlamaConfig(**size.model, tie_word_embeddings=True, use_cache=False)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def backward(model: Any, tokens: Tensor) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=model.dtype == torch.float32):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.detach()


def measure(model: Any, recipe: Recipe | None, optimizer: Any, tokens: Tensor, rounds: int, steps: int) -> Row:
    device, params, losses = tokens.device.type, list(model.parameters()), []

    def step() -> None:
        losses.append(backward(model, tokens))
        if recipe is not None:
            if not recipe.is_ours:
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
        for param in params:
            param.grad = None

    mean_ms(step, WARM_UP_STEPS, device)
    if recipe is not None and recipe.is_ours:
        require_native(optimizer, device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = [round(mean_ms(step, steps, device), 3) for _ in range(rounds)]
    first, last = losses[0].item(), losses[-1].item()
    assert recipe is None or last < first, f"the loss did not fall: {first} became {last}"
    peak = round(torch.cuda.max_memory_allocated() / 2**30, 3) if device == "cuda" else None
    return {"ms": statistics.median(times), "ms_by_round": times, "peak_gib": peak, "losses": [first, last]}


def job(name: str, size: Size, device: str, rounds: int, steps: int) -> Iterator[Row]:
    recipe, optimizer = RECIPES.get(name), None
    model = build_model(size, recipe.dtype if recipe else torch.bfloat16, device)
    if recipe is not None:
        clipping = {"max_grad_norm": 1.0} if recipe.is_ours else {}
        optimizer = recipe.make(list(model.parameters()), **HYPERPARAMETERS, **clipping)
    # The first pass loads the GPU's libraries, which all the workers can do at once.
    backward(model, torch.zeros(1, 8, dtype=torch.long, device=device))
    model.zero_grad()
    torch.cuda.empty_cache()
    yield {}
    for batch in size.batches:
        tokens = torch.randint(model.config.vocab_size, (batch, size.length), device=device)
        yield measure(model, recipe, optimizer, tokens, rounds, steps)


def describe(row: Row) -> str:
    figures = row.get("failure") or (
        f"{row['ms']:7.2f} ms ({min(row['ms_by_round']):.1f} to {max(row['ms_by_round']):.1f})"
        + (f"  peak {row['peak_gib']:.3f} GiB" if row["peak_gib"] else "")
        + f"  loss {row['losses'][0]:.3f} -> {row['losses'][1]:.3f}"
    )
    return f"{row['case']:>5} tokens  {row['optimizer']:<27} {figures}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--size", choices=SIZES, help="full on a GPU and tiny on a CPU, unless given")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="timed in each round")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    device, names = arguments.device, chosen(CONTENDERS, arguments)
    size = SIZES[arguments.size or ("full" if device == "cuda" else "tiny")]
    print(hardware(device), flush=True)
    jobs = {name: partial(job, name, size, device, arguments.rounds, arguments.steps) for name in names}
    cases, rows = [f"{batch * size.length:,}" for batch in size.batches], []
    for row in rows_in_turn(jobs, cases, arguments.limit):
        print(describe(row), flush=True)
        rows.append(row)
        save(arguments.json, device, sorted(rows, key=lambda each: cases.index(each["case"])))
    exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
