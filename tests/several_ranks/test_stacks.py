"""Real process groups and the real libraries. The checks themselves are in the on_*.py modules beside this one."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ranks
from support.backends import needs_cuda


def needs(*packages):
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def on(*worlds):
    """On CPUs at each of these numbers of ranks, and on a GPU at one."""
    gpu = pytest.param("cuda", (1,), marks=needs_cuda, id="cuda")
    return pytest.mark.parametrize(("device", "worlds"), [pytest.param("cpu", worlds, id="cpu"), gpu])


@on(4, 2)
def test_ddp_from_a_cold_cache(tmp_path, device, worlds):
    ranks.run("on_ddp", tmp_path, worlds, device, OPFORGE_CACHE_DIR=tmp_path / "cache")
    assert any((tmp_path / "cache").iterdir())


@on(4, 2)
def test_fsdp(tmp_path, device, worlds, thorough):
    ranks.run("on_fsdp", tmp_path, worlds if thorough else worlds[:1], device)


@on(4, 2, 1)
def test_distributed_checkpoints(tmp_path, device, worlds):
    ranks.run("on_checkpoints", tmp_path, worlds, device)


@on(4, 2)
def test_compact_state(tmp_path, device, worlds):
    ranks.run("on_compact", tmp_path, worlds, device)


@on(4, 2)
def test_stepping_in_backward(tmp_path, device, worlds, thorough):
    ranks.run("on_backward", tmp_path, worlds if thorough else worlds[:1], device)


@on(4)
def test_the_family(tmp_path, device, worlds):
    ranks.run("on_family", tmp_path, worlds, device)


@needs("deepspeed")
@on(2, 4)
def test_deepspeed_with_nothing_compiled(tmp_path, device, worlds, thorough):
    empty, worlds = tmp_path / "extensions", worlds if thorough else worlds[:1]
    ranks.run("on_deepspeed", tmp_path, worlds, device, TORCH_EXTENSIONS_DIR=empty, OPFORGE_CACHE_DIR=None)


@needs("deepspeed")
@on(1)
def test_deepspeeds_own_classes(tmp_path, device, worlds):
    ranks.run("on_deepspeed_classes", tmp_path, worlds, device)


@needs("transformers", "accelerate", "peft", "deepspeed")
@on(2)
def test_trainer_and_accelerate(tmp_path, device, worlds):
    ranks.run("on_trainer", tmp_path, worlds, device)


def run_script(path, *arguments):
    command = [sys.executable, Path(__file__).parents[2] / path, *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=ranks.TIME_LIMIT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@needs("transformers", "accelerate")
@pytest.mark.thorough
def test_the_example_fine_tunes_distilgpt2():
    output = run_script("examples/finetune.py", "--steps=3", "--batch=1", "--length=16")
    assert output.count("opforge ran on: cpu") == 2
    theirs, ours, resumed = map(float, re.search(r"^ +3 +(\S+) +(\S+) +(\S+)$", output, re.MULTILINE).groups())
    assert resumed == ours == pytest.approx(theirs, abs=1e-3)


@needs("transformers", "accelerate")
@pytest.mark.thorough
def test_the_offloaded_example_learns_a_text_and_resumes(tmp_path):
    (text := tmp_path / "text.txt").write_text("Purple otters file taxes.\r\n", "utf-8-sig")

    def run(steps, folder):
        arguments = [f"--steps={steps}", "--lr=3e-4", "--accumulate=2", "--text", text, "--save", tmp_path / folder]
        return run_script("examples/offloaded_finetune.py", *arguments)

    first, last = map(float, re.search(r"loss (\S+) -> (\S+) on cpu", run(3, "whole")).groups())
    assert last < 0.7 * first
    assert "resuming" not in run(2, "resumed") and "resuming from step 2" in run(3, "resumed")
    assert len({(tmp_path / each / "model.safetensors").read_bytes() for each in ("whole", "resumed")}) == 1


@needs("transformers", "peft")
@pytest.mark.thorough
def test_the_fine_tuning_benchmark_trains(tmp_path):
    run_script("benchmarks/finetune.py", "--shrink", "--only", "opforge 4.5B", "--json", tmp_path / "results.json")
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["tokens"] for row in rows] == [16_384, 65_536] and rows[0]["losses"][-1] < rows[0]["losses"][0]


@needs("transformers", "peft")
@pytest.mark.thorough
def test_the_training_benchmark_compares_equal_work(tmp_path):
    run_script("benchmarks/training.py", "--size=tiny", "--rounds=1", "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())["rows"]
    theirs, ours = ([row["loss"] for row in results if row["optimizer"] == name] for name in ("torch fused", "opforge"))
    assert len(ours) == 2 and ours == pytest.approx(theirs, abs=1e-3)


def test_the_quality_benchmark_watches_the_examples_training(tmp_path):
    run_script("benchmarks/quality.py", "--gradients=transformer", "--steps=5", "--json", tmp_path / "results.json")
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert 0 < row["error"]["opforge"] < 0.1
