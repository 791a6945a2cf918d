"""A Trainer for a small GPT-2 with random weights."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments, set_seed

# None is a default, and the limit is under every step's norm, so that each shows in the weights.
ARGUMENTS = {
    "learning_rate": 0.02,
    "weight_decay": 0.5,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-3,
    "max_grad_norm": 0.2,
    "gradient_accumulation_steps": 2,
    "warmup_steps": 1,
    "max_steps": 4,
}


def make_trainer(job, name="unsaved", lora=False, dtype=torch.float32, cls=Trainer, casts_adapters=True, **arguments):
    set_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 8, "vocab_size": 33}
    # A GPU's fused attention does not promise the same gradients twice.
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    model = GPT2LMHeadModel(config).to(dtype)
    if lora:
        adapters = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **{} if lora is True else lora)
        model = get_peft_model(model, adapters, autocast_adapter_dtype=casts_adapters)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(33, (64, 8))]
    fixed = {"per_device_train_batch_size": 2, "logging_steps": 1, "save_strategy": "no", "optim": "adamw_torch"}
    fixed |= {"use_cpu": job.device == "cpu", "report_to": "none", "disable_tqdm": True}
    folder = job.folder / f"{name}-{job.world}"
    settings = TrainingArguments(str(folder), **fixed | ARGUMENTS | arguments)
    trainer = cls(model, settings, train_dataset=data, eval_dataset=data[:4])
    trainer.remove_callback(PrinterCallback)
    return trainer
