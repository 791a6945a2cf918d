"""A Hugging Face Trainer under the launcher keeps its own `optim`, and trains on our kernels."""

import types

import pytest
import torch
from support import bus_stand_in
from support.backends import needs_cuda
from support.trainers import make_trainer

from opforge import ops
from opforge.accelerator import pinned
from opforge.integrations.trainer_hooks import ours_within


@pytest.fixture
def job(tmp_path):
    return types.SimpleNamespace(device="cpu", folder=tmp_path, world=1)


def trained(job, resume=None, **arguments):
    trainer = make_trainer(job, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize(
    "optim",
    ["adamw_torch", "adamw_torch_fused", "sgd", "rmsprop", "adagrad", "adamw_8bit", "paged_adamw_32bit", "ademamix"],
)
def test_the_weights_are_those_of_the_trainers_own_optimizer(job, launched, optim):
    # The model's tensors are too small for 8-bit state, and bitsandbytes pages only on a GPU.
    expected = trained(job, optim=optim.removeprefix("paged_").replace("adamw_32bit", "adamw_8bit"), learning_rate=1e-3)
    launched(fuse_loss=True)
    actual = trained(job, optim=optim, learning_rate=1e-3)
    optimizer = ours_within(actual.optimizer)
    assert optimizer.backends == {"cpu"} and optimizer.max_grad_norm == 0.2
    assert "forward" in vars(actual.model)
    losses = [[row["loss"] for row in each.state.log_history[:-1]] for each in (actual, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    # The bias of the keys has no gradient but rounding errors, which RMSprop and Adagrad blow up to whole steps.
    weights = [{k: v for k, v in it.model.state_dict().items() if "c_attn.bias" not in k} for it in (actual, expected)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_embeddings_keep_32_bit_state_as_the_trainer_asks(job, launched):
    launched(min_8bit_size=1, state_dtype="int8")
    trainer = trained(job, optim="adamw_8bit")
    state, inner = ours_within(trainer.optimizer).state, trainer.model.transformer
    assert state[inner.wte.weight]["exp_avg"].dtype == torch.float32
    assert "exp_avg_sq:squares" in state[inner.h[0].mlp.c_fc.weight]


@pytest.mark.parametrize("flags", [{}, {"optimizer": "lion"}, {"step_in_backward": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*ignores these TrainingArguments", "error:.*was used between")
def test_resuming_gives_the_same_bits(job, launched, flags):
    launched(state_dtype="int8", min_8bit_size=1, **flags)
    saving = {"save_strategy": "steps", "save_steps": 2, "max_grad_norm": 0}
    whole = trained(job, **saving)
    resumed = trained(job, f"{whole.args.output_dir}/checkpoint-2", name="resumed", **saving)
    assert type(ours_within(resumed.optimizer)) is (ops.FusedLion if "optimizer" in flags else ops.AdamW)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*ignores these TrainingArguments")
def test_a_dropped_keyword_gets_the_default_of_the_chosen_class(job, launched):
    launched(optimizer="adamw", betas="")
    group = trained(job, max_steps=1).optimizer.param_groups[0]
    assert (group["betas"], group["eps"]) == ((0.9, 0.999), 1e-3)


def test_the_model_is_offloaded_before_the_trainer_moves_it(job, launched, monkeypatch):
    expected = trained(job)
    monkeypatch.setattr(pinned, "SMALLEST_BYTES", 256)
    bus = bus_stand_in.route_cpu_tensors(monkeypatch)
    launched(gpu_blocks=0)
    actual = trained(job)
    assert pinned.holds(actual.model.transformer.h[0].mlp.c_fc.weight) and not bus.faults
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=1e-5)


@needs_cuda
def test_all_the_flags_on_a_gpu(job, launched, monkeypatch):
    job.device = "cuda"
    expected = trained(job)
    monkeypatch.setattr(pinned, "SMALLEST_BYTES", 256)
    launched(gpu_blocks=0, fuse_loss=True)
    actual = trained(job)
    assert pinned.holds(actual.model.transformer.h[0].mlp.c_fc.weight)
    assert ours_within(actual.optimizer).backends == {"cuda"}
    torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=1e-5)


def test_an_optimizer_that_we_lack_stays_unless_it_was_given_options(job, launched):
    launched()
    assert ours_within(trained(job, optim="adafactor").optimizer) is None
    launched(state_dtype="int8")
    with pytest.raises(TypeError, match="--set state_dtype has no effect"):
        trained(job, optim="adafactor")
