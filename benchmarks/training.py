"""Whole-step time and peak memory of GPT-2 124M training and of a LoRA fine-tune, beside torch's fused AdamW.

A step is forward, backward, clipping at norm 1, AdamW and zero_grad. Weights and tokens are random, which
changes no timing. Both optimizers are built afresh for each round and take turns on one model.
With `--optimizer Prodigy` it times a LoRA fine-tune of GPT-2 774M beside prodigyopt.

    pip install transformers peft prodigyopt
    python benchmarks/training.py [--optimizer AdamW|Prodigy] [--json FILE]
"""

import argparse
import gc
import importlib
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measuring import hardware, mean_ms, save
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

from opforge import ops

WARM_UP_STEPS = 2


class Pairing(NamedTuple):
    """One of our optimizers, and the peer's class of the same name."""

    name: str
    hyperparameters: dict[str, Any]
    peer: str
    peers_module: str
    peers_options: dict[str, Any]


PAIRINGS = {
    each.name: each
    for each in (
        Pairing("AdamW", {"lr": 1e-4, "betas": (0.9, 0.95)}, "torch fused", "torch.optim", {"fused": True}),
        # From the default d0, so few steps would not lower the loss by more than its rounding.
        Pairing("Prodigy", {"d0": 1e-4}, "prodigyopt", "prodigyopt", {}),
    )
}


class Workload(NamedTuple):
    name: str
    batch: int
    length: int
    lora: bool = False
    bf16_masters: bool = False
    """Adds a third contender: bf16 weights with fp32 masters, in place of autocast."""


class Size(NamedTuple):
    model: dict[str, int]
    workloads: list[Workload]


_TINY = Size(
    {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0},
    [Workload("tiny GPT-2", 2, 16, bf16_masters=True), Workload("tiny GPT-2, LoRA", 2, 16, lora=True)],
)
SIZES = {
    ("AdamW", "tiny"): _TINY,
    ("Prodigy", "tiny"): _TINY._replace(workloads=_TINY.workloads[1:]),
    ("Prodigy", "full"): Size(
        {"n_layer": 36, "n_head": 20, "n_embd": 1280}, [Workload("GPT-2 774M, LoRA", 4, 1024, lora=True)]
    ),
    ("AdamW", "full"): Size(
        {},
        [
            Workload("GPT-2 124M", 16, 1024, bf16_masters=True),
            Workload("GPT-2 124M", 4, 1024, bf16_masters=True),
            Workload("GPT-2 124M, LoRA", 4, 1024, lora=True),
        ],
    ),
}


def build_model(size: Size, workload: Workload, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    config = GPT2Config(**size.model, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    with device:
        model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    if workload.lora:
        targets = ["c_attn", "c_proj", "c_fc"]
        model = get_peft_model(model, LoraConfig(r=16, target_modules=targets, fan_in_fan_out=True))
    return model.to(device).train()


def run_round(
    pairing: Pairing, contender: str, model: Any, weights: dict[str, Any], tokens: torch.Tensor, steps: int
) -> dict[str, Any]:
    device, masters = tokens.device, contender == "opforge, bf16 + masters"
    model.to(torch.bfloat16 if masters else torch.float32).load_state_dict(weights, strict=False)
    params = [param for param in model.parameters() if param.requires_grad]
    is_ours = contender != pairing.peer
    library = ops if is_ours else importlib.import_module(pairing.peers_module)
    options = {"max_grad_norm": 1.0, "master_weights": masters} if is_ours else pairing.peers_options
    optimizer = getattr(library, pairing.name)(params, weight_decay=0.1, **pairing.hyperparameters, **options)
    losses = []

    def backward() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=not masters):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        losses.append(loss.detach())

    def update() -> None:
        if not is_ours:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    def step() -> None:
        backward()
        update()
        optimizer.zero_grad()

    mean_ms(step, WARM_UP_STEPS, device.type)
    gc.collect()  # the last round's optimizer must not count towards this one's peak
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    result = {"step_ms": mean_ms(step, steps, device.type), "loss": losses[-1].item()}
    result["peak_mib"] = torch.cuda.max_memory_allocated() / 2**20 if device.type == "cuda" else None
    backward()
    result["update_ms"] = mean_ms(update, steps, device.type)
    optimizer.zero_grad()
    if is_ours and (optimizer.backends != {device.type} or optimizer.skipped_steps):
        raise SystemExit(f"opforge ran on {optimizer.backends} and skipped {optimizer.skipped_steps} steps")
    if not result["loss"] < losses[0].item():
        raise SystemExit(f"{contender} did not lower the loss: {losses[0].item()} became {result['loss']}")
    return result


def measure(
    pairing: Pairing, size: Size, workload: Workload, device: torch.device, rounds: int, steps: int
) -> list[dict[str, Any]]:
    model = build_model(size, workload, device)
    weights = {name: it.detach().to("cpu", copy=True) for name, it in model.named_parameters() if it.requires_grad}
    tokens = torch.randint(model.config.vocab_size, (workload.batch, workload.length), device=device)
    contenders = [pairing.peer, "opforge", *["opforge, bf16 + masters"] * workload.bf16_masters]
    samples: dict[str, list[dict[str, Any]]] = {contender: [] for contender in contenders}
    for turn in range(rounds):
        for contender in reversed(contenders) if turn % 2 else contenders:
            samples[contender].append(run_round(pairing, contender, model, weights, tokens, steps))
    return [
        {
            "workload": f"{workload.name}, {workload.batch} x {workload.length}",
            "optimizer": contender,
            **{key: runs[0][key] and statistics.median(run[key] for run in runs) for key in runs[0]},
            "step_ms_by_round": [run["step_ms"] for run in runs],
        }
        for contender, runs in samples.items()
    ]


def print_rows(rows: list[dict[str, Any]]) -> None:
    print(f"\n{rows[0]['workload']:28}{'step ms':>8}{'range':>15}{'speedup':>9}{'update ms':>11}{'peak MiB':>10}  loss")
    for row in rows:
        spread = f"{min(row['step_ms_by_round']):.1f}-{max(row['step_ms_by_round']):.1f}"
        peak = "-" if row["peak_mib"] is None else f"{row['peak_mib']:.0f}"
        print(
            f"  {row['optimizer']:26}{row['step_ms']:8.2f}{spread:>15}{rows[0]['step_ms'] / row['step_ms']:9.3f}"
            f"{row['update_ms']:11.2f}{peak:>10}  {row['loss']:.4f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--optimizer", choices=PAIRINGS, default="AdamW")
    parser.add_argument("--size", choices=["full", "tiny"], help="full on a GPU and tiny on a CPU, unless given")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=8, help="timed in each round")
    parser.add_argument("--json", type=Path, metavar="FILE", help="saves the results, with the hardware")
    options = parser.parse_args()
    if min(options.rounds, options.steps) < 1:
        parser.error("--rounds and --steps must be at least 1")
    device = torch.device(options.device)
    size = SIZES[options.optimizer, options.size or ("full" if device.type == "cuda" else "tiny")]

    print(hardware(device.type))
    print(f"Medians of {options.rounds} rounds of {options.steps} steps. 'update' is clipping and the step alone.")
    results = []
    for workload in size.workloads:
        rows = measure(PAIRINGS[options.optimizer], size, workload, device, options.rounds, options.steps)
        print_rows(rows)
        results += rows
        save(options.json, device.type, results)


if __name__ == "__main__":
    main()
