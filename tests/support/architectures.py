"""Tiny Hugging Face models with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 203
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
_SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 24}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
DECODERS = {
    "llama": _ATTENTION,
    "qwen3": _ATTENTION | {"head_dim": 8, "tie_word_embeddings": True},
    "gemma2": _ATTENTION | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "granite": _ATTENTION | {"logits_scaling": 3.0},
    "cohere": _ATTENTION | {"logit_scale": 0.3},
    "mixtral": _ATTENTION | _ROUTED | {"num_local_experts": 4},
    "qwen3_moe": _ATTENTION | _ROUTED | {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 8},
    "phi": _ATTENTION,
    "gpt2": {"n_head": 2, "n_positions": 64},
    "opt": {"num_attention_heads": 2, "ffn_dim": 24, "word_embed_proj_dim": 16},
    "mamba": {"state_size": 4},
}
"""Qwen3, Gemma, Cohere, GPT-2 and OPT are tied, Phi has a bias, and Mamba shifts and casts its logits by itself."""


def decoder(name, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **_SIZES | DECODERS.get(name, _ATTENTION) | changes)
    # A GPU's fused attention does not promise the same gradients twice.
    return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")


def batch(seed=0, device="cpu", rows=3, length=20):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
    labels = tokens.masked_fill(torch.rand(rows, length, generator=generator) < 0.3, -100)
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}
