"""Tools from the package registry, unedited, in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

RUN = [sys.executable, "-m", "opforge", "run"]
TOOLS = Path(sys.executable).parent
DIFFUSION = Path(__file__).with_name("programs") / "train_diffusion.py"


def finish(*command, folder):
    # With no fallback, a program that ends well has run our kernels.
    settings = {"OPFORGE_FALLBACK": "never", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "home")}
    settings["PATH"] = os.pathsep.join([str(TOOLS), os.environ["PATH"]])
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "opforge: warning" not in done.stderr
    return done


def test_a_process_that_the_program_starts_gets_our_optimizer(tmp_path):
    (tmp_path / "child.py").write_text(
        "import pickle, torch\nfrom torch.optim.adamw import AdamW\n"
        "optimizer = pickle.loads(pickle.dumps(AdamW(torch.nn.Linear(2, 2).parameters())))\n"
        "print(type(optimizer).__module__, optimizer.defaults['state_dtype'], *optimizer.backends)"
    )
    (tmp_path / "parent.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'], check=True)"
    )
    done = finish(*RUN, "--set", "state_dtype=fp32", "parent.py", folder=tmp_path)
    assert done.stdout == "opforge.ops.adam float32 cpu\n"


@pytest.mark.thorough
def test_each_rank_of_torchrun_gets_our_optimizer(tmp_path):
    (tmp_path / "job.py").write_text("import torch\ntorch.optim.SGD(torch.nn.Linear(2, 2).parameters())")
    done = finish(TOOLS / "torchrun", "--standalone", "--nproc_per_node=2", *RUN[1:], "job.py", folder=tmp_path)
    assert done.stderr.count("torch.optim.SGD is now opforge.ops.SGD()") == 2


@pytest.mark.thorough
def test_a_diffusers_script_under_accelerate_that_asks_for_bitsandbytes(tmp_path):
    def train(*command):
        return json.loads(finish(*command, folder=tmp_path).stdout.splitlines()[-1])

    launch = [TOOLS / "accelerate", "launch", "--cpu"]
    theirs = train(*launch, DIFFUSION, "--checkpoint=theirs")
    ours = train(*RUN, *launch, DIFFUSION, "--checkpoint=ours")
    resumed = train(*launch, "-m", "opforge", "run", DIFFUSION, "--checkpoint=ours", "--resume")
    taken_over = train(*RUN, DIFFUSION, "--checkpoint=theirs", "--resume")
    assert (theirs["backends"], ours["backends"], resumed["backends"]) == ([], ["cpu"], ["cpu"])
    assert resumed["losses"] == ours["losses"][4:]
    # The two libraries have different 8-bit encodings.
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=0.01)
    assert taken_over["losses"] == pytest.approx(theirs["losses"][4:], rel=0.01)
    assert ours["losses"][-1] < 0.9 * ours["losses"][0]


def write_language_job(folder):
    words = ["<unk>", "<eos>", *"abcdefghijklmnopqrstuvwxyz"]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"unk_token": "<unk>", "eos_token": "<eos>", "pad_token": "<eos>"}
    PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(words), eos_token_id=1, **sizes)).save_pretrained(folder / "model")
    (folder / "data").mkdir()
    rows = (json.dumps({"text": " ".join(words[2 + at % 9 :][: 8 + at % 5])}) for at in range(64))
    (folder / "data" / "train.jsonl").write_text("\n".join(rows))


LANGUAGE_FLAGS = (
    "--use_cpu=True --bf16=False --fp16=False --report_to=none --max_steps=4 --save_steps=2 --logging_steps=1 "
    "--gradient_accumulation_steps=2 --learning_rate=1e-2 --adam_epsilon=1e-4"
)
TRL = "trl sft --model_name_or_path=model --dataset_name=data --dtype=float32"
SWIFT = (
    "swift pt --model=model --model_type=llama --template=llama --dataset=data/train.jsonl --torch_dtype=float32 "
    "--tuner_type=full --add_version=False --check_model=False --dataloader_num_workers=0"
)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("tool", "flags"),
    [(TRL, []), (f"{TRL} --loss_type=nll", ["--fuse-loss", "--offload"]), (SWIFT, [])],
    ids=["trl", "trl_with_flags", "swift"],
)
def test_a_command_line_trains_as_by_itself_and_resumes(tmp_path, tool, flags):
    # ms-swift reads a flag's value only from the next word.
    name, *command = f"{tool} {LANGUAGE_FLAGS}".replace("=", " ").split()
    if not (TOOLS / name).exists():
        pytest.skip(f"{name} is not installed beside this Python")
    write_language_job(tmp_path)
    finish(TOOLS / name, *command, "--output_dir", "theirs", folder=tmp_path)
    done = finish(*RUN, *flags, name, *command, "--output_dir", "ours", folder=tmp_path)
    assert "torch.optim.AdamW is now opforge.ops.AdamW(" in done.stderr
    resuming = ["--output_dir", "resumed", "--resume_from_checkpoint", "ours/checkpoint-2"]
    finish(*RUN, *flags, name, *command, *resuming, folder=tmp_path)

    runs = [tmp_path / name / "checkpoint-4" for name in ("theirs", "ours", "resumed")]
    logs = [json.loads((run / "trainer_state.json").read_text())["log_history"] for run in runs]
    theirs, ours, resumed = ([row["loss"] for row in log] for log in logs)
    assert resumed == ours == pytest.approx(theirs, rel=1e-5)
    theirs, ours, resumed = (load_file(run / "model.safetensors") for run in runs)
    torch.testing.assert_close(resumed, ours, rtol=0, atol=0)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
