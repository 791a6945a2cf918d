"""Hugging Face's Trainer with step_in_backward, outside a distributed job."""

import pytest
import torch
from support.checking import assert_same_bits
from support.compact import COMPACT
from support.ranks import Job

from opforge.integrations.transformers import use_optimizer

pytest.importorskip("accelerate")
trainers = pytest.importorskip("support.trainers")
pytestmark = pytest.mark.filterwarnings("error:.*step_in_backward", "ignore:gradients are being accumulated")


@pytest.fixture
def job(tmp_path):
    return Job(0, 1, "cuda" if torch.cuda.is_available() else "cpu", tmp_path)


def trained(job, options, resume=None, **arguments):
    trainer = trainers.make_trainer(job, "saved", dtype=torch.bfloat16, **arguments)
    use_optimizer(trainer, **COMPACT, **options)
    held = []
    trainer.model.transformer.wpe.weight.register_hook(
        lambda _: held.append(trainer.model.transformer.ln_f.weight.grad is not None)
    )
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.optimizer.optimizer.backends == {job.device}
    # Of two batches, the first only accumulates.
    assert set(zip(held[::2], held[1::2], strict=True)) == {(True, not options)}
    return trainer


@pytest.mark.parametrize("checkpointing", [None, False, True])
def test_it_equals_ordinary_steps(job, checkpointing):
    arguments = {"max_grad_norm": 0.0, "gradient_checkpointing": checkpointing is not None}
    arguments["gradient_checkpointing_kwargs"] = {"use_reentrant": bool(checkpointing)}
    runs = [trained(job, options, **arguments) for options in ({}, {"step_in_backward": True, "offload": True})]
    assert_same_bits(*(run.model.state_dict() for run in runs))


def test_running_clipping_logs_the_norm_and_resumes_exactly(job):
    options = {"step_in_backward": True, "clipping": "running"}
    whole = trained(job, options, save_strategy="steps", save_steps=2)
    resumed = trained(job, options, str(job.folder / "saved-1" / "checkpoint-2"))
    assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())
    ours, exact = (run.state.log_history[0]["grad_norm"] for run in (whole, trained(job, {})))
    assert ours == pytest.approx(exact, rel=1e-5) and ours > whole.optimizer.optimizer.max_grad_norm > 0
