"""`opforge memory` for a count alone, and the amounts that it reads."""

import pytest
import torch
from support.checking import give_grads

from opforge import ops
from opforge.cli import amounts, main, memory


@pytest.mark.parametrize(
    ("text", "count"),
    [
        *((text, 8 * 10**9) for text in ("8B", "8b", " 8 B\r\n", "8bn", "8G", "8 Billion", "8,000,000,000", "8e9")),
        *((text, 350_000_000) for text in ("350m", "350M", "0.35B", ".35b", "350_000_000", "350 000 000", "3.5E+8")),
        ("1.2e9", 1_200_000_000),
        ("8.03B", 8_030_000_000),
    ],
)
def test_counts_as_people_type_them(text, count):
    assert amounts.read_count(text) == count


@pytest.mark.parametrize(
    "text", ["", "0", "1.5", "1000000000.5", "350.000", "1,5B", "1,235B", "8GB", "8x7B", "1e999", "9" * 5000]
)
def test_what_is_no_count_is_refused(text, capsys):
    assert main(["memory", text]) == 1
    assert "Write it as 8B" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["24", "24GB", "24 GiB", "24g", " 24Gi\r\n", "24.0gb", "24576MiB", "24\N{NO-BREAK SPACE}GB"]
)
def test_sizes_as_people_type_them(text):
    assert amounts.read_size("--gpu", text) == 24 << 30


@pytest.mark.parametrize("text", ["", "GB", "0", "-24", "24,5", "24,564MiB", "24MB", "25769803776", "24 Gbit", "inf"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match=r"--gpu .* Write it as 24, 24GB"):
        amounts.read_size("--gpu", text)


@pytest.mark.parametrize(("flag", "text"), [("--gpu", "4090"), ("--gpu", "24,564"), ("--host", "64000")])
def test_a_cards_name_or_a_count_of_mib_is_not_taken_for_gib(flag, text):
    with pytest.raises(ValueError, match="a product's name or a count of MiB"):
        amounts.read_size(flag, text)
    assert amounts.read_size("--host", "2048") == amounts.read_size("--gpu", "2048GiB") == 2 << 40


def test_lengths_as_people_type_them():
    assert {amounts.read_whole("--tokens", text, 10**6) for text in ("4096", "4k", "4 K", "4,096", "4_096")} == {4096}
    for text in ("0", "4.5", "4.000", "2m", "many"):
        with pytest.raises(ValueError, match=r"--tokens .* from 1 to 1,000,000"):
            amounts.read_whole("--tokens", text, 10**6)


def test_the_table(capsys):
    assert main(["memory", "8", "B"]) == 0
    rows = {line[:22].strip(): line[22:].split() for line in capsys.readouterr().out.splitlines()[2:11]}
    assert rows["recipe"] == ["weights", "gradients", "state", "device", "host"]
    assert rows["fp32"] == ["29.80", "29.80", "59.60", "119.21", "0.00"]
    assert rows["offloaded"] == ["14.90", "0.00", "0.47", "15.37", "22.35"]


@pytest.mark.parametrize(
    ("name", "cls", "options"),
    [
        ("fp32", ops.AdamW, {}),
        ("masters", ops.AdamW, {"master_weights": True}),
        ("bf16", ops.AdamW, {"stochastic_rounding": True}),
        ("compact", ops.AdamW, {"state_dtype": "int8", "master_bits": 24}),
        ("AdamW8bit", ops.AdamW8bit, {}),
        ("offloaded", ops.AdamW, {"state_dtype": "int8", "master_bits": 24, "step_in_backward": True}),
    ],
)
def test_its_bytes_are_those_of_real_optimizers(name, cls, options):
    param = torch.nn.Parameter(torch.randn(128, 128, dtype=torch.float32 if name == "fp32" else torch.bfloat16))
    optimizer, recipe = cls([param], **options), memory.RECIPES[name]
    give_grads([param])
    optimizer.step()
    state = sum(value.nbytes for key, value in optimizer.state[param].items() if key != "step")
    held = (param.nbytes, 0 if param.grad is None else param.grad.nbytes, state)
    assert [each / param.numel() for each in held] == [recipe.weights, recipe.gradients, recipe.state + recipe.host]
