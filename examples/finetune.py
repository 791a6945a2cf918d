"""Fine-tunes distilgpt2 on Python's reference manual with Hugging Face's Trainer.

It trains with torch's fused AdamW, then with opforge's, and then resumes opforge's run from its halfway
checkpoint. It prints the three loss curves, and fails if they part.

    pip install transformers accelerate
    python examples/finetune.py
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, set_seed

from opforge.integrations.transformers import use_optimizer

TOLERANCE = 1e-3
"""Of the loss. Two correct optimizers round differently, and training magnifies that."""


def manual_in_blocks(model: str, length: int) -> list[dict[str, torch.Tensor]]:
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt", verbose=False).input_ids[0]
    return [{"input_ids": block, "labels": block} for block in tokens.split(length) if len(block) == length]


def train(
    options: argparse.Namespace,
    blocks: list[dict[str, torch.Tensor]],
    folder: Path,
    *,
    ours: bool,
    resume_from: Path | None = None,
) -> dict[int, float]:
    """The loss at each step."""
    set_seed(0)
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=1e-4,
        weight_decay=0.1,
        max_grad_norm=1.0,
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="steps" if ours and resume_from is None else "no",
        save_steps=options.steps // 2,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(options.model), arguments, train_dataset=blocks)
    trainer.remove_callback(PrinterCallback)
    if ours:
        use_optimizer(trainer)
    trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
    if ours:
        # Accelerate wraps the optimizer.
        print("opforge ran on:", ", ".join(sorted(trainer.optimizer.optimizer.backends)))
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in each sequence")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, so that there is a halfway checkpoint")

    blocks, halfway = manual_in_blocks(options.model, options.length), options.steps // 2
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        theirs = train(options, blocks, folder, ours=False)
        ours = train(options, blocks, folder, ours=True)
        resumed = train(options, blocks, folder, ours=True, resume_from=folder / f"checkpoint-{halfway}")

    print(f"\n{'step':>4} {'torch':>9} {'opforge':>9} {'resumed':>9}")
    for step, loss in ours.items():
        print(f"{step:4} {theirs[step]:9.5f} {loss:9.5f}" + (f" {resumed[step]:9.5f}" if step > halfway else ""))
    from_torch = max(abs(loss - theirs[step]) for step, loss in ours.items())
    after_resuming = max(abs(loss - resumed[step]) for step, loss in ours.items())
    print(f"\nlargest difference from torch: {from_torch:.1e}; after resuming: {after_resuming:.1e}")
    if not all(abs(loss - other[step]) <= TOLERANCE for other in (theirs, resumed) for step, loss in ours.items()):
        raise SystemExit(f"the loss curves differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
