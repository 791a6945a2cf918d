"""Fine-tunes distilgpt2 on Python's reference manual with fp32 AdamW, compact AdamW and AdamW8bit, and plots it.

A seed sets the order of the batches, the dropout and the optimizer's rounding. The loss is that of held-out text.
Many CPUs multiply bf16 matrices slowly, so on a CPU the passes run in fp32, from a temporary copy of the bf16 weights.
Weights, gradients and state are kept as they are on a GPU.

    pip install transformers accelerate matplotlib
    python examples/compact_finetune.py
"""

import argparse
import gc
from dataclasses import dataclass
from pathlib import Path

import torch
from finetune import manual_in_blocks
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from opforge.ops import AdamW, AdamW8bit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RECIPES = {
    "fp32 AdamW": (torch.float32, AdamW, {}),
    "compact AdamW": (torch.bfloat16, AdamW, {"state_dtype": "int8", "master_bits": 24}),
    "AdamW8bit": (torch.bfloat16, AdamW8bit, {}),
}
EVALUATIONS = 4
MIB = 2**20


@dataclass
class Run:
    losses: dict[int, float]
    """On the held-out text, by step."""
    held: dict[str, int]
    """The bytes of weights, gradients and state."""
    parameters: int
    peak: int | None
    backends: set[str]


def split(blocks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Training and held-out blocks. The manual repeats whole sections, so held-out blocks must not recur in it."""
    phrases = blocks.flatten().unfold(0, 16, 1)
    _, kinds, counts = phrases.unique(dim=0, return_inverse=True, return_counts=True)
    repeated = (counts[kinds] > 1).nonzero().flatten() // blocks.shape[1]
    indices = torch.arange(len(blocks))
    unique = indices[~torch.isin(indices, repeated)]
    chosen = unique[torch.linspace(0, len(unique) - 1, count).long()]
    return blocks[~torch.isin(indices, chosen)], blocks[chosen]


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    weights = {name: param.float() if DEVICE == "cpu" else param for name, param in model.named_parameters()}
    logits = torch.func.functional_call(model, weights, tokens[:, :-1], {"use_cache": False}).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


@torch.no_grad()
def evaluate(model: nn.Module, tokens: Tensor) -> float:
    return loss_of(model.eval(), tokens).item()


def train(recipe: str, seed: int, text: Tensor, held_out: Tensor, options: argparse.Namespace, progress: tqdm) -> Run:
    gc.collect()  # the last run must not count towards this one's peak
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    dtype, cls, storage = RECIPES[recipe]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(DEVICE)
    params = list(model.parameters())
    optimizer = cls(params, lr=options.lr, weight_decay=0.1, max_grad_norm=1.0, seed=seed, **storage)
    torch.manual_seed(seed)
    batches = torch.randint(len(text), (options.steps, options.batch))
    evaluated = {round(options.steps * (index + 1) / EVALUATIONS) for index in range(EVALUATIONS)}
    losses = {0: evaluate(model, held_out)}
    progress.set_description(f"{recipe}, seed {seed}")
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        loss_of(model.train(), text[batch]).backward()
        optimizer.step()
        if step in evaluated:
            losses[step] = evaluate(model, held_out)
            progress.set_postfix(loss=f"{losses[step]:.3f}", refresh=False)
        progress.update()
    state = [value for entry in optimizer.state.values() for value in entry.values() if isinstance(value, Tensor)]
    parts = {"weights": params, "gradients": [param.grad for param in params], "optimizer state": state}
    held = {part: sum(tensor.nbytes for tensor in tensors) for part, tensors in parts.items()}
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None
    return Run(losses, held, sum(param.numel() for param in params), peak, optimizer.backends)


def curves(runs: list[Run]) -> Tensor:
    return torch.tensor([list(run.losses.values()) for run in runs])


def memory(run: Run) -> str:
    return f"{sum(run.held.values()) / run.parameters:.2f} bytes a parameter"


def plot(results: dict[str, list[Run]], options: argparse.Namespace) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{options.model} on Python's reference manual, {options.batch} x {options.length} tokens a step")
    left, right = figure.subplots(1, 2)
    for (recipe, runs), style in zip(results.items(), ("-", "--", ":"), strict=True):
        steps, losses = list(runs[0].losses), curves(runs)
        (line,) = left.plot(steps, losses.mean(0), style, label=recipe, linewidth=2)
        left.fill_between(steps, losses.amin(0), losses.amax(0), color=line.get_color(), alpha=0.15, linewidth=0)
    left.set(xlabel="step", ylabel=f"held-out loss (mean and range of {options.seeds} seeds)")
    left.legend()

    firsts, bottom = [runs[0] for runs in results.values()], torch.zeros(len(results))
    for part, colour in zip(firsts[0].held, ("#495057", "#adb5bd", "#d9480f"), strict=True):
        heights = torch.tensor([run.held[part] / MIB for run in firsts])
        bars = right.bar(list(results), heights, bottom=bottom, label=part, color=colour)
        bottom = bottom + heights
    right.bar_label(bars, list(map(memory, firsts)), padding=2, fontsize=7)
    if DEVICE == "cuda":
        right.plot(list(results), [run.peak / MIB for run in firsts], "kv", label="peak, with activations")
    right.set(ylabel="MiB")
    right.margins(y=0.1)
    right.legend()
    figure.savefig(options.plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in each sequence")
    parser.add_argument("--held-out", type=int, default=8, help="sequences to evaluate on")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--plot", type=Path, default=Path("compact-finetune.png"))
    options = parser.parse_args()
    if min(options.steps, options.seeds, options.batch, options.held_out, options.length - 1) < 1:
        parser.error("--steps, --seeds, --batch and --held-out must be at least 1, and --length at least 2")

    disable_progress_bar()
    blocks = torch.stack([block["input_ids"] for block in manual_in_blocks(options.model, options.length)])
    text, held_out = (part.to(DEVICE) for part in split(blocks, options.held_out))
    results = {}
    with tqdm(total=len(RECIPES) * options.seeds * options.steps, leave=False, disable=None) as progress:
        for recipe in RECIPES:
            runs = results[recipe] = [train(recipe, s, text, held_out, options, progress) for s in range(options.seeds)]
            first, last = curves(runs)[:, [0, -1]].T
            progress.write(
                f"{recipe}: held-out loss {first.mean():.3f} -> {last.mean():.3f} ({last.min():.3f} to "
                f"{last.max():.3f}), {memory(runs[0])}, backend {', '.join(runs[0].backends)}"
            )
    plot(results, options)


if __name__ == "__main__":
    main()
