"""Which weights Hugging Face's Trainer evaluates, saves and resumes from, outside a distributed job."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.backends import needs_cuda
from support.checking import assert_same_bits
from support.compact import COMPACT
from support.ranks import Job

from opforge import ops
from opforge.integrations.transformers import use_optimizer

pytest.importorskip("accelerate")
trainers = pytest.importorskip("support.trainers")
transformers = pytest.importorskip("transformers")

AVERAGING = {"schedule-free": (ops.AdamWScheduleFree, {}), "ema": (ops.AdamW, {"ema_decay": 0.5})}
each_average = pytest.mark.parametrize("kind", AVERAGING)
BF16_ADAPTERS = {"lora": True, "dtype": torch.bfloat16, "casts_adapters": False}
SAVING = {"save_strategy": "steps", "save_steps": 2}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


@pytest.fixture
def job(tmp_path):
    return Job(0, 1, "cuda" if torch.cuda.is_available() else "cpu", tmp_path)


def weights_of(model):
    return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def saved_in(folder):
    return weights_of(transformers.GPT2LMHeadModel.from_pretrained(folder))


def averaging_trainer(job, kind, options=None, **arguments):
    cls, own = AVERAGING[kind]
    # After a first step at a rate of 0, schedule-free's average would still equal its weights at the second.
    trainer = trainers.make_trainer(job, "saved", **{"warmup_steps": 0} | arguments)
    use_optimizer(trainer, cls, **own, **options or {})
    return trainer


def record_averages(trainer, kind):
    """By step, the average as its definition gives it. Schedule-free trains on y = b1*x + (1-b1)*z."""
    averages, beta1 = {}, trainer.args.adam_beta1

    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            def average(param):
                if not (own := optimizer.state.get(param)):
                    return param.detach()
                return own["ema"].clone() if kind == "ema" else (param.detach() - (1 - beta1) * own["z"]) / beta1

            averages[state.global_step] = {name: average(param).cpu() for name, param in model.named_parameters()}

    trainer.add_callback(Recorder())
    return averages


def weights_seen_by(trainer, action):
    seen = []
    with trainer.model.register_forward_pre_hook(lambda model, _: seen.append(weights_of(model))):
        action()
    return seen[0]


@each_average
def test_the_average_is_saved_evaluated_and_predicted_with(job, kind):
    trainer = averaging_trainer(job, kind, **SAVING)
    averages, data = record_averages(trainer, kind), trainer.eval_dataset
    trainer.train()
    assert trainer.optimizer.optimizer.backends == {job.device}
    trainer.save_model(job.folder / "final")
    torch.testing.assert_close(saved_in(job.folder / "final"), averages[4])
    torch.testing.assert_close(saved_in(job.folder / "saved-1" / "checkpoint-2"), averages[2])
    for action in (trainer.evaluate, lambda: trainer.evaluate({"a": data, "b": data}), lambda: trainer.predict(data)):
        torch.testing.assert_close(weights_seen_by(trainer, action), averages[4])
    if kind == "ema":
        with trainer.optimizer.optimizer.averaged():
            torch.testing.assert_close(weights_seen_by(trainer, trainer.evaluate), averages[4])
    else:
        torch.testing.assert_close(weights_of(trainer.model), averages[4])


@each_average
@pytest.mark.parametrize("only_model", [False, True])
def test_the_best_model_is_the_average_that_was_evaluated(job, kind, only_model):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_step", "greater_is_better": False}
    trainer = averaging_trainer(job, kind, **SAVING, **EVALUATING, **best, save_only_model=only_model)
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    averages = record_averages(trainer, kind)
    trainer.train()
    trainer.save_model(job.folder / "final")
    for weights in (weights_of(trainer.model), saved_in(job.folder / "final")):
        torch.testing.assert_close(weights, averages[2])
    first_loss = next(entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    assert trainer.evaluate()["eval_loss"] == first_loss


@pytest.mark.parametrize(
    "kind, options, arguments",
    [
        pytest.param("schedule-free", {"master_weights": True}, {"dtype": torch.bfloat16}, id="schedule-free-masters"),
        pytest.param("schedule-free", COMPACT, {"dtype": torch.bfloat16}, id="schedule-free-compact"),
        pytest.param("ema", COMPACT, {"dtype": torch.bfloat16}, id="ema-compact"),
        pytest.param("ema", {}, {"lora": True}, id="ema-lora"),
        pytest.param("ema", COMPACT, BF16_ADAPTERS, id="ema-compact-bf16-adapters"),
    ],
)
def test_evaluating_saving_and_resuming_change_no_bit_of_a_run(job, kind, options, arguments):
    def outcome(checkpoint=None, **more):
        trainer = averaging_trainer(job, kind, options, **arguments, **more)
        for module in trainer.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0  # the evaluation's data loader draws from the same generator
        trainer.train(resume_from_checkpoint=checkpoint)
        return [weights_of(trainer.model), trainer.optimizer.state_dict()["state"]]

    undisturbed = outcome()
    assert_same_bits(outcome(**SAVING, **EVALUATING), undisturbed)
    assert_same_bits(outcome(str(job.folder / "saved-1" / "checkpoint-2")), undisturbed)


@pytest.mark.parametrize("saved_in", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("lora", [True, {"modules_to_save": ["ln_f"]}], ids=["alone", "beside-bf16"])
def test_loaded_adapters_have_the_dtype_in_which_they_were_saved(job, saved_in, lora):
    def make(**arguments):
        trainer = trainers.make_trainer(job, "saved", **BF16_ADAPTERS | {"lora": lora} | arguments)
        use_optimizer(trainer, master_bits=24)
        return trainer

    def adapters_of(trainer):
        return [param.detach() for name, param in trainer.model.named_parameters() if "lora_" in name]

    (first := make(casts_adapters=saved_in == torch.float32, **SAVING)).train()
    (resumed := make()).train(resume_from_checkpoint=str(job.folder / "saved-1" / "checkpoint-4"))
    assert {each.dtype for each in adapters_of(resumed)} == {saved_in} and "load_adapter" not in vars(resumed.model)
    assert_same_bits(adapters_of(resumed), adapters_of(first))


def test_a_subclass_may_load_an_adapter_by_keywords(job):
    class Own(transformers.Trainer):
        def _load_from_checkpoint(self, folder, model=None):
            self.model.load_adapter(model_id=folder, adapter_name="default", is_trainable=True)

    (first := averaging_trainer(job, "ema", **BF16_ADAPTERS, **SAVING)).train()
    (resumed := averaging_trainer(job, "ema", **BF16_ADAPTERS, cls=Own)).train(resume_from_checkpoint=True)
    assert_same_bits(weights_of(resumed.model), weights_of(first.model))


@each_average
def test_the_best_model_keeps_the_average_of_what_its_checkpoint_lacks(job, kind):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_step", "greater_is_better": True}
    trainer = averaging_trainer(job, kind, **SAVING, **EVALUATING, **best, lora=True)
    trainer.model.transformer.ln_f.requires_grad_(True)
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    averages = record_averages(trainer, kind)
    trainer.train()
    torch.testing.assert_close(weights_of(trainer.model), averages[4])


def test_only_a_trainer_is_taken(job):
    with pytest.raises(TypeError, match=r"got a GPT2LMHeadModel\. Pass it the transformers Trainer"):
        use_optimizer(trainers.make_trainer(job).model)


def test_trained_weights_of_other_parameters_are_refused(job):
    averaging_trainer(job, "ema", **SAVING).train()
    trainer = averaging_trainer(job, "ema")
    trainer.model.transformer.wpe.requires_grad_(False)
    with pytest.raises(ValueError, match=r"trained_weights\.pt do not have the shapes"):
        trainer.train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    "kind, arguments, rates",
    [
        ("schedule-free", {}, [0, 0.5, 1, 1]),
        ("schedule-free", {"lr_scheduler_type": "cosine"}, [0, 0.5, 1, 0.5]),
        ("ema", {}, [0, 0.5, 1, 0.5]),
    ],
)
def test_schedule_free_loses_only_the_default_decay(job, kind, arguments, rates):
    trainer = averaging_trainer(job, kind, warmup_steps=2, **arguments)
    trainer.train()
    logged = [entry["learning_rate"] / 0.02 for entry in trainer.state.log_history if "loss" in entry]
    assert logged == pytest.approx(rates)
    assert trainer.args.lr_scheduler_type == arguments.get("lr_scheduler_type", "linear")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings from /proc")
@pytest.mark.parametrize("options", [{}, COMPACT, COMPACT | {"offload": True}], ids=["plain", "compact", "offloaded"])
def test_resuming_maps_the_optimizers_file_and_then_lets_go_of_it(job, options):
    trainer = trainers.make_trainer(job, "saved", dtype=torch.bfloat16, **SAVING)
    use_optimizer(trainer, **options)
    trainer.train()
    checkpoint, seen = job.folder / "saved-1" / "checkpoint-2", []

    def is_mapped():
        return str(checkpoint / "optimizer.pt") in Path("/proc/self/maps").read_text()

    def watching(self, state_dict, load=ops.AdamW.load_state_dict):
        values = [value for entry in state_dict["state"].values() for value in entry.values()]
        if values:
            seen.append((is_mapped(), {value.device.type for value in values if torch.is_tensor(value)}))
        load(self, state_dict)

    resumed = trainers.make_trainer(job, dtype=torch.bfloat16)
    use_optimizer(resumed, **options)
    with mock.patch.object(ops.AdamW, "load_state_dict", watching):
        resumed.train(resume_from_checkpoint=str(checkpoint))
    assert seen == [(True, {"cpu"})] and not is_mapped()
    assert_same_bits(weights_of(resumed.model), weights_of(trainer.model))


def test_a_resumed_run_clips_as_its_own_arguments_say(job):
    use_optimizer(trainer := trainers.make_trainer(job, "saved", **SAVING))
    trainer.train()
    use_optimizer(resumed := trainers.make_trainer(job, max_grad_norm=0.0))
    resumed.train(resume_from_checkpoint=str(job.folder / "saved-1" / "checkpoint-2"))
    assert not resumed.optimizer.optimizer.max_grad_norm


@needs_cuda
def test_offloaded_state_stays_off_the_gpu_while_several_ranks_resume(job):
    """With more than one rank, the Trainer would load the file onto the GPU."""

    def with_optimizer():
        layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(32)))
        trainer = transformers.Trainer(layers, transformers.TrainingArguments(str(job.folder), report_to="none"))
        use_optimizer(trainer, offload=True)
        trainer.create_optimizer_and_scheduler(4)
        return trainer

    first, second = with_optimizer(), with_optimizer()
    for param in first.model.parameters():
        param.grad = torch.randn_like(param)
    first.optimizer.step()
    first._save_optimizer_and_scheduler(str(job.folder))
    torch.cuda.reset_peak_memory_stats()
    before, state_bytes = torch.cuda.memory_allocated(), 32 * 512 * 512 * 8
    with mock.patch.object(transformers.TrainingArguments, "world_size", 2):
        second._load_optimizer_and_scheduler(str(job.folder))
    assert torch.cuda.max_memory_allocated() - before < state_bytes / 4
    assert_same_bits(*(each.optimizer.state_dict()["state"] for each in (second, first)))
