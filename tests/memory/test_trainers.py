"""An offloaded model under the tools that own the loop, against the same model on the device."""

import lightning
import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from support.architectures import VOCABULARY, batch, decoder
from support.checking import assert_same_bits
from support.offloading import Stack, assert_same
from transformers import PreTrainedTokenizerFast, PrinterCallback, Trainer, TrainingArguments
from transformers import modeling_utils as modeling

from opforge.accelerator import pinned
from opforge.integrations.transformers import fuse_loss, use_optimizer
from opforge.memory import offload
from opforge.ops import AdamW

pytestmark = pytest.mark.filterwarnings("error:.*(fuse_loss|step_in_backward)")
COMPACT = {"state_dtype": "int8", "master_bits": 24, "min_8bit_size": 1}
DATA = [{name: each[0] for name, each in batch(seed, length=8).items()} for seed in range(16)]


def arguments_for(place, folder, **changes):
    fixed = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "learning_rate": 0.01}
    fixed |= {"save_steps": 2, "logging_steps": 1, "report_to": "none", "disable_tqdm": True, "max_grad_norm": 0.1}
    return fixed | {"output_dir": str(folder), "use_cpu": place.device.type == "cpu"} | changes


def outcome(trainer, options, **resuming):
    trainer.remove_callback(PrinterCallback)
    use_optimizer(trainer, **options)
    trainer.train(**resuming)
    return [trainer.evaluate()["eval_loss"], {name: it.clone() for name, it in trainer.model.state_dict().items()}]


@pytest.mark.parametrize("is_early", [False, True], ids=["accumulating", "in_backward"])
def test_the_trainer_trains_saves_and_resumes(place, tmp_path, is_early):
    options = COMPACT | ({"step_in_backward": True, "clipping": "running", "bucket_bytes": 2000} if is_early else {})

    def run(model, name, **resuming):
        arguments = arguments_for(place, tmp_path / name, gradient_accumulation_steps=2 - is_early)
        trainer = Trainer(fuse_loss(model), TrainingArguments(**arguments), train_dataset=DATA, eval_dataset=DATA[:4])
        return outcome(trainer, options, **resuming)

    resident, offloaded = place.twins(decoder("qwen3", torch.bfloat16))
    expected = run(resident, "resident")
    assert_same_bits(run(offloaded, "offloaded"), expected)
    assert_same_bits(*(load_file(tmp_path / it / "checkpoint-4/model.safetensors") for it in ("offloaded", "resident")))
    resumed = offload(decoder("qwen3", torch.bfloat16), device=place.device)
    assert_same_bits(run(resumed, "resumed", resume_from_checkpoint=str(tmp_path / "offloaded/checkpoint-2")), expected)
    assert all(pinned.holds(each.lm_head.weight) for each in (offloaded, resumed))


def test_trls_sft_trainer(place, tmp_path):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.models.WordLevel({str(at): at for at in range(VOCABULARY)}, "0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2")
    data = datasets.Dataset.from_dict({"input_ids": [each["input_ids"].tolist() for each in DATA]})

    def program(model):
        arguments = trl.SFTConfig(**arguments_for(place, tmp_path, save_strategy="no", bf16=False))
        return outcome(trl.SFTTrainer(model, arguments, None, data, data, tokenizer), {})

    resident, offloaded = place.twins(decoder("llama"))
    heads = []
    offloaded.model.register_forward_hook(lambda *_: heads.append(pinned.holds(offloaded.lm_head.weight)))
    assert_same(resident, offloaded, program)
    # TRL reads the head's weight by itself. From its second call on, that is on the GPU.
    assert heads[1:] and not any(heads[1:]) and pinned.holds(offloaded.lm_head.weight)


def test_accelerate(place, tmp_path):
    def program(model):
        accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16", cpu=place.device.type == "cpu")
        model, optimizer = accelerator.prepare(model, AdamW(model.parameters(), lr=0.01))
        for step in range(6):
            if step == 2:
                accelerator.save_state(tmp_path)
            elif step == 4:
                accelerator.load_state(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(model(step))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
        return [accelerator.unwrap_model(model, keep_fp32_wrapper=False)(9).detach()]

    resident, offloaded = place.twins(Stack(reentrant=False))
    assert_same(resident, offloaded, program)
    assert pinned.holds(offloaded.head.weight)


class Lit(lightning.LightningModule):
    def __init__(self, is_offloaded):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.is_offloaded, self.seen = Stack(), is_offloaded, set()

    def configure_model(self):
        if self.is_offloaded:
            offload(self.model, device=self.trainer.strategy.root_device)

    def training_step(self, seed):
        self.seen.add(pinned.holds(self.model.head.weight))
        return self.model(int(seed))

    def test_step(self, seed):
        self.log("loss", self.training_step(seed), batch_size=1)

    def configure_optimizers(self):
        return AdamW(self.parameters(), lr=0.01)


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightning_fits_resumes_and_tests(place, tmp_path):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    options = quiet | {"accelerator": place.device.type, "accumulate_grad_batches": 2, "gradient_clip_val": 0.05}
    data, results = torch.utils.data.DataLoader(range(4), batch_size=None), []
    for is_offloaded in (False, True):
        (first := lightning.Trainer(max_epochs=1, **options)).fit(Lit(is_offloaded), data)
        first.save_checkpoint(tmp_path / "saved")
        (second := lightning.Trainer(max_epochs=2, **options)).fit(
            model := Lit(is_offloaded), data, ckpt_path=tmp_path / "saved"
        )
        results.append([second.test(model, data, verbose=False), {k: v.clone() for k, v in model.state_dict().items()}])
        assert model.seen == {is_offloaded}
    assert_same_bits(*results)


def test_save_pretrained_writes_straight_from_pinned_memory(place, tmp_path, monkeypatch):
    model, written, save = offload(decoder("qwen3"), device=place.device), {}, modeling.safe_save_file
    monkeypatch.setattr(
        modeling, "safe_save_file", lambda state, *a, **k: (written.update(state), save(state, *a, **k))
    )
    for given in ({}, {"state_dict": model.state_dict()}):
        model.save_pretrained(tmp_path, **given)
        weight, name = model.model.layers[0].mlp.up_proj.weight, "model.layers.0.mlp.up_proj.weight"
        assert written[name].is_cpu and written[name].data_ptr() == pinned.host_view(weight).data_ptr()
        assert_same_bits(type(model).from_pretrained(tmp_path).to(place.device).state_dict(), model.state_dict())
    assert model.state_dict()[name].device == place.device
