"""The planner's figures, against a real pass on the CPU, against a GPU, and against the published peaks."""

import gc
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from support.architectures import DECODERS, decoder
from support.backends import needs_cuda
from torch.profiler import profile

from opforge.accelerator import pinned
from opforge.integrations.transformers import fuse_loss
from opforge.planner import models, peaks
from opforge.planner.plan import Job, Planner
from opforge.planner.recipes import RECIPES, Offloading
from opforge.planner.rehearsal import rehearse

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
BY_NAME = {each.name: each for each in RECIPES}


def architecture(name, lora=None, **changes):
    return models.from_settings(decoder(name).config.to_dict() | changes, name, lora)


def peak_of_a_real_pass(model, tokens):
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
    with profile(profile_memory=True) as profiler:
        model(input_ids=tokens, labels=tokens).loss.backward()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    sizes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    return int(sizes.cumsum(0).max())


@pytest.mark.parametrize("checkpoints", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe", "opt"])
def test_the_rehearsal_holds_what_a_real_pass_does(name, checkpoints):
    sizes = {"hidden_size": 64, "intermediate_size": 512, "ffn_dim": 512, "moe_intermediate_size": 256, "dropout": 0.0}
    planned = architecture(name, **sizes, word_embed_proj_dim=64, sliding_window=4096)
    real = type(planned.on_meta)(planned.on_meta.config).bfloat16().train()
    if checkpoints:
        real.gradient_checkpointing_enable({"use_reentrant": False})
    expected = peak_of_a_real_pass(fuse_loss(real), torch.randint(3, 200, (8, 64)))
    rehearsal = rehearse(planned.on_meta, 8, 64, checkpoints)
    # A CPU's kernels take scratch memory that a GPU's do not.
    assert max(each.peak for each in rehearsal.stretches) == pytest.approx(expected, rel=0.1)
    assert rehearsal.has_fused_loss and sorted(rehearsal.arrivals) == sorted(dict(real.named_parameters()))


@pytest.mark.parametrize("name", [*DECODERS, "gpt_oss", "falcon"])
def test_each_architecture_is_followed(name):
    planner = Planner(architecture(name))
    short, long = (planner.outcome(BY_NAME["compact"], Job(8, batch)).peaks.gpu for batch in (1, 4096))
    assert long - short > 4096 * 8 * 16 * 2 * 2  # It holds each layer's input at least.


def test_experts_that_are_called_one_by_one_all_get_tokens():
    model = architecture("mixtral").on_meta
    model.set_experts_implementation("eager")
    assert sorted(rehearse(model, 2, 16, True).arrivals) == sorted(dict(model.named_parameters()))


def test_logits_count_where_the_loss_cannot_be_fused(monkeypatch):
    model = architecture("llama", vocab_size=50_000).on_meta
    fused = rehearse(model, 64, 1024, True)
    monkeypatch.setattr(type(model), "loss_function", lambda _, logits, **__: logits.float().logsumexp(-1).mean())
    whole = rehearse(model, 64, 1024, True)
    assert fused.has_fused_loss and not whole.has_fused_loss
    peak_of = [max(it.peak for it in each.stretches) for each in (fused, whole)]
    assert peak_of[0] < 64 * 1024 * 50_000 * 2 / 4 < 64 * 1024 * 50_000 * 8 < peak_of[1]


def test_lora_keeps_state_and_gradients_only_for_its_adapters():
    sizes = peaks.bytes_by_name(architecture("llama", lora=2), BY_NAME["default"])
    assert {name for name, each in sizes.items() if each.state} == {name for name in sizes if "lora_" in name}
    assert all(each.state == 2 * each.gradient for each in sizes.values())
    assert {each.weights for name, each in sizes.items() if "q_proj.lora_" in name} == {2 * 16 * 2}


@pytest.mark.thorough
def test_the_published_errors_are_those_of_the_planner(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(BENCHMARKS), *sys.path])
    compared = runpy.run_path(str(BENCHMARKS / "planner.py"))["compared"]
    for row in json.loads((BENCHMARKS / "results/planner-h100.json").read_text())["rows"]:
        assert compared(row)["planned_gib"] == pytest.approx(row["planned_gib"], rel=0.01)


@needs_cuda
@pytest.mark.parametrize("lora", [None, 8], ids=["full", "lora"])
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda each: each.name)
def test_the_printed_program_has_the_planned_peaks(tmp_path, recipe, lora):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "vocab_size": 16_000}
    decoder("llama", torch.bfloat16, **sizes, num_attention_heads=8, initializer_range=0.02).save_pretrained(tmp_path)
    recipe, job = recipe._replace(offloading=recipe.offloading and Offloading(2)), Job(1024, 8)
    planner = Planner(models.named(str(tmp_path), lora))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, pinned_before, names = torch.cuda.memory_allocated(), pinned.bytes_held(), {}
    exec(planner.program(recipe, job), names)
    tokens = torch.randint(16_000, (job.batch, job.tokens), device="cuda")
    for _ in range(3):
        names["model"](input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        names["optimizer"].step()
        names["optimizer"].zero_grad()
    planned = planner.outcome(recipe, job).peaks
    assert "cuda" in names["optimizer"].backends
    # An earlier test may have made cuBLAS's workspaces.
    measured = torch.cuda.max_memory_allocated() - before
    assert 0.97 * measured <= planned.gpu <= 1.1 * measured + peaks.WORKSPACE_BYTES, (planned.gpu >> 20, measured >> 20)
    assert pinned.bytes_held() - pinned_before <= 1.01 * (planned.host - peaks.PROCESS_BYTES)
