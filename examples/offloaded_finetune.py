"""Fully fine-tunes a Hugging Face language model with little more on the GPU than its bf16 weights.

The recipe is compact AdamW that steps during backward and keeps its state in the host's memory. A model of 8 billion
parameters then fits a 24 GiB card. `opforge memory 8B` says what the host needs.

    pip install transformers accelerate
    python examples/offloaded_finetune.py --model meta-llama/Meta-Llama-3-8B --text my_corpus.txt --save tuned
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from opforge.ops import AdamW

GIB = 2**30


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on; Python's reference manual by default")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=1024, help="tokens in each sequence")
    parser.add_argument("--lr", type=float, default=2e-5)
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if options.save and options.save.is_file():
        parser.error(f"--save needs a folder, but {options.save} is a file")
    try:
        options.text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"--text must be a file saved as UTF-8: {error}")
    return options


def main() -> None:
    options, device = read_options(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text, return_tensors="pt", verbose=False).input_ids[0]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16, device_map=device).train()
    length = min(options.length, len(tokens), getattr(model.config, "max_position_embeddings", options.length))
    if length < 2:
        raise SystemExit("the text has fewer than 2 tokens, so there is nothing to predict")
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = AdamW(
        model.parameters(),
        lr=options.lr,
        state_dtype="int8",
        master_bits=24,
        step_in_backward=True,
        offload=True,
        max_grad_norm=1.0,
        clipping="running",
    )

    sequences, losses, start = tokens.unfold(0, length, 1), [], time.perf_counter()
    for _ in (progress := trange(options.steps, unit="step")):
        batch = sequences[torch.randint(len(sequences), (options.batch,))].to(device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        rate = len(losses) * batch.numel() / (time.perf_counter() - start)
        progress.set_postfix_str(f"loss {losses[-1]:.3f}, {rate:,.0f} tokens/s")

    peak = f", GPU peak {torch.cuda.max_memory_allocated() / GIB:.2f} GiB" if device == "cuda" else ""
    host = psutil.Process().memory_info().rss / GIB
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} on {', '.join(optimizer.backends)}{peak}, host {host:.2f} GiB")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
