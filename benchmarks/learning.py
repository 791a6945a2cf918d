"""How much of fp32's learning each recipe keeps on a bf16 model, beside the peers.

    pip install transformers accelerate flashoptim bitsandbytes
    python benchmarks/learning.py [--only TEXT ...] [--without TEXT ...] [--jobs N] [--json FILE]

"fine-tune" trains a pretrained model for a few dozen small steps, where an update is far below one unit of a bf16
weight. "from scratch" trains the demo's transformer for thousands, where rounding noise could add up. Both use the
language reference that ships with Python. The held-out loss is computed in fp32, from the weights that the model holds.
"""

import itertools
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from isolation import Row, exit_if_ours_failed, failure
from measuring import save
from recipes import RECIPES, Recipe, argument_parser, chosen, require_native
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import language_model

REFERENCE = "torch fused, fp32"
_COMPACT = RECIPES["opforge compact"].options
_IN_BACKWARD = _COMPACT | {"step_in_backward": True, "clipping": "running"}
CONTENDERS = {
    REFERENCE: RECIPES["torch fused"],
    "opforge default": Recipe("opforge.ops", "AdamW", {}),
    **{name: RECIPES[name] for name in ("opforge masters", "opforge compact", "opforge AdamW8bit")},
    "opforge in backward": Recipe("opforge.ops", "AdamW", _IN_BACKWARD),
    "opforge offload": Recipe("opforge.ops", "AdamW", _IN_BACKWARD | {"offload": True}),
    "opforge, rounding to nearest": Recipe("opforge.ops", "AdamW", {"stochastic_rounding": False}),
    "torch fused": Recipe("torch.optim", "AdamW", {"fused": True}),
    **{name: RECIPES[name] for name in ("bitsandbytes", "FlashOptim")},
}
LENGTH, HELD_OUT, EVALUATIONS = 64, 64, 8


def fine_tuning(name: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The model in fp32, and the sequences to train and to evaluate on."""
    from compact_finetune import split
    from finetune import manual_in_blocks
    from transformers import AutoModelForCausalLM

    blocks = torch.stack([block["input_ids"] for block in manual_in_blocks(name, LENGTH + 1)])
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), *split(blocks, HELD_OUT)


def from_scratch() -> tuple[nn.Module, Tensor, Tensor]:
    text = language_model.load_text().long()
    training, held_out = text.split(len(text) * 19 // 20 + 1)
    return language_model.Transformer(), training.unfold(0, LENGTH + 1, 1), held_out.unfold(0, LENGTH + 1, LENGTH)


def loss_of(model: nn.Module, tokens: Tensor, in_fp32: bool) -> Tensor:
    weights = {name: param.float() if in_fp32 else param for name, param in model.named_parameters()}
    output = torch.func.functional_call(model, weights, tokens[:, :-1])
    return nn.functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1).float(), tokens[:, 1:].flatten())


def held_out_losses(case: dict[str, Any], recipe: Recipe, device: str, seed: int) -> list[float]:
    """Before the first step, and at even intervals. A seed sets new weights, the batches and our rounding."""
    torch.manual_seed(seed)
    model, text, held_out = case["make"]()
    batches = text[torch.randint(len(text), (case["steps"], case["batch"]))].to(device)
    for param in model.to(device).parameters():
        param.data = param.data.to(recipe.dtype)
    params = list(model.parameters())
    own = {"max_grad_norm": 1.0, "seed": seed} if recipe.is_ours else {}
    optimizer = recipe.make(params, lr=case["lr"], weight_decay=0.01, **own)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, case["last_share_of_lr"], case["steps"])
    evaluate = torch.no_grad()(lambda: loss_of(model, held_out.to(device), in_fp32=True).item())
    losses = [evaluate()]
    for step, batch in enumerate(batches, 1):
        loss_of(model, batch, in_fp32=device == "cpu").backward()  # Many CPUs multiply bf16 matrices slowly.
        if not recipe.is_ours:
            nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step * EVALUATIONS % len(batches) < EVALUATIONS:
            losses.append(evaluate())
    if recipe.is_ours:
        require_native(optimizer, device)
    return [round(loss, 5) for loss in losses]


def describe(row: Row, reference: Row) -> str:
    if "failure" in row:
        return f"{row['case']:<13} {row['optimizer']:<29} {row['failure']}"
    last = [each[-1] for each in row["losses"]]
    gains = [statistics.mean(each[0] - each[-1] for each in one["losses"]) for one in (row, reference)]
    share = f"{gains[0] / gains[1]:6.1%} of the gain of {reference['optimizer']}"
    loss = f"{statistics.mean(last):.4f} ({min(last):.4f} to {max(last):.4f})"
    return f"{row['case']:<13} {row['optimizer']:<29} {loss} {share}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, nargs=2, default=[40, 2000], help="of each case; 0 leaves it out")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once, since nothing here is timed")
    arguments = parser.parse_args()
    cases = {
        "fine-tune": {"make": partial(fine_tuning, arguments.model), "batch": 1, "lr": 1e-5, "last_share_of_lr": 1.0},
        "from scratch": {"make": from_scratch, "batch": language_model.BATCH, "lr": 2e-3, "last_share_of_lr": 0.01},
    }
    cases = {name: case | {"steps": n} for (name, case), n in zip(cases.items(), arguments.steps, strict=True) if n}
    names, rows = dict.fromkeys([REFERENCE, *chosen(CONTENDERS, arguments)]), []
    threads = max(1, torch.get_num_threads() // arguments.jobs)
    with ProcessPoolExecutor(
        arguments.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, [threads]
    ) as pool:
        runs = {
            (case, name): [
                pool.submit(held_out_losses, cases[case], CONTENDERS[name], arguments.device, seed)
                for seed in range(arguments.seeds)
            ]
            for case, name in itertools.product(cases, names)
        }
        for (case, name), futures in runs.items():
            try:
                outcome: Row = {"losses": [each.result() for each in futures]}
            except Exception as error:
                outcome = {"failure": failure(error)}
            rows.append({"case": case, "optimizer": name, "steps": cases[case]["steps"]} | outcome)
            print(describe(rows[-1], next(row for row in rows if row["case"] == case)), flush=True)
            save(arguments.json, arguments.device, rows)
    exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
