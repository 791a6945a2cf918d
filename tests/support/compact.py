"""Checks every element of every step with compact state. The reference starts from what was stored."""

import torch

from support.checking import MATH_ULPS, Checked, assert_rounded, exact

BLOCK = 128
EIGHT_BIT = {"state_dtype": "int8", "min_8bit_size": 0}
COMPACT = {**EIGHT_BIT, "master_bits": 24}


def encodings(state):
    """By slot, what its key says after the colon."""
    parts = (key.partition(":") for key in state)
    return {name: encoding for name, _, encoding in parts if encoding not in ("", "blocks")}


def over_block(values, reduce, padding):
    """For each element, the reduction over its block."""
    flat = values.reshape(-1)
    blocks = torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK), value=padding).view(-1, BLOCK)
    return reduce(blocks, 1).repeat_interleave(BLOCK)[: len(flat)].view(values.shape)


def quantization_step(encoding, values, decoded):
    """The widest gap between two codes that the manual allows at each of these finite values."""
    size = values.abs()
    if encoding == "linear":
        return over_block(size, torch.amax, 0).clamp(min=2.0**-116) / 126.9
    if encoding.startswith("over_"):
        root = decoded[encoding.removeprefix("over_")].sqrt().clamp(min=2.0**-64)
        return 1.07 * root * over_block(size / root, torch.amax, 0) / 126.9
    least = over_block(size.where(size >= 2.0**-126, torch.inf), torch.amin, torch.inf)
    octaves = (over_block(size, torch.amax, 0) / least).log2().clamp(min=0) + 0.1
    return size * (2.15 * octaves / (256 if encoding == "squares" else 128)).clamp(2.0**-11, 1) + 2.0**-126


class CheckedCompact(Checked):
    def _stored(self, param):
        state = self.optimizer.state.get(param, {})
        full = self.optimizer.full_state(param)
        stored = {name: exact(state[name] if name in state and name != "master" else full[name]) for name in full}
        return stored | {"param": exact(param)}

    def _check(self, label, param, grad, before, clipped):
        options, state, after = self.options | self.overrides[param], self.optimizer.state[param], self._stored(param)
        self.counts[param] += 1
        assert float(state["step"]) == self.counts[param]
        old = {name: before.get(name, torch.zeros_like(value)) for name, value in after.items()}
        start = before.get("master", before["param"])
        expected, expected_state = self.case.reference(start, grad, old, self.counts[param], **options)
        has_master = bool(options.get("master_bits") or options.get("master_weights")) and param.element_size() == 2
        assert set(after) == {"param", *expected_state, *["master"] * has_master}

        stochastic = options.get("stochastic_rounding", False)
        # A split master is rounded to 24 bits first, and its weight from that.
        assert_rounded(param, expected, 1.0, torch.float32, stochastic or "master_low" in state, label)
        if has_master:
            dropped = 2.0**-15 if "master_low" in state and options["master_bits"] == 24 else 0
            _assert_within(after["master"], expected, dropped * expected.abs(), 1.0, f"master of {label}")
        coded = encodings(state)
        for name, value in expected_state.items():
            scale = 0.01 + (float(old[name].abs().max()) if value.numel() else 0)
            if name in coded:
                step = _in_memory_order(state[f"{name}:{coded[name]}"], coded[name], value, after)
                _assert_within(after[name], value, step, scale, f"{name} of {label}")
            else:
                assert_rounded(state[name], value, scale, torch.float32, stochastic, f"{name} of {label}")


def _in_memory_order(codes, encoding, values, decoded):
    order = sorted(range(codes.dim()), key=lambda dim: -codes.stride(dim))
    ordered = {name: each.permute(order) for name, each in decoded.items() if each.shape == codes.shape}
    step = quantization_step(encoding, values.permute(order), ordered)
    return step.permute([order.index(dim) for dim in range(codes.dim())])


def _assert_within(actual, expected, step, scale, what):
    assert actual.shape == expected.shape, what
    if actual.numel():
        allowed = step + MATH_ULPS * torch.finfo(torch.float32).eps * (scale + float(expected.abs().max()))
        worst = ((actual - expected).abs() / allowed).max()
        assert worst <= 1, f"{what} is {worst} times as far from the reference as it may be"
