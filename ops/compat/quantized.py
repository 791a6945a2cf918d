"""Reads the state that bitsandbytes and FlashOptim save for one parameter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_NESTED = "__bnb_optimizer_quant_state__"
_BITSANDBYTES_KEYS = {
    *(f"{stem}{number}" for stem in ("state", "qmap", "absmax", "max", "new_max") for number in (1, 2)),
    *("gnorm_vec", "unorm_vec"),
}
_BITSANDBYTES_SLOTS = (("exp_avg", "exp_avg_sq"), ("exp_avg",), ("momentum_buffer",), ("sum",))
"""What `state1` and `state2` can stand for. The entry shows only how many there are."""

_CODES, _SCALES = "::quantized", "::scales"
_FLASHOPTIM_SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")
_FLASHOPTIM_BLOCK = 32
_HALVES = (torch.bfloat16, torch.float16)


class _Misfit(Exception):
    """Carries the cause to `decoded`, which knows the parameter's label."""


def is_quantized(entry: Mapping[Any, Any]) -> bool:
    """Whether the keys are either library's. FlashOptim with no codes and no masters saves what torch does."""
    return any(
        key in (_NESTED, "state1", "state2", "error_bits") or str(key).endswith((_CODES, _SCALES)) for key in entry
    )


def translate_group(live: Mapping[str, Any], saved: dict[str, Any], entries: Sequence[Mapping[str, Any]]) -> None:
    """Rewrites either library's group, in place, into our keys."""
    if "master_bytewidth" in saved:
        saved.pop("quantize", None)
        if (width := saved.pop("master_bytewidth")) and any("error_bits" in entry for entry in entries):
            saved["master_bits"] = 8 * width
    if not any(entry.keys() & {_NESTED, "state1"} for entry in entries):
        return
    for key in ("alpha", "t_alpha", "t_beta3"):  # AdEMAMix's, which every group of bitsandbytes has
        saved.pop(key, None)
    if "momentum" in live and "betas" in saved:
        saved["momentum"], saved["dampening"] = saved.pop("betas")
        saved.pop("eps", None)
    elif "decoupled_weight_decay" in live:
        saved["decoupled_weight_decay"] = True  # as its Adam is too
    elif "betas" not in live:
        saved.pop("betas", None)


def decoded(
    entry: Mapping[str, Any],
    param: Tensor,
    label: str,
    state_names: Sequence[str] = ("exp_avg", "exp_avg_sq"),
    master_bytewidth: int | None = None,
) -> dict[str, Any]:
    """A new entry under our keys, in fp32 on the parameter's device. `step` and unknown keys pass through.

    Tensors that need no conversion are shared with `entry`. FlashOptim saves a master as its distance from the
    weight, so `param` must already hold the saved weights. `master_bytewidth` is that key of its saved group;
    without it the width is told from the values, which can mislead for a tensor of one or two elements.
    """
    try:
        if hasattr(param, "device_mesh"):
            raise _Misfit("the parameter is sharded, and blocks of codes cannot be matched to shards")
        if entry.keys() & {_NESTED, "state1", "state2"}:
            return _from_bitsandbytes(entry, param, tuple(state_names))
        return _from_flashoptim(entry, param, state_names, master_bytewidth)
    except _Misfit as cause:
        raise ValueError(f"cannot read the checkpoint's state for {label}: {cause}") from None


def _from_bitsandbytes(entry: Mapping[str, Any], param: Tensor, names: tuple[str, ...]) -> dict[str, Any]:
    nested = entry.get(_NESTED, {})
    if not isinstance(nested, Mapping):
        raise _Misfit(f"{_NESTED} is not a dict")
    flat = {key: value for key, value in {**entry, **nested}.items() if key != _NESTED}
    count = 2 if "state2" in flat else 1
    if len(names) != count or names not in _BITSANDBYTES_SLOTS:
        saved = "state1 and state2" if count == 2 else "state1 alone"
        raise _Misfit(f"bitsandbytes saved {saved}, but {_keeps(names)}")
    result = {key: value for key, value in flat.items() if key not in _BITSANDBYTES_KEYS}
    for number, name in enumerate(names, 1):
        state = _per_element(flat, f"state{number}", param)
        if state.is_floating_point() and f"absmax{number}" not in flat:
            result[name] = state.float()
            continue
        _require_dtype(f"state{number}", state, torch.uint8)
        levels, scales = (_tensor(flat, f"{stem}{number}", param) for stem in ("qmap", "absmax"))
        if levels.shape != (256,) or not levels.is_floating_point():
            raise _Misfit(f"qmap{number} is not a table of 256 floating-point numbers")
        # Its blocks have always been powers of two, and only one of those gives this many.
        least = -(-param.numel() // max(scales.numel(), 1))
        block = 1 << (least - 1).bit_length()
        result[name] = _scaled(levels.float()[state.int()], f"absmax{number}", scales, block)
    return result


def _from_flashoptim(
    entry: Mapping[str, Any], param: Tensor, names: Sequence[str], master_bytewidth: int | None
) -> dict[str, Any]:
    parts = [key for key in entry if str(key).endswith((_CODES, _SCALES))]
    result = {key: value for key, value in entry.items() if key not in (*parts, "error_bits")}
    for name in dict.fromkeys(key.rpartition("::")[0] for key in parts):
        if name not in names or name not in _FLASHOPTIM_SLOTS:
            raise _Misfit(f"FlashOptim saved {name}, but {_keeps(names)}")
        if name in entry:
            raise _Misfit(f"it has {name} both plain and quantized")
        result[name] = _flashoptim_slot(entry, name, param)
    for name in entry.keys() & set(_FLASHOPTIM_SLOTS):
        plain = _per_element(entry, name, param)
        _require_dtype(name, plain, torch.float32, *_HALVES)
        result[name] = plain.float()
    if "error_bits" in entry:
        result["master"] = _master(_per_element(entry, "error_bits", param), param.detach(), master_bytewidth)
    return result


def _flashoptim_slot(entry: Mapping[str, Any], name: str, param: Tensor) -> Tensor:
    codes, scales = _per_element(entry, name + _CODES, param), _tensor(entry, name + _SCALES, param)
    is_square = name == "exp_avg_sq"
    _require_dtype(name + _CODES, codes, torch.uint8 if is_square else torch.int8)
    _require_dtype(name + _SCALES, scales, *_HALVES)
    scales = scales.view(torch.float16)  # for a bf16 parameter these bits are labelled bf16, to get past torch's cast
    if is_square:
        return _scaled(codes.float().div_(255), name + _SCALES, scales, _FLASHOPTIM_BLOCK).square_()
    # With y = code/127, this is y / (2 - |y|).
    values = codes.float()
    return _scaled(values.div_(254 - values.abs()), name + _SCALES, scales, _FLASHOPTIM_BLOCK)


def _master(errors: Tensor, param: Tensor, bytewidth: int | None) -> Tensor:
    """The largest error code stands for half the spacing of the weight's format, at that weight."""
    _require_dtype("error_bits", errors, torch.int8, torch.int16, *_HALVES)
    dtype = errors.dtype if errors.is_floating_point() else param.dtype
    if dtype not in _HALVES or (param.dtype in _HALVES and param.dtype != dtype):
        raise _Misfit(f"error_bits of {errors.dtype} do not belong to a parameter of {param.dtype}")
    codes = _error_codes(errors, bytewidth)
    weight, limits = param.to(dtype).float(), torch.finfo(dtype)
    exponent_only = (weight.view(torch.int32) & 0x7F800000).view(torch.float32)
    power = exponent_only.nan_to_num_(posinf=0.0).clamp_(min=limits.smallest_normal)
    return codes.float().div_(torch.iinfo(codes.dtype).max).mul_(limits.eps / 2).mul_(power).add_(weight)


def _error_codes(errors: Tensor, bytewidth: int | None) -> Tensor:
    """Both widths are saved in the parameter's dtype: 8-bit codes as its values, and 16-bit codes as its bits."""
    if bytewidth not in (None, 3, 4):
        raise _Misfit(f"it has error_bits, but master_bytewidth is {bytewidth!r} and not 3 or 4")
    if not errors.is_floating_point():
        return errors
    if bytewidth != 4:
        if ((errors == errors.round()) & (errors.abs() <= 127)).all():
            return errors.to(torch.int8)
        if bytewidth == 3:
            raise _Misfit("master_bytewidth is 3, but error_bits are not whole numbers from -127 to 127")
    return errors.view(torch.int16)


def _scaled(values: Tensor, key: str, scales: Tensor, block: int) -> Tensor:
    """Multiplies each block of `values` by its scale, in place. The last block may be short."""
    flat = values.view(-1)
    if scales.shape != (-(-len(flat) // block),):
        raise _Misfit(f"{key} has shape {tuple(scales.shape)}, which is not one scale a block of {len(flat)} elements")
    _require_dtype(key, scales, torch.float32, *_HALVES)
    whole = len(flat) // block
    flat[: whole * block].view(whole, block).mul_(scales[:whole, None])
    flat[whole * block :].mul_(scales[-1:])
    return values


def _tensor(entry: Mapping[str, Any], key: str, param: Tensor) -> Tensor:
    if key not in entry:
        raise _Misfit(f"it has no {key}, only {sorted(map(str, entry))}")
    value = entry[key]
    if not isinstance(value, Tensor) or value.layout != torch.strided or hasattr(value, "device_mesh"):
        raise _Misfit(f"{key} is not a dense, unsharded tensor")
    return value.detach().to(param.device)


def _per_element(entry: Mapping[str, Any], key: str, param: Tensor) -> Tensor:
    value = _tensor(entry, key, param)
    if value.shape != param.shape:
        raise _Misfit(
            f"{key} has shape {tuple(value.shape)}, but must have {tuple(param.shape)}. "
            "Check that the model and the order of its parameters are those that were saved."
        )
    if not value.is_contiguous():
        # Their GPU kernels go by address and their other code by index, and a checkpoint does not say which ran.
        raise _Misfit(f"{key} is not contiguous, so the order of its elements is unknown")
    return value


def _require_dtype(key: str, value: Tensor, *dtypes: torch.dtype) -> None:
    if value.dtype not in dtypes:
        raise _Misfit(f"{key} is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")


def _keeps(names: Sequence[str]) -> str:
    return f"this optimizer keeps {', '.join(names) or 'no state'}. Load it into the kind of optimizer that saved it."
