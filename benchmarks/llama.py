"""Whole-step time and peak memory of training a Llama, with each recipe and with the peers.

    pip install transformers flashoptim bitsandbytes torchao
    python benchmarks/llama.py [--size 1b|8b] [--only TEXT ...] [--without TEXT ...] [--json FILE]

A step is forward, backward, clipping at norm 1, AdamW and zero_grad, on sequences of 1,024 random tokens. Ours clip
inside their step, by the running norm if they step in backward. Peers call clip_grad_norm_, unless they release their
gradients early and so cannot. torch has fp32 weights under autocast; the rest have bf16. The 8b model checkpoints its
activations, and with offload it may use only 24 GiB of the GPU.

Each optimizer runs in a process of its own. The peak is that of torch's allocator. Host memory is how much the
process's resident size grew after the model was built.
"""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from isolation import Row, exit_if_ours_failed, rows_in_turn
from measuring import hardware, mean_ms, save
from recipes import RECIPES, Recipe, argument_parser, chosen, require_native
from torch import Tensor
from workloads import LLAMA_1B, LLAMA_8B

from opforge.integrations.transformers import fuse_loss

HYPERPARAMETERS: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
WARM_UP_STEPS = 3
GIB = 2**30
CARD_BYTES = 24 * GIB


class Size(NamedTuple):
    model: dict[str, int]
    length: int
    batches: tuple[int, ...] = (1, 4)
    is_large: bool = False
    """It has a head of its own and checkpoints its activations, and only one copy at a time fits the GPU."""


SIZES = {
    "1b": Size(LLAMA_1B, 1024),
    "8b": Size(LLAMA_8B, 1024, (1,), is_large=True),
    "tiny": Size(LLAMA_1B | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}, 8),
}

Update = Callable[[], object]
"""What follows backward."""


def ours(recipe: Recipe, model: Any, **options: Any) -> Update:
    step: Update = recipe.make(list(model.parameters()), **HYPERPARAMETERS, max_grad_norm=1.0, **options).step
    return step


def clipped(recipe: Recipe, model: Any) -> Update:
    params = list(model.parameters())
    optimizer = recipe.make(params, **HYPERPARAMETERS)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def releasing(recipe: Recipe, model: Any) -> Update:
    from flashoptim import enable_gradient_release

    handle = enable_gradient_release(model, recipe.make(list(model.parameters()), **HYPERPARAMETERS))
    return lambda: handle


def unclipped(recipe: Recipe, model: Any) -> Update:
    step: Update = recipe.make(list(model.parameters()), **HYPERPARAMETERS).step
    return step


ALONE, OFFLOADED = "forward and backward alone", "opforge offload"
IN_BACKWARD = {"step_in_backward": True, "clipping": "running"}
CONTENDERS: dict[str, tuple[Recipe, Callable[..., Update]]] = {
    ALONE: (Recipe("torch", "optim", {}), lambda *_: int),
    "opforge masters": (RECIPES["opforge masters"], ours),
    "opforge compact": (RECIPES["opforge compact"], ours),
    "opforge compact, fuse_loss": (RECIPES["opforge compact"], lambda recipe, model: ours(recipe, fuse_loss(model))),
    "opforge in backward": (RECIPES["opforge compact"], partial(ours, **IN_BACKWARD)),
    OFFLOADED: (RECIPES["opforge compact"], partial(ours, **IN_BACKWARD, offload=True)),
    "torch fused": (RECIPES["torch fused"], clipped),
    "bitsandbytes": (RECIPES["bitsandbytes"], clipped),
    "FlashOptim": (RECIPES["FlashOptim"], clipped),
    "FlashOptim releasing": (RECIPES["FlashOptim"], releasing),
    "torchao offload": (Recipe("torchao.optim", "CPUOffloadOptimizer", {"offload_gradients": True}), unclipped),
}
TOO_LARGE_AT_8B = ["opforge masters", "torch fused"]
"""At 16 bytes a parameter they need 120 GiB."""


def build_model(size: Size, dtype: torch.dtype, device: str) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig  # slow, and only the workers need it

    torch.manual_seed(0)
    config = LlamaConfig(**size.model, tie_word_embeddings=not size.is_large, use_cache=False)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).train()
    if size.is_large:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def backward(model: Any, tokens: Tensor) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=model.dtype == torch.float32):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.detach()


def measure(name: str, model: Any, update: Any, tokens: Tensor, rounds: int, steps: int) -> Row:
    device, params, losses = tokens.device.type, list(model.parameters()), []

    def step() -> None:
        losses.append(backward(model, tokens))
        update()
        for param in params:
            param.grad = None

    mean_ms(step, WARM_UP_STEPS, device)
    if CONTENDERS[name][0].is_ours:
        require_native(update.__self__, device)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    times = [round(mean_ms(step, steps, device), 3) for _ in range(rounds)]
    first, last = losses[0].item(), losses[-1].item()
    assert name == ALONE or last < first, f"the loss did not fall: {first} became {last}"
    peak = round(torch.cuda.max_memory_allocated() / GIB, 3) if device == "cuda" else None
    return {"ms": statistics.median(times), "ms_by_round": times, "peak_gib": peak, "losses": [first, last]}


def job(name: str, size: Size, device: str, rounds: int, steps: int) -> Iterator[Row]:
    recipe, make_update = CONTENDERS[name]
    recipe.load()
    # A first pass loads the GPU's libraries, which all the workers can do at once.
    backward(build_model(SIZES["tiny"], recipe.dtype, device), torch.zeros(1, 8, dtype=torch.long, device=device))
    yield {}
    if size.is_large and name == OFFLOADED:
        torch.cuda.set_per_process_memory_fraction(CARD_BYTES / torch.cuda.mem_get_info()[1])
    model = build_model(size, recipe.dtype, device)
    resident = psutil.Process().memory_info().rss
    update = make_update(recipe, model)
    for batch in size.batches:
        tokens = torch.randint(model.config.vocab_size, (batch, size.length), device=device)
        row = measure(name, model, update, tokens, rounds, steps)
        yield row | {"host_gib": round((psutil.Process().memory_info().rss - resident) / GIB, 2)}


def describe(row: Row) -> str:
    figures = row.get("failure") or (
        f"{row['ms']:7.2f} ms ({min(row['ms_by_round']):.1f} to {max(row['ms_by_round']):.1f})"
        + (f"  peak {row['peak_gib']:.3f} GiB" if row["peak_gib"] else "")
        + f"  host {row['host_gib']:.2f} GiB  loss {row['losses'][0]:.3f} -> {row['losses'][1]:.3f}"
    )
    return f"{row['case']:>5} tokens  {row['optimizer']:<27} {figures}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--size", type=str.lower, choices=SIZES, help="1b on a GPU and tiny on a CPU, unless given")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=4, help="timed in each round")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    device = arguments.device
    size = SIZES[arguments.size or ("1b" if device == "cuda" else "tiny")]
    arguments.without += TOO_LARGE_AT_8B if size.is_large else []
    print(hardware(device), flush=True)
    names = chosen(CONTENDERS, arguments)
    jobs = {name: partial(job, name, size, device, arguments.rounds, arguments.steps) for name in names}
    cases, rows = [f"{batch * size.length:,}" for batch in size.batches], []
    for row in rows_in_turn(jobs, cases, arguments.limit):
        print(describe(row), flush=True)
        rows.append(row)
        save(arguments.json, device, sorted(rows, key=lambda each: cases.index(each["case"])))
    exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
