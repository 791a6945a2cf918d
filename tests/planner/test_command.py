"""`opforge memory` for a job."""

import json
import re

import huggingface_hub
import pytest
import torch
import transformers
from support import bus_stand_in
from support.architectures import batch, decoder

from opforge.accelerator import get_accelerator, pinned
from opforge.cli import main
from opforge.planner import models, rehearsal
from opforge.planner.plan import Job, Planner
from opforge.planner.recipes import RECIPES, Offloading

LARGE = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 32_768, "num_hidden_layers": 4}
LARGE |= {"vocab_size": 32_000, "max_position_embeddings": 65_536}
"""4.8B parameters in few layers, which are quick to follow."""


@pytest.fixture(autouse=True)
def keeping_the_verbosity():
    level = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(level)


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LARGE))
    return path


@pytest.fixture
def plan(capsys):
    def run(*arguments):
        assert main(["memory", *map(str, arguments), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        return found | {"recipes": {each["name"]: each for each in found["recipes"]}}

    return run


@pytest.mark.parametrize(
    ("gpu", "host", "more", "best"),
    [
        (80, 64, [], "no checkpoints"),
        (40, 64, ["--batch", 2], "compact"),
        (31, 64, [], "in backward"),
        (31, 64, ["--accumulate", 2], "offloaded model"),
        (16, 16, [], "offloaded model, Adafactor"),
        (12, 64, ["--lora", 8, "--batch", 2], "offloaded model"),
        (2, 64, [], None),
    ],
)
def test_the_best_recipe_is_the_first_that_fits(plan, config, gpu, host, more, best):
    found = plan(config, "--gpu", gpu, "--host", host, *more)
    fitting = [each for each in found["recipes"].values() if each["fits"]]
    assert found["best"] == best == next((each["name"] for each in fitting), None)
    assert all(each["gpu_bytes"] < gpu << 30 and each["host_bytes"] <= host << 30 for each in fitting)
    assert ("in backward" in found["recipes"]) == ("--accumulate" not in more and "--lora" not in more)


def test_a_larger_card_keeps_more_blocks_and_long_sequences_park_their_inputs(plan, config):
    small, large = (plan(config, "--gpu", size, "--host", 64)["recipes"]["offloaded model"] for size in (16, 32))
    assert small["gpu_blocks"] < large["gpu_blocks"] and small["host_bytes"] > large["host_bytes"]
    config.write_text(json.dumps(LARGE | {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 24}))
    assert plan(config, "--tokens", "64k", "--batch", 4, "--gpu", 16, "--host", 64)["recipes"]["offloaded model"][
        "activations"
    ]


def test_what_it_advises_does_fit(plan, config, capsys):
    assert main(["memory", str(config), "--batch", "16", "--gpu", "16", "GiB", "--host", "64gb"]) == 0
    card, smaller = capsys.readouterr().out.split("Nothing fits. Any one of these would:\n")[1].splitlines()
    size = int(re.fullmatch(r'  a card of (\d+) GiB, for ".*"', card)[1])
    assert plan(config, "--batch", 16, "--gpu", size, "--host", 64)["best"] is not None
    assert plan(config, "--batch", 16, "--gpu", size - 1, "--host", 64)["best"] is None
    flags, name = re.fullmatch(r'  (--tokens 4096 --batch 1 --accumulate 16), for "(.*)"', smaller).groups()
    assert plan(config, *flags.split(), "--gpu", 16, "--host", 64)["best"] == name


def test_a_folder_a_file_and_a_name_are_alike(plan, config, monkeypatch):
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda name, file: {"some/model": config.parent}[name] / file
    )
    expected = plan(config, "--host", 64)["recipes"]
    config.write_bytes(json.dumps(LARGE, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    assert [plan(each, "--host", 64)["recipes"] for each in (config.parent, "some/model")] == [expected] * 2


@pytest.mark.parametrize("count", [10**7, 135 * 10**6, 8 * 10**9])
def test_a_count_stands_for_a_llama_of_that_size(count):
    assert models.like_llama(count, None).on_meta.num_parameters() == pytest.approx(count, rel=0.01)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "has no model_type"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "runs no code"),
        ({"model_type": "resnet"}, "learn from text"),
        (LARGE | {"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
        (LARGE | {"hidden_size": "wide"}, "cannot make a model"),
        ({"model_type": "whisper", "is_encoder_decoder": True}, "learn from text"),
        (None, "is missing"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_refused(config, capsys, content, message):
    config.unlink() if content is None else config.write_text(content if type(content) is str else json.dumps(content))
    assert main(["memory", str(config.parent)]) == 1
    assert message in capsys.readouterr().err


def test_configurations_as_transformers_saves_them(tmp_path):
    transformers.AutoConfig.for_model("mamba2", num_hidden_layers=1).save_pretrained(tmp_path)
    assert models.named(str(tmp_path), None).on_meta.config.time_step_limit[1] == float("inf")
    transformers.AutoConfig.for_model("mpt", n_layers=1).to_json_file(other := tmp_path / "other.json")
    model = models.named(str(other), None)
    assert (model.longest_sequence, model.source) == (2048, None)


def test_a_layer_that_loops_over_the_tokens_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(rehearsal, "_MOST_OPERATORS_OF_A_STOP", 200)
    decoder("mamba").config.save_pretrained(tmp_path)
    assert main(["memory", str(tmp_path)]) == 1
    assert "loops over the tokens" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["mamba", "phimoe"])
def test_a_model_whose_linear_layers_cannot_all_be_adapted_is_refused_by_that_cause(tmp_path, capsys, kind):
    transformers.AutoConfig.for_model(kind, num_hidden_layers=1).save_pretrained(tmp_path)
    assert main(["memory", str(tmp_path), "--tokens", "8", "--lora", "4"]) == 1
    assert re.search(r"--lora .* every linear layer.* number of its parameters", capsys.readouterr().err)


def test_an_unknown_name_and_an_absurd_job_are_refused(config, capsys, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, _: {}[name])
    assert main(["memory", "no/model"]) == main(["memory", str(config), "--batch", "4096"]) == 1
    first, second = capsys.readouterr().err.splitlines()
    assert "'no/model' is no file" in first and "Use --accumulate" in second


@pytest.mark.skipif(get_accelerator().device_name() != "cpu", reason="test_peaks.py runs them on a GPU")
@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda each: each.name)
def test_each_printed_program_trains(tmp_path, monkeypatch, recipe, lora):
    decoder("llama").save_pretrained(folder := tmp_path / 'it\'s "mine"')
    monkeypatch.setattr(pinned, "SMALLEST_BYTES", 256)
    bus_stand_in.route_cpu_tensors(monkeypatch)
    recipe, names = recipe._replace(offloading=recipe.offloading and Offloading(1, True, True)), {}
    exec(Planner(models.named(str(folder), lora)).program(recipe, Job(20)), names)
    model, optimizer, losses = names["model"], names["optimizer"], []
    optimizer.param_groups[0]["lr"] = 0.01
    for _ in range(3):
        losses.append(loss := model(**batch()).loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] and optimizer.backends == {"cpu"} and model.dtype == torch.bfloat16
    assert any(map(pinned.holds, model.parameters())) == (recipe.offloading is not None)
    assert model.is_gradient_checkpointing == recipe.checkpoints
