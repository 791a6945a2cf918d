"""Hugging Face's Trainer and Accelerate."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from safetensors.torch import load_file
from support.architectures import batch, decoder
from support.cases import ADAMW
from support.checking import assert_same_bits
from support.compact import COMPACT
from support.losses import kernel_calls, without_logits
from support.trainers import make_trainer
from support.unsharded import TOLERANCE, Unsharded, batch_of, make_model, whole
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from opforge import ops
from opforge.integrations.deepspeed import install
from opforge.integrations.transformers import fuse_loss, use_optimizer


def outcome(trainer, **options):
    trainer.train(**options)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    curves = {key: torch.tensor([entry[key] for entry in logs]) for key in ("loss", "grad_norm", "learning_rate")}
    return curves | {name: param.detach() for name, param in trainer.model.named_parameters()}


def check_the_trainer_follows_torch(job):
    for options in ({}, {"max_grad_norm": 0.0}, {"lora": True, "max_grad_norm": 1e-3}):
        expected = outcome(make_trainer(job, **options))
        trainer = make_trainer(job, **options)
        use_optimizer(trainer)
        with mock.patch.object(
            trainer.accelerator, "clip_grad_norm_", wraps=trainer.accelerator.clip_grad_norm_
        ) as own:
            torch.testing.assert_close(outcome(trainer), expected, **TOLERANCE)
        optimizer = trainer.optimizer.optimizer
        assert type(optimizer) is ops.AdamW and optimizer.backends == {job.device}
        assert trainer.args.world_size == job.world
        if trainer.args.max_grad_norm:
            assert expected["grad_norm"].min() > trainer.args.max_grad_norm == optimizer.max_grad_norm
            own.assert_not_called()


def check_stepping_in_backward_is_refused_at_once_under_ddp(job):
    trainer = make_trainer(job, max_grad_norm=0.0)
    with pytest.raises(ValueError, match="step_in_backward needs FSDP2"):
        use_optimizer(trainer, step_in_backward=True)
    assert "create_optimizer" not in vars(trainer)


def check_a_fused_loss_under_ddp(job):
    expected, trainer = outcome(make_trainer(job)), make_trainer(job, ddp_find_unused_parameters=True)
    fuse_loss(trainer.model)
    with kernel_calls() as calls, without_logits():
        torch.testing.assert_close(outcome(trainer), expected, **TOLERANCE)
    assert calls.call_count == 8
    assert job.world == 1 or isinstance(trainer.model_wrapped, DistributedDataParallel)


class GradientLog(TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(torch.nn.utils.get_total_norm([param.grad for param in model.parameters()]).item())


def with_scaler(job, **options):
    """As fp16=True does, but the model stays in fp32, where a power of two changes no digit."""
    trainer = make_trainer(job)
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler(job.device, init_scale=1024.0, growth_interval=4)
    trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(trainer.optimizer.optimizer)
    use_optimizer(trainer, **options)
    return trainer


def check_the_trainer_clips_gradients_after_unscaling(job):
    expected = outcome(make_trainer(job))
    for fused, seen_scale in [(None, 1), (True, 1024)]:
        trainer = with_scaler(job, fused=fused)
        trainer.add_callback(log := GradientLog())
        torch.testing.assert_close(outcome(trainer), expected, **TOLERANCE)
        assert trainer.accelerator.scaler.get_scale() == 2048
        torch.testing.assert_close(torch.tensor(log.norms) / seen_scale, expected["grad_norm"], **TOLERANCE)


def check_an_overflow_is_logged_and_holds_the_schedule(job):
    trainer, factors = with_scaler(job), iter([float("inf")])
    trainer.model.transformer.wpe.weight.register_hook(lambda grad: grad * next(factors, 1.0))
    curves = outcome(trainer)
    assert curves["grad_norm"].isfinite().tolist() == [False, True, True, True]
    assert curves["learning_rate"].tolist()[:3] == pytest.approx([0, 0, 0.02])


def check_parameters_that_a_subclass_adds_train_as_with_torch(job):
    class WithLoss(Trainer):
        """As sentence-transformers' Trainer, it adds the loss's parameters to the model's."""

        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + 100 * (self.target - 1).square().sum()

        def get_optimizer_cls_and_kwargs(self, args, model=None):
            cls, keywords = super().get_optimizer_cls_and_kwargs(args, model)
            groups = [{"params": list(model.parameters())}, {"params": [self.target], "lr": 0.1, "weight_decay": 0}]
            return cls, keywords | {"optimizer_dict": groups, "eps": 0.01}

    outcomes = []
    for ours in (False, True):
        trainer = make_trainer(job, cls=WithLoss)
        trainer.target = torch.nn.Parameter(torch.zeros(3, device=job.device))
        if ours:
            use_optimizer(trainer)
        outcomes.append(outcome(trainer) | {"target": trainer.target.detach()})
    torch.testing.assert_close(*outcomes, **TOLERANCE)
    assert trainer.target.min() > 0.1 and trainer.optimizer.optimizer.backends == {job.device}


def check_the_trainer_resumes_exactly(job):
    for key, options in {
        "master": {"master_weights": True, "stochastic_rounding": True},
        "exp_avg:blocks": COMPACT,
        "ema": {"ema_decay": 0.5},
    }.items():
        outcomes, name = [], key.replace(":", "-")
        for checkpoint in (None, str(job.folder / f"{name}-{job.world}" / "checkpoint-2")):
            saving = {} if checkpoint else {"save_strategy": "steps", "save_steps": 2}
            trainer = make_trainer(job, name, dtype=torch.bfloat16, **saving)
            use_optimizer(trainer, **options)
            outcomes.append(outcome(trainer, resume_from_checkpoint=checkpoint))
            assert all(key in state for state in trainer.optimizer.state.values())
            torch.distributed.barrier()
        assert_same_bits(*outcomes)


def check_the_trainer_resumes_torchs_checkpoint(job):
    expected = outcome(make_trainer(job, "torch", save_strategy="steps", save_steps=2))
    torch.distributed.barrier()
    trainer = make_trainer(job)
    use_optimizer(trainer)
    actual = outcome(trainer, resume_from_checkpoint=str(job.folder / f"torch-{job.world}" / "checkpoint-2"))
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    assert trainer.optimizer.optimizer.backends == {job.device}


def check_other_classes_take_the_arguments_that_fit(job):
    for cls, options, expected in [
        (ops.FusedLion, {}, {"betas": (0.9, 0.999)}),
        (ops.FusedLamb, {"eps": 0.5}, {"betas": (0.8, 0.95), "eps": 0.5}),
        (ops.FusedLARS, {"momentum": 0.5}, {"momentum": 0.5, "eps": 0.0}),
    ]:
        trainer = make_trainer(job)
        use_optimizer(trainer, cls, **options)
        trainer.args.learning_rate = 0.03  # as a hyperparameter search does
        optimizer = trainer.create_optimizer()
        assert type(optimizer) is cls
        for group, decay in zip(optimizer.param_groups, (0.5, 0.0), strict=True):
            assert group.items() >= (expected | {"lr": 0.03, "weight_decay": decay}).items()


def check_settings_that_would_be_ignored_are_refused(job):
    trainer = make_trainer(job)
    for option, argument in [("lr", "learning_rate"), *[(name, name) for name in ("weight_decay", "max_grad_norm")]]:
        with pytest.raises(ValueError, match=rf"TrainingArguments\({argument}="):
            use_optimizer(trainer, **{option: 0.1})
    with pytest.raises(TypeError, match=r"a class of opforge\.ops"):
        use_optimizer(trainer, torch.optim.AdamW)
    assert type(trainer.create_optimizer()) is torch.optim.AdamW
    with pytest.raises(ValueError, match="has an optimizer already"):
        use_optimizer(trainer)


def check_accelerate_accumulates_saves_and_resumes(job):
    AcceleratorState._reset_state(reset_partial_state=True)
    path, reference = job.folder / f"accelerate-{job.world}", Unsharded(ADAMW, make_model().parameters())
    reference.options["max_grad_norm"] = 0.05
    for steps in (range(2), range(2, 4)):
        accelerator = Accelerator(cpu=job.device == "cpu", gradient_accumulation_steps=2)
        model = make_model()
        ours = ADAMW.make(model.parameters(), max_grad_norm=0.05)
        model, optimizer = accelerator.prepare(model, ours)
        if steps.start:
            accelerator.load_state(path)
        for step in steps:
            for half in range(2):
                inputs, targets = (each.to(job.device) for each in batch_of(step, 2 * job.rank + half, 2 * job.world))
                with accelerator.accumulate(model):
                    accelerator.backward((model(inputs) - targets).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
            reference.train(make_model(), step)
        reference.assert_matches(model.parameters(), ours)
        assert ours.backends == {job.device}
        accelerator.wait_for_everyone()
        accelerator.save_state(path)
        accelerator.wait_for_everyone()


def sharded_trainer(job, name, **arguments):
    """Accelerate turns FSDP2 on only for accelerators, though it runs on CPUs as well."""
    AcceleratorState._reset_state(reset_partial_state=True)
    trainer = make_trainer(job, name, warmup_steps=0, **arguments)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="FULL_STATE_DICT")
    trainer.accelerator.state.distributed_type, trainer.accelerator.state.fsdp_plugin = DistributedType.FSDP, plugin
    PartialState().distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    return trainer


def check_under_fsdp2_the_best_model_is_the_average_and_runs_resume_exactly(job):
    def weights_of(trainer):
        return [whole(param) for group in trainer.optimizer.param_groups for param in group["params"]]

    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_step", "greater_is_better": False}
    for cls, options in [(ops.AdamWScheduleFree, {}), (ops.AdamW, {"ema_decay": 0.5})]:
        name = f"sharded-{cls.__name__}"
        use_optimizer(first := sharded_trainer(job, name, **saving), cls, **options)
        first.train()
        expected, checkpoint = weights_of(first), job.folder / f"{name}-{job.world}" / "checkpoint-2"
        torch.distributed.barrier()
        use_optimizer(resumed := sharded_trainer(job, "unsaved"), cls, **options)
        resumed.train(resume_from_checkpoint=str(checkpoint))
        assert_same_bits(weights_of(resumed), expected)

        use_optimizer(trainer := sharded_trainer(job, f"{name}-best", **saving, **best), cls, **options)
        trainer.compute_metrics = lambda _, trainer=trainer: {"step": trainer.state.global_step}
        trainer.train()
        saved = load_file(checkpoint / "model.safetensors")
        trained = torch.load(checkpoint / "pytorch_model_fsdp.bin", map_location="cpu")
        key = "transformer.wpe.weight"
        assert not torch.equal(saved[key], trained[key])
        assert_same_bits(whole(trainer.model.get_parameter(key)), whole(saved[key]))
        first_loss = next(entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
        assert trainer.evaluate()["eval_loss"] == first_loss


@contextlib.contextmanager
def deepspeed_turned_off_afterwards():
    """A Trainer turns DeepSpeed on for its whole process, where later Trainers would find it."""
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)


def check_the_trainer_leaves_clipping_to_deepspeed(job):
    install(skip_shm_op=True)
    with deepspeed_turned_off_afterwards():
        train_under_deepspeed(job)
    assert not make_trainer(job).is_deepspeed_enabled


def train_under_deepspeed(job):
    config = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    outcomes = []
    for ours in (False, True):
        AcceleratorState._reset_state(reset_partial_state=True)
        trainer = make_trainer(job, deepspeed=dict(config))
        assert trainer.is_deepspeed_enabled
        if ours:
            use_optimizer(trainer)
        outcomes.append(outcome(trainer))
    torch.testing.assert_close(*outcomes, **TOLERANCE)
    optimizer = trainer.model_wrapped.basic_optimizer
    assert optimizer.backends == {job.device} and optimizer.max_grad_norm is None

    AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(ValueError, match="names an optimizer"):
        use_optimizer(make_trainer(job, deepspeed=config | {"optimizer": {"type": "AdamW", "params": {}}}))


def check_a_fused_loss_under_fsdp2(job):
    """The head is the root's, with the embedding that it is tied to or not, or is a unit alone or with the norm."""
    mesh = init_device_mesh(job.device, (job.world,))
    for name, in_the_heads_unit in [("llama", 0), ("gemma2", 0), ("granite", 1), ("llama", 2)]:
        results = []
        for change in (lambda model: model, fuse_loss):
            model = change(decoder(name).to(job.device))
            heads_unit = [model.model.norm, model.lm_head][2 - in_the_heads_unit :]
            for unit in filter(None, (*model.model.layers, heads_unit, model)):
                fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            optimizer = ops.SGD(model.parameters(), lr=0.1)
            with kernel_calls() as calls:
                for step in range(3):
                    outputs = model(**batch(step * job.world + job.rank, job.device))
                    (outputs.loss + (outputs.logits.square().mean() if step == 1 else 0)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
            assert calls.call_count == (3 if change is fuse_loss else 0)
            results.append([outputs.loss, outputs.logits + 0, [whole(param) for param in model.parameters()]])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
