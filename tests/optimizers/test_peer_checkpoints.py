"""Checkpoints that bitsandbytes and FlashOptim wrote, through tests/checkpoints/save_peers.py."""

from functools import partial
from pathlib import Path

import pytest
import torch

from opforge import ops
from opforge.ops.compat.quantized import decoded, is_quantized

FOLDER = Path(__file__).parents[1] / "checkpoints"
NESTED = "__bnb_optimizer_quant_state__"
ADAMW_CASES = [
    ("bitsandbytes", "adamw"),
    ("bitsandbytes", "adamw, 32-bit state"),
    ("flashoptim", "adamw"),
    ("flashoptim", "adamw, 32-bit master"),
    ("flashoptim", "adamw, unquantized"),
    ("flashoptim", "adamw, fp16"),
]
ONE_STATE_CASES = [(library, name) for library in ("bitsandbytes", "flashoptim") for name in ("lion", "sgd")]


def read(library, name="adamw"):
    return torch.load(FOLDER / f"{library}.pt", weights_only=True)["cases"][name]


def first_entry(library, name="adamw"):
    """Flat, as older versions of bitsandbytes save it, and with its weight."""
    case = read(library, name)
    entry = case["state_dict"]["state"][0]
    return entry | entry.pop(NESTED, {}), case["weights"][0]


def assert_decodes_as(ours, theirs):
    assert ours.keys() - {"step"} == theirs.keys()
    for key, values in theirs.items():
        # A master's correction is a small part of it, so only its last bit may differ.
        torch.testing.assert_close(ours[key], values, rtol=2**-23 if key == "master" else 2e-6, atol=0)


def distance(ours, theirs):
    return ((ours.cpu().float() - theirs.float()).norm() / theirs.float().norm()).item()


@pytest.mark.parametrize("told_the_width", [True, False])
@pytest.mark.parametrize(("library", "name"), ADAMW_CASES + ONE_STATE_CASES)
def test_decoding_equals_the_librarys_own(library, name, told_the_width):
    case = read(library, name)
    width = case["state_dict"]["param_groups"][0].get("master_bytewidth") if told_the_width else None
    for index, (weight, theirs) in enumerate(zip(case["weights"], case["decoded"], strict=True)):
        entry = case["state_dict"]["state"][index]
        assert is_quantized(entry)
        ours = decoded(entry, weight, "w", [key for key in theirs if key != "master"], width)
        assert_decodes_as(ours, theirs)
        assert ours.get("step") == entry.get("step")
        assert not is_quantized(ours)


@pytest.mark.parametrize("library", ["bitsandbytes", "flashoptim"])
def test_a_flat_entry_decodes_untouched_and_keeps_a_wrappers_keys(library):
    entry, weight = first_entry(library)
    ours = decoded(entry | {"note": 7}, weight, "w")
    assert ours.pop("note") == 7
    assert_decodes_as(ours, read(library)["decoded"][0])
    torch.testing.assert_close((entry, weight), first_entry(library), rtol=0, atol=0)


@pytest.mark.parametrize("block", [64, 2048, 4096, 8192])
def test_the_block_size_of_bitsandbytes_is_inferred(block):
    entry, weight = first_entry("bitsandbytes")
    blocks = torch.arange(weight.numel()).view(weight.shape) // block
    entry["absmax1"] = torch.rand(int(blocks.max()) + 1)
    expected = entry["qmap1"][entry["state1"].long()] * entry["absmax1"][blocks]
    assert torch.equal(decoded(entry, weight, "w")["exp_avg"], expected)


def test_masters_of_zero_and_infinite_weights_stay_sane():
    weight = torch.tensor([0.0, torch.inf, -torch.inf, 1.0, -3.0], dtype=torch.bfloat16)
    master = decoded({"error_bits": torch.full_like(weight, -127)}, weight, "w")["master"]
    assert master.tolist() == pytest.approx([0, torch.inf, -torch.inf, 1 - 2**-8, -3 - 2**-7], rel=0, abs=1e-38)


@pytest.mark.parametrize(
    ("library", "key", "damage", "cause"),
    [
        ("bitsandbytes", "absmax2", None, "no absmax2"),
        ("bitsandbytes", "state2", None, "state1 alone, but this optimizer keeps exp_avg, exp_avg_sq"),
        ("bitsandbytes", "absmax1", lambda scales: scales[:-1], "absmax1 has shape"),
        ("bitsandbytes", "qmap1", lambda levels: levels[:16], "qmap1 is not a table"),
        ("bitsandbytes", "state1", lambda codes: torch.stack([codes, codes]), "state1 has shape"),
        ("bitsandbytes", "state1", lambda codes: codes.T.contiguous().T, "state1 is not contiguous"),
        ("bitsandbytes", "state1", torch.Tensor.bfloat16, "state1 is torch.bfloat16"),
        ("bitsandbytes", "state1", torch.Tensor.tolist, "state1 is not a dense"),
        ("flashoptim", "exp_avg::scales", None, "no exp_avg::scales"),
        ("flashoptim", "exp_avg::quantized", None, "no exp_avg::quantized"),
        ("flashoptim", "exp_avg::scales", lambda scales: scales[:-1], "exp_avg::scales has shape"),
        ("flashoptim", "exp_avg::scales", torch.Tensor.float, "exp_avg::scales is torch.float32"),
        ("flashoptim", "exp_avg_sq::quantized", torch.Tensor.char, "exp_avg_sq::quantized is torch.int8"),
        ("flashoptim", "error_bits", torch.Tensor.flatten, "error_bits has shape"),
        ("flashoptim", "error_bits", torch.Tensor.half, "do not belong to a parameter of torch.bfloat16"),
        ("flashoptim", "error_bits", lambda errors: errors / 2, "not whole numbers"),
    ],
)
def test_damage_is_refused_with_its_cause(library, key, damage, cause):
    entry, weight = first_entry(library)
    value = entry.pop(key)
    with pytest.raises(ValueError, match=f"layer 3.*{cause}"):
        decoded(entry | ({key: damage(value)} if damage else {}), weight, "layer 3", master_bytewidth=3)


@pytest.mark.parametrize("library", ["bitsandbytes", "flashoptim"])
def test_adams_state_is_refused_for_lion(library):
    with pytest.raises(ValueError, match=r"layer 3.*this optimizer keeps exp_avg\."):
        decoded(*first_entry(library), "layer 3", ["exp_avg"])


def resume(make, case, backend):
    params = [weight.to(backend.device, copy=True).requires_grad_() for weight in case["weights"]]
    optimizer = make(params)
    optimizer.load_state_dict(case["state_dict"])
    return optimizer, params


def assert_steps_as_the_library(optimizer, params, case, backend):
    for param, grad in zip(params, case["next_grads"], strict=True):
        param.grad = grad.to(backend.device)
    optimizer.step()
    backend.assert_ran(optimizer)
    for param, before, after in zip(params, case["weights"], case["next_weights"], strict=True):
        assert distance(param.cpu().float() - before.float(), after.float() - before.float()) < 0.06


ADAMWS = {
    "plain": ops.AdamW,
    "compact": partial(ops.AdamW, state_dtype="int8", master_bits=24),
    "AdamW8bit": lambda params: ops.AdamW8bit(params),
}


@pytest.mark.parametrize("kind", ADAMWS)
@pytest.mark.parametrize(("library", "name"), ADAMW_CASES)
def test_adamw_resumes(library, name, kind, backend):
    case = read(library, name)
    optimizer, params = resume(ADAMWS[kind], case, backend)
    for param, theirs in zip(params, case["decoded"], strict=True):
        ours = optimizer.full_state(param)
        assert distance(ours["exp_avg"], theirs["exp_avg"]) < 0.05
        assert distance(ours["exp_avg_sq"], theirs["exp_avg_sq"]) < 0.1
        if kind == "compact" and "master" in theirs:
            assert distance(ours["master"], theirs["master"]) < 2**-14  # the weights alone are 2^-9 away
    assert_steps_as_the_library(optimizer, params, case, backend)


@pytest.mark.parametrize(("library", "name"), ONE_STATE_CASES)
def test_lion_and_sgd_resume(library, name, backend):
    case = read(library, name)
    make = {"lion": ops.FusedLion, "sgd": partial(ops.FusedSGD, lr=1.0, momentum=0.1)}[name]
    assert_steps_as_the_library(*resume(partial(make, state_dtype="float32"), case, backend), case, backend)
