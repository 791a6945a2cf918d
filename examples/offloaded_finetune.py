"""Fully fine-tunes a Hugging Face language model that is larger than the GPU, in an ordinary loop.

The model's weights and gradients and the optimizer's state live in the host's memory, at 7 bytes a parameter.
Gradients accumulate, clipping is exact, and a run that is started again with the same --save goes on where it stopped.

    pip install transformers
    python examples/offloaded_finetune.py --model meta-llama/Meta-Llama-3-8B --text my_corpus.txt --save tuned \\
        --length 4096 --batch 4 --accumulate 4 --gpu-blocks 6
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import psutil
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from opforge.integrations.transformers import fuse_loss
from opforge.memory import offload
from opforge.ops import AdamW

GIB = 2**30


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on; Python's reference manual by default")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model, and for checkpoints to resume from")
    parser.add_argument("--save-every", type=int, default=500, help="steps between checkpoints")
    parser.add_argument("--steps", type=int, default=100, help="in all, with those of the run that is resumed")
    parser.add_argument("--batch", type=int, default=1, help="sequences in each batch")
    parser.add_argument("--accumulate", type=int, default=1, help="batches in each step")
    parser.add_argument("--length", type=int, default=1024, help="tokens in each sequence")
    parser.add_argument("--gpu-blocks", type=int, default=0, help="layers that stay on the GPU")
    parser.add_argument("--lr", type=float, default=2e-5)
    options = parser.parse_args()
    if min(options.steps, options.save_every, options.batch, options.accumulate, options.length - 1) < 1:
        parser.error("--steps, --save-every, --batch and --accumulate must be at least 1, and --length at least 2")
    if options.save and options.save.is_file():
        parser.error(f"--save needs a folder, but {options.save} is a file")
    try:
        options.text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"--text must be a file saved as UTF-8: {error}")
    return options


def save_checkpoint(path: Path, **contents: Any) -> None:
    """The last checkpoint stays until the new one is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(contents, unfinished := path.with_suffix(".unfinished"))
    unfinished.replace(path)


def resume(path: Path, name: str, model: torch.nn.Module, optimizer: AdamW) -> int:
    """Returns the number of steps that are done. The file is mapped, so that it takes no memory of its own."""
    saved = torch.load(path, map_location="cpu", mmap=True)
    if saved["name"] != name:
        raise SystemExit(f"{path} is of {saved['name']}, not of {name}. Give --save another folder.")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    print(f"resuming from step {saved['steps']} in {path}")
    return saved["steps"]


def main() -> None:
    options = read_options()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text, return_tensors="pt", verbose=False).input_ids[0]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).train()
    length = min(options.length, len(tokens), getattr(model.config, "max_position_embeddings", options.length))
    if length < 2:
        raise SystemExit("the text has fewer than 2 tokens, so there is nothing to predict")
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = offload(fuse_loss(model), gpu_blocks=options.gpu_blocks)
    optimizer = AdamW(model.parameters(), lr=options.lr, state_dtype="int8", master_bits=24, max_grad_norm=1.0)
    checkpoint = options.save and options.save / "checkpoint.pt"
    done = resume(checkpoint, options.model, model, optimizer) if checkpoint and checkpoint.exists() else 0
    if done >= options.steps:
        print(f"it has had {done} steps already. Raise --steps to train on.")

    sequences, losses, start = tokens.unfold(0, length, 1), [], time.perf_counter()
    for step in (progress := trange(done, options.steps, unit="step")):
        torch.manual_seed(step)  # A resumed run then draws the same batches and dropout.
        batches, total = sequences[torch.randint(len(sequences), (options.accumulate, options.batch))], 0
        for batch in batches.to(model.device):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss / options.accumulate
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(total))
        rate = len(losses) * batches.numel() / (time.perf_counter() - start)
        progress.set_postfix_str(f"loss {losses[-1]:.3f}, {rate:,.0f} tokens/s")
        if checkpoint and ((step + 1) % options.save_every == 0 or step + 1 == options.steps):
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save_checkpoint(checkpoint, name=options.model, steps=step + 1, **states)

    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
    if losses:
        peak = f", GPU peak {torch.cuda.max_memory_allocated() / GIB:.2f} GiB" if model.device.type == "cuda" else ""
        host, backends = psutil.Process().memory_info().rss / GIB, ", ".join(sorted(optimizer.backends))
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} on {backends}{peak}, host {host:.2f} GiB")


if __name__ == "__main__":
    main()
