"""Real architectures, offloaded, against the same models on the device. Every bit must be the same."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.architectures import VOCABULARY, batch, decoder
from support.offloading import ProductsOverTheBus, assert_same, training
from transformers import (
    ResNetConfig,
    ResNetModel,
    SwinConfig,
    SwinModel,
    T5Config,
    T5ForConditionalGeneration,
    ViTConfig,
    ViTModel,
)

from opforge.accelerator import pinned
from opforge.integrations.transformers import fuse_loss
from opforge.memory import offload
from opforge.memory.blocks import repeated_layers
from opforge.ops import AdamW

pytestmark = pytest.mark.filterwarnings("error:.*fuse_loss")
each_checkpointing = pytest.mark.parametrize("reentrant", [None, False, True], ids=["none", "new", "reentrant"])


def randn(seed, like, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(like.device, like.dtype)


def text_loss(model, seed):
    return model(**batch(seed, model.device)).loss


def image_loss(model, seed):
    return model(randn(seed, model, 2, 3, 16, 16)).last_hidden_state.sin().mean()


def diffusion_loss(model, seed):
    steps, latents = torch.tensor([3, 700], device=model.device), randn(seed, model, 2, 4, 4, 4)
    return model(latents, randn(seed, model, 2, 5, 16), randn(seed, model, 2, 8), steps).sample.square().mean()


def t5():
    sizes = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0, attn_implementation="eager"))


def diffusion_transformer():
    from diffusers import SD3Transformer2DModel

    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 16, "caption_projection_dim": 16}
    return SD3Transformer2DModel(4, 2, 4, 3, **sizes, pooled_projection_dim=8, out_channels=4, pos_embed_max_size=4)


def vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
    return ViTModel(ViTConfig(**sizes, image_size=16, patch_size=4, attn_implementation="eager"))


def resnet():
    model = ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2]))
    return model.to(memory_format=torch.channels_last)


def lora():
    options = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return fuse_loss(get_peft_model(decoder("llama", num_hidden_layers=3), options))


MODELS = {
    "decoder": (lambda: decoder("llama", num_hidden_layers=4, attention_dropout=0.1), text_loss),
    "tied_bf16_fused": (lambda: fuse_loss(decoder("gemma2", torch.bfloat16)), text_loss),
    "experts": (lambda: decoder("mixtral", output_router_logits=False), text_loss),
    "encoder_decoder": (t5, text_loss),
    "diffusion": (diffusion_transformer, diffusion_loss),
    "vit": (vit, image_loss),
    "resnet": (resnet, image_loss),
    "lora": (lora, text_loss),
}


def checkpointed(model, reentrant):
    if reentrant is not None and hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    elif reentrant is not None:
        model.enable_gradient_checkpointing(
            lambda block, *inputs: torch.utils.checkpoint.checkpoint(block, *inputs, use_reentrant=reentrant)
        )
    return model.train()


@each_checkpointing
@pytest.mark.parametrize("name", MODELS)
def test_training_with_accumulation_and_clipping(place, name, reentrant):
    if name == "resnet" and reentrant is not None:
        pytest.skip("this model has no checkpointing")
    make, loss_of = MODELS[name]
    models = place.twins(checkpointed(make(), reentrant), activations=reentrant is not None)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same(*models, training(loss_of))


def frozen_gpt2():
    """Its layers hand their parameters to addmm as they are, where nn.Linear hands over a transposed view."""
    options = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(decoder("gpt2"), options)


def adapted_experts():
    options = LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], task_type="CAUSAL_LM")
    return get_peft_model(decoder("qwen3_moe", output_router_logits=False), options)


@each_checkpointing
@pytest.mark.parametrize("make", [MODELS["decoder"][0], frozen_gpt2, adapted_experts], ids=["full", "gpt2", "experts"])
def test_no_product_reads_pinned_memory(stand_in, make, reentrant):
    model = offload(checkpointed(make(), reentrant), device="cpu")
    with ProductsOverTheBus() as products:
        text_loss(model, 0).backward()
    assert not products.seen and stand_in.bytes_fetched


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_language_models_checkpoints_are_parked(stand_in, reentrant):
    model = offload(checkpointed(decoder("llama", num_hidden_layers=6), reentrant), activations=True, device="cpu")
    assert text_loss(model, 0).requires_grad
    assert stand_in.bytes_sent // (batch()["labels"].numel() * 16 * 4) == 6


def test_large_stages_are_divided_into_their_layers():
    model = SwinModel(SwinConfig(image_size=32, embed_dim=4, depths=[1, 1, 8, 2], num_heads=[1, 1, 1, 1]))
    assert [type(each).__name__ for each in repeated_layers(model)] == ["SwinStage"] * 2 + ["SwinLayer"] * 10


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("experts", ["MixtralDecoderLayer"] * 2),
        ("encoder_decoder", ["T5Block"] * 4),
        ("diffusion", ["JointTransformerBlock"] * 3),
        ("vit", ["ViTLayer"] * 3),
        ("lora", ["LlamaDecoderLayer"] * 3),
    ],
)
def test_the_blocks_that_are_found(name, expected):
    assert [type(each).__name__ for each in repeated_layers(MODELS[name][0]())] == expected


@pytest.mark.parametrize("name", ["decoder", "encoder_decoder"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluating_and_generating_between_steps(place, name, mode):
    def program(model):
        with mode():
            inputs = batch(9, place.device)
            seen = [model.eval()(**inputs).logits, model.generate(inputs["input_ids"], max_new_tokens=3)]
        return seen + training(text_loss, steps=1)(model.train())

    models = place.twins(MODELS[name][0](), gpu_blocks=1)
    for _ in range(2):
        assert_same(*models, program)


def test_adapters_that_are_added_after_offloading_and_then_merged(place):
    def program(model):
        options = LoraConfig(r=2, target_modules=["q_proj", "up_proj", "lm_head"], task_type="CAUSAL_LM")
        adapted = get_peft_model(fuse_loss(model), options)
        seen = training(text_loss)(adapted)
        return [*seen, text_loss(adapted.merge_and_unload(), 5).detach()]

    resident, offloaded = place.twins(decoder("llama"))
    assert_same(resident, offloaded, program)
    assert pinned.holds(offloaded.model.layers[0].mlp.up_proj.weight)


def test_logits_that_are_read_after_a_step_in_backward(place):
    def program(model):
        optimizer, seen = AdamW(model.parameters(), lr=0.1, step_in_backward=True, bucket_bytes=1), []
        for seed in range(3):
            outputs = model(**batch(seed, place.device))
            outputs.loss.backward()
            optimizer.step()
            seen.append(outputs.logits.clone())
        return seen

    resident, offloaded = place.twins(decoder("llama"))
    assert_same(fuse_loss(resident), fuse_loss(offloaded), program)
