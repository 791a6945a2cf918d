"""The checkpoints of the packages that the catalog's optimizers follow, and our own of those optimizers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from ....rules.builtin.prodigy import NOT_SAMPLED, PLUS_SAMPLES_EVERY
from . import optimi
from .tensors import dense
from .writer import Algorithm, Decoder, Entry, Misfit, SavedGroup, Writer, keys

_PLUS_RECORDS = keys(
    "optimiser_version d_prev prev_d_numerator max_d_numerator shared_d running_d_numerator "
    "running_d_denom running_weight_sum factored_fp32 fused_back_pass"
)


def _from_factored(saved: SavedGroup, live: Mapping[str, Any], keeps_rms: bool) -> Decoder:
    if saved.options["lr"] is None:
        saved.options["lr"] = 0.0
    return partial(_with_kept_dimensions, keeps_rms=keeps_rms)


def _with_kept_dimensions(entry: Entry, param: Tensor, keeps_rms: bool) -> Entry:
    """The packages drop the dimension that a factor is a mean over."""
    result = {key: value for key, value in entry.items() if keeps_rms or key != "RMS"}
    for key, value in entry.items():
        if key.endswith(("_row", "_col")) and isinstance(value, Tensor) and value.dim() == param.dim() - 1:
            result[key] = value.unsqueeze(-1 if key.endswith("_row") else -2)
    return result


def _unsliced(entry: Entry, param: Tensor, every: int) -> Entry:
    """The packages keep `s` and `p0` flat, only for the sampled elements, and one 0 for a start that is all zeros."""
    result = dict(entry)
    for name, filling in (("s", 0.0), ("p0", NOT_SAMPLED)):
        if name in entry:
            sampled = dense(entry, name, param)
            sampled = sampled.float() if sampled.itemsize < 4 else sampled
            whole = sampled.new_full((param.numel(),), filling)
            if sampled.shape not in (whole[::every].shape, ()):
                raise Misfit(f"{name} has shape {tuple(sampled.shape)}, but must have {tuple(whole[::every].shape)}")
            whole[::every] = sampled
            result[name] = whole.view(param.shape)
    return result


def _from_prodigy(saved: SavedGroup, live: Mapping[str, Any]) -> Decoder | None:
    return None if "maximize" in saved.options else partial(_unsliced, every=saved.options.setdefault("slice_p", 1))


def _from_prodigy_plus(saved: SavedGroup, live: Mapping[str, Any]) -> Decoder | None:
    options = saved.options
    if "maximize" in options:
        return None
    if tuple(options.get("optimiser_version", ()))[:1] != (2,):
        raise Misfit("it is not of version 2 of the package, whose state means something else in each version.")
    for key in _PLUS_RECORDS:
        options.pop(key, None)
    options["step"] = options["k"] - 1
    return partial(_decoded_prodigy_plus, d=float(options["d"]), weight_sum=float(options.get("weight_sum", 0)))


def _decoded_prodigy_plus(entry: Entry, param: Tensor, d: float, weight_sum: float) -> Entry:
    # The package frees these two once d stays as it is.
    zero = entry["z"].new_zeros(())
    result = _unsliced({"s": zero, "p0": zero} | entry, param, PLUS_SAMPLES_EVERY)
    if (dims := result.pop("exp_avg_sq_metadata", None)) is not None and dims[0] < dims[1]:
        result["exp_avg_sq_row"], result["exp_avg_sq_col"] = result["exp_avg_sq_col"], result["exp_avg_sq_row"]
    return result | {"last_rate": d, "points_averaged": weight_sum / d**2}


def _from_stable_adamw(saved: SavedGroup, live: Mapping[str, Any]) -> Decoder:
    optimi.translate_shared_options(saved)
    saved.options["decouple_lr"] = False  # That translation has divided the decay already.
    for entry in saved.entries:
        for key in ("eps_sq", "mean_square"):
            entry.pop(key, None)
    return optimi.with_master


def _writer(package: str, algorithm: Algorithm, required: str, optional: str = "", translate: Any = None) -> Writer:
    """Our class saves the package's keys, and `maximize`."""
    others = keys(f"{optional} maximize fp32_optimizer_states")
    return Writer(package, algorithm, keys(required), others, proof=frozenset(), translate=translate)


_STABLE_ADAMW = Algorithm("StableAdamW", keys("fused_stable_adamw"), keys("exp_avg exp_avg_sq"), keys("decouple_lr"))
WRITERS = (
    _writer(
        "timm's Adan",
        Algorithm("Adan", keys("fused_adan"), keys("exp_avg exp_avg_sq exp_avg_diff neg_pre_grad")),
        "betas eps weight_decay no_prox",
        "caution foreach step",
    ),
    _writer(
        "timm's Adopt",
        Algorithm("ADOPT", keys("fused_adopt"), keys("exp_avg exp_avg_sq"), keys("clip_exp")),
        "betas eps weight_decay clip_exp decoupled",
        "corrected_weight_decay max_lr_snapshot caution foreach capturable differentiable",
    ),
    _writer(
        "came_pytorch",
        Algorithm("CAME", keys("fused_came"), keys("exp_avg"), keys("clip_threshold")),
        "eps clip_threshold betas weight_decay",
        translate=partial(_from_factored, keeps_rms=False),
    ),
    _writer(
        "transformers' Adafactor",
        Algorithm("transformers' Adafactor", keys("fused_transformers_adafactor"), keys("RMS")),
        "eps clip_threshold decay_rate beta1 weight_decay scale_parameter relative_step warmup_init",
        translate=partial(_from_factored, keeps_rms=True),
    ),
    _writer(
        "prodigyopt",
        Algorithm("Prodigy", keys("fused_prodigy"), keys("s p0 exp_avg_sq")),
        "betas beta3 eps weight_decay d0 d_coef growth_rate decouple safeguard_warmup use_bias_correction",
        "d d_max d_hat d_numerator d_denom k fsdp_in_use slice_p",
        _from_prodigy,
    ),
    _writer(
        "prodigy-plus-schedule-free",
        Algorithm("ProdigyPlusScheduleFree", keys("fused_prodigy_plus_schedule_free"), keys("z"), keys("d_limiter")),
        "betas beta3 d0 d_coef d_limiter prodigy_steps split_groups factored train_mode",
        translate=_from_prodigy_plus,
    ),
    _writer(
        "schedulefree's RAdam",
        Algorithm(
            "schedule-free RAdam", keys("fused_radam_schedule_free"), keys("z exp_avg_sq"), keys("silent_sgd_phase")
        ),
        "betas eps weight_decay r weight_lr_power train_mode silent_sgd_phase",
        "k weight_sum lr_max scheduled_lr foreach",
    ),
    _writer("opforge's StableAdamW", _STABLE_ADAMW, "betas eps weight_decay decouple_lr max_lr", "beta1 beta2"),
    Writer(
        "optimi's StableAdamW",
        _STABLE_ADAMW,
        keys(f"beta1 beta2 eps {optimi.REQUIRED}"),
        optimi.OPTIONAL,
        slots=keys("exp_avg exp_avg_sq eps_sq"),
        translate=_from_stable_adamw,
    ),
    _writer(
        "opforge's NorMuon",
        Algorithm("NorMuon", keys("fused_normuon"), telltales=keys("ns_steps beta2")),
        "momentum beta2 nesterov ns_coefficients ns_steps eps weight_decay adjust_lr_fn cautious_weight_decay",
        "use_muon betas",
    ),
)
