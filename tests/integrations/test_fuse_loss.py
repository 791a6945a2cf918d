"""A model with `fuse_loss` against the same model without."""

import copy
import gc
import inspect
import io
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from support.architectures import DECODERS, VOCABULARY, batch, decoder
from support.backends import DEVICES
from support.losses import LargestTensor, kernel_calls, relative_error, without_logits
from support.trainers import make_trainer
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import T5Config, T5ForConditionalGeneration

from opforge.integrations.transformers import fuse_loss
from opforge.ops import AdamW

pytestmark = pytest.mark.filterwarnings("error:.*fuse_loss")
TOLERANCE = {"rtol": 1e-4, "atol": 2e-6}


def twins(model):
    return model, fuse_loss(copy.deepcopy(model))


def outcome(model, inputs, loss_of=lambda outputs: outputs.loss):
    torch.manual_seed(1)
    model.zero_grad()
    (loss := loss_of(model(**inputs))).backward()
    return {"loss": loss} | {name: param.grad for name, param in model.named_parameters() if param.grad is not None}


def assert_same_and_fused(plain, fused, inputs):
    with kernel_calls() as calls, without_logits():
        actual = outcome(fused, inputs)
    assert calls.call_count == 1
    torch.testing.assert_close(actual, outcome(plain, inputs), **TOLERANCE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DECODERS)
def test_each_architecture(name, device):
    plain, fused = twins(decoder(name).to(device))
    inputs = batch(device=device)
    assert_same_and_fused(plain, fused, inputs)
    assert_same_and_fused(plain, fused, inputs | {"num_items_in_batch": torch.tensor(77)})
    assert torch.equal(fused.eval()(**inputs).logits, plain.eval()(**inputs).logits)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_no_tensor_is_as_large_as_the_logits(name):
    models, inputs, largest = twins(decoder(name)), batch(), []
    for model in models:
        with LargestTensor() as watch, without_logits():
            model(**inputs).loss.backward()
        largest.append(watch.elements)
    assert largest[1] == VOCABULARY * 16 < largest[0] == VOCABULARY * inputs["labels"].numel()


def test_an_encoder_decoder():
    config = T5Config(vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=24, num_layers=1, decoder_start_token_id=0)
    assert_same_and_fused(*twins(T5ForConditionalGeneration(config)), batch())


def test_labels_by_position_shifted_labels_and_tuples():
    plain, fused = twins(decoder("llama"))
    inputs = batch()
    assert_same_and_fused(plain, fused, inputs | {"shift_labels": batch(1)["labels"]})
    arguments = [inputs.get(name) for name in inspect.signature(fused.forward).parameters][:6]
    with kernel_calls() as calls:
        torch.testing.assert_close(*(model(*arguments, return_dict=False)[:2] for model in (fused, plain)))
    assert calls.called


@pytest.mark.parametrize("count", [None, 5])
def test_every_label_ignored(count):
    plain, fused = twins(decoder("llama"))
    inputs = batch() | {"labels": torch.full((3, 20), -100), "num_items_in_batch": count}
    torch.testing.assert_close(outcome(fused, inputs), outcome(plain, inputs), equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_autocast", [False, True])
def test_in_16_bits_it_is_as_close_to_fp32_as_the_models_own(is_autocast, device):
    precise, inputs = decoder("gemma2", torch.bfloat16).float().to(device), batch(device=device)
    expected, errors = outcome(precise, inputs), []
    for model in twins(copy.deepcopy(precise).to(torch.float32 if is_autocast else torch.bfloat16)):
        with torch.autocast(device, torch.bfloat16, enabled=is_autocast):
            actual = outcome(model, inputs)
        assert actual["loss"].dtype == torch.float32
        errors.append(sum(relative_error(actual[name].detach(), each.detach()) for name, each in expected.items()))
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("is_fused_first", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 6, "lora_dropout": 0.2},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["frozen_head", "adapted_head", "saved_head"],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_lora(options, is_fused_first):
    def adapted(model):
        return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **options))

    fused = adapted(fuse_loss(decoder("granite"))) if is_fused_first else fuse_loss(adapted(decoder("granite")))
    assert_same_and_fused(adapted(decoder("granite")), fused, batch())


def with_head(change):
    model = decoder("llama")
    model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
    return model


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def with_hook(logits):
    logits.register_hook(lambda gradient: 2 * gradient)
    return logits


OTHER_HEADS = {
    "relu": torch.relu,
    "in_place": lambda logits: logits.mul_(2),
    "offset": lambda logits: logits + 1,
    "by_class": lambda logits: logits * torch.linspace(1, 2, VOCABULARY),
    "two_caps": lambda logits: logits.tanh().tanh(),
    "negative_cap": lambda logits: -2 * logits.tanh(),
    "partly_detached": lambda logits: logits + logits.detach(),
    "own_backward": Reversed.apply,
    "gradient_hook": with_hook,
    "transposed": lambda logits: logits.transpose(0, 1).reshape(logits.shape),
}


@pytest.mark.parametrize("name", OTHER_HEADS)
def test_a_head_that_does_something_else_keeps_its_own_path_and_says_so_once(name):
    plain, fused = twins(with_head(OTHER_HEADS[name]))
    with pytest.warns(UserWarning, match="keeps its own logits") as caught, kernel_calls() as calls:
        for seed in range(2):
            torch.testing.assert_close(outcome(fused, batch(seed)), outcome(plain, batch(seed)))
    assert len(caught) == 1 and not calls.called


def test_a_head_that_is_no_linear_layer():
    model = decoder("llama")
    model.lm_head = torch.nn.Sequential(model.lm_head)
    with pytest.warns(UserWarning, match="no plain linear layer"):
        torch.testing.assert_close(*(outcome(each, batch()) for each in twins(model)))


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written_through_a_view(logits):
    doubled, rows = logits * 2, logits.view(-1, VOCABULARY)
    rows[0] = 0
    return torch.stack([logits, doubled])


READS = {
    "argmax": lambda logits: logits.argmax(-1),
    "numpy": lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
    "list": lambda logits: torch.tensor(logits[0, :2].tolist()),
    "text": lambda logits: torch.tensor([*repr(logits.detach()).encode()]),
    "saved": lambda logits: saved_and_loaded(logits.detach()),
    "copied": lambda logits: copy.deepcopy(logits.detach()),
    "joined": lambda logits: torch.cat([logits, logits[:, :-1].contiguous().half()], dim=1),
    "cloned": lambda logits: torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits.detach().clone())),
    "written": written_through_a_view,
    "reshaped_in_place": lambda logits: logits.detach().transpose_(0, 1).unsqueeze_(0).clone(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_whoever_reads_the_logits_gets_them(mode):
    plain, fused = twins(decoder("granite"))
    for name, read in READS.items():
        with mode(), kernel_calls() as calls:
            assert torch.equal(read(fused(**batch()).logits), read(plain(**batch()).logits)), name
        assert calls.call_count == 1


@pytest.mark.parametrize("options", [{}, {"step_in_backward": True, "bucket_bytes": 1}], ids=["after", "in_backward"])
def test_logits_that_are_read_after_the_step_are_those_of_the_forward_pass(options):
    model = fuse_loss(decoder("qwen3"))
    optimizer = AdamW(model.parameters(), lr=0.1, **options)
    for seed in range(3):
        with torch.no_grad():
            expected = model(batch(seed)["input_ids"]).logits
        outputs = model(**batch(seed))
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert torch.equal(outputs.logits, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_later_writes_to_a_frozen_head_or_to_its_input(mode):
    plain, fused = twins(decoder("llama").requires_grad_(False))
    with mode():
        first, second = (fused(**batch(), output_hidden_states=True) for _ in range(2))
        fused.lm_head.weight.data.zero_()
        second.hidden_states[-1].zero_()
    assert torch.equal(first.logits, plain(**batch()).logits)
    with pytest.raises(RuntimeError, match="overwritten since") if mode is torch.no_grad else nullcontext():
        assert torch.equal(second.logits, first.logits)


def test_what_is_asked_of_the_logits_gradient_afterwards():
    plain, fused = twins(decoder("llama"))
    with pytest.warns(UserWarning, match="will not see it"):
        fused(**batch()).logits.retain_grad()
    grads = []
    for model in (plain, fused):
        logits = model.requires_grad_(False)(**batch()).logits.requires_grad_()
        grads += torch.autograd.grad(functional.cross_entropy(logits.flatten(0, 1), torch.arange(60)), logits)
    assert torch.equal(*grads)


def test_training_without_labels_says_that_nothing_is_fused():
    with pytest.warns(UserWarning, match="without `labels`"):
        fuse_loss(decoder("llama")).train()(batch()["input_ids"])


def test_transforms_keep_the_models_own_path():
    def gradients(model):
        loss_of = lambda params: torch.func.functional_call(model, params, (), batch()).loss  # noqa: E731
        return torch.func.grad(loss_of)(dict(model.named_parameters()))

    torch.testing.assert_close(*map(gradients, twins(decoder("llama"))))


def test_logits_that_are_sent_to_another_device_still_wait():
    logits = fuse_loss(decoder("llama"))(**batch()).logits
    assert logits.to("meta").is_meta and logits.deferral.reader is None


def test_threads_and_replicas():
    plain, fused = twins(decoder("llama"))
    both_are_in_the_head = threading.Barrier(2, timeout=60)
    with fused.lm_head.register_forward_pre_hook(lambda *_: (both_are_in_the_head.wait(), None)[1]):
        losses = list(ThreadPoolExecutor(2).map(lambda seed: fused(**batch(seed)).loss, range(2)))
    torch.testing.assert_close(losses, [plain(**batch(seed)).loss for seed in range(2)])
    replica = fused._replicate_for_data_parallel()
    replica.lm_head = plain.lm_head = torch.nn.Linear(16, VOCABULARY)
    torch.testing.assert_close(replica(**batch()).loss, plain(**batch()).loss)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda outputs: outputs.loss + outputs.logits.logsumexp(-1).square().mean(),
        lambda outputs: functional.cross_entropy(outputs.logits[:, 2:5].flatten(0, 1), torch.arange(9)),
        lambda outputs: functional.cross_entropy(outputs.logits[0], torch.arange(20), torch.rand(VOCABULARY)),
        lambda outputs: checkpoint(
            lambda it: functional.cross_entropy(it[0:1].view(20, -1), torch.arange(20)) + it.square().mean(),
            outputs.logits,
            use_reentrant=False,
        ),
    ],
    ids=["added", "own_rows", "weighted", "checkpointed"],
)
def test_a_users_own_loss_on_the_logits(loss_of):
    plain, fused = twins(decoder("gemma2"))
    torch.testing.assert_close(outcome(fused, batch(), loss_of), outcome(plain, batch(), loss_of), **TOLERANCE)


def test_dropped_outputs_are_freed_at_once_and_collected_ones_hold_no_weights():
    model, inputs = fuse_loss(decoder("llama")), batch(rows=1, length=4)
    gc.disable()
    try:
        outputs = model(**inputs)
        loss, copied = outputs.loss, weakref.ref(outputs.logits.deferral.products[0].tensors[1])
        del outputs
        assert copied() is None and loss.requires_grad
    finally:
        gc.enable()
    collected = [model(**inputs).logits.detach() for _ in range(5)]
    assert [len(each.deferral.products) for each in collected] == [0, 0, 0, 1, 1]


def test_without_labels_and_in_generate_nothing_changes():
    plain, fused = twins(decoder("llama").eval())
    tokens = batch()["input_ids"]
    assert type(fused(tokens).logits) is torch.Tensor
    assert torch.equal(*(model.generate(tokens, max_new_tokens=3, do_sample=False) for model in (plain, fused)))


def test_copies_repeats_and_failures():
    plain, fused = twins(decoder("llama"))
    copied = copy.deepcopy(fuse_loss(fused))
    fused.lm_head.weight.data.zero_()
    with pytest.raises(IndexError, match="out of range"):
        copied(**batch() | {"labels": torch.full((3, 20), VOCABULARY)})
    assert_same_and_fused(plain, copied, batch())
    assert type(copied) is type(plain) and not copied.lm_head._forward_hooks


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_accelerates_mixed_precision(is_fused_first):
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    model = decoder("llama")
    model = accelerator.prepare(fuse_loss(model)) if is_fused_first else fuse_loss(accelerator.prepare(model))
    with kernel_calls() as calls, LargestTensor() as watch:
        outputs = model(**batch())
    assert calls.call_args.args[0].dtype == torch.bfloat16 and watch.elements == VOCABULARY * 16
    assert torch.equal(outputs.logits, model.eval()(batch()["input_ids"]).logits)
    with kernel_calls() as calls:
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch())
    assert calls.called == is_fused_first


@pytest.mark.parametrize("lora", [False, True])
def test_the_trainer_with_accumulation_and_metrics(tmp_path, lora):
    results = []
    for change in (lambda model: model, fuse_loss):
        trainer = make_trainer(SimpleNamespace(device="cpu", folder=tmp_path, world=1), lora=lora)
        trainer.compute_metrics = lambda seen: {"mean_logit": float(seen.predictions.mean())}
        change(trainer.model)
        with kernel_calls() as calls:
            trainer.train()
        assert calls.call_count == (8 if change is fuse_loss else 0)
        metrics = trainer.evaluate()
        logged = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]
        results.append([logged, metrics["eval_loss"], metrics["eval_mean_logit"], trainer.model.state_dict()])
    torch.testing.assert_close(*results, **TOLERANCE)


def test_compiled_layers_are_fused_and_a_model_that_is_compiled_whole_says_so():
    torch.compiler.reset()
    plain, fused = twins(decoder("llama", num_hidden_layers=1, use_cache=False))
    with pytest.warns(UserWarning, match="compiled whole"):
        loss = torch.compile(fused, backend="eager")(**batch()).loss
    torch.testing.assert_close(loss, plain(**batch()).loss)
    fused.model.compile(backend="eager")
    with warnings.catch_warnings(action="ignore"):
        assert_same_and_fused(plain, fused, batch())


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(2, 2), lambda: "gpt2", lambda: decoder("llama").model])
def test_a_model_without_a_head_is_refused(make):
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        fuse_loss(make())
