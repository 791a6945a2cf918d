"""Hugging Face's Trainer and Accelerate."""

from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support.cases import ADAMW
from support.checking import assert_same_bits
from support.compact import COMPACT
from trainers import make_trainer
from unsharded import TOLERANCE, Unsharded, batch_of, make_model

from opforge import ops
from opforge.integrations.deepspeed import install
from opforge.integrations.transformers import use_optimizer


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


def check_the_trainer_clips_gradients_after_unscaling(job):
    expected = outcome(make_trainer(job))
    trainer = make_trainer(job)
    # As fp16=True does, but the model stays in fp32, where a power of two changes no digit.
    trainer.accelerator.scaler = torch.amp.GradScaler(job.device, init_scale=1024.0, growth_interval=4)
    use_optimizer(trainer)
    torch.testing.assert_close(outcome(trainer), expected, **TOLERANCE)
    assert trainer.accelerator.scaler.get_scale() == 2048


def check_the_trainer_resumes_exactly(job):
    for key, options in {
        "master": {"master_weights": True, "stochastic_rounding": True},
        "exp_avg:blocks": COMPACT,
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


def check_the_trainer_leaves_clipping_to_deepspeed(job):
    install(skip_shm_op=True)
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
