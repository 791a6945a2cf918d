"""Muon, with AdamW for the parameters that are no hidden matrices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..op_builder import FusedAdamBuilder, FusedMuonBuilder
from ..rules.builtin.adam import DecayMode
from ..rules.builtin.muon import normuon
from ..rules.definition import TracedRule
from ..rules.staged import MOST_STEPS, POLAR_EXPRESS, Triple, names_polar_express
from .optimizer import FusedOptimizer
from .options import hyperparameters
from .options.family import Binding, Family
from .options.hyperparameters import as_numbers
from .options.table import SharedOptions
from .options.values import Group, number, switch

_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}


class _MuonFamily(Family):
    def bindings(self, group: Group) -> list[Binding]:
        own = self.bind(group)
        if not _uses_muon(group):
            return own
        # The group's eps is that of the iteration.
        for_vectors = _ADAMW_DEFAULTS | group | {"use_muon": False, "eps": _ADAMW_DEFAULTS["eps"]}
        return self.bind(for_vectors) * 2 + own[2:]

    def may_load_without_counts(self, group: Group) -> bool:
        return _uses_muon(group)

    def saves_counts(self, group: Group) -> bool:
        return not _uses_muon(group)


class Muon(FusedOptimizer):
    """torch.optim.Muon, fused: each matrix steps by its momentum, with all singular values brought close to 1::

        B = momentum*B + (1-momentum)*g;  U = (1-momentum)*g + momentum*B if nesterov else B;  X = U / max(|U|, eps)
        ns_steps times:  A = X X^T;  X = a*X + (b*A + c*A^2) X
        p = p*(1 - lr*wd) - lr*k*X

    A tensor of 3 dimensions is a stack of matrices, as a layer's experts are. One of more is a convolution, and is
    flattened to a row for each output. A group's `"flatten": True` or `False` decides otherwise.
    In a group with `"transposed": True` the rows are the inputs, as in GPT-2, so they count as the columns in k.
    A group with `"use_muon": False` gets AdamW, with its own `betas` and `eps` or torch's. `muon_groups` makes both.
    So does a vector in any other group, with that group's lr.

    Args:
        ns_coefficients: a, b and c; or a list of such triples, one for each iteration, whose last repeats; or
            "polar_express", for the list of Amsel et al.
        ns_steps: how many iterations. A longer list of triples needs it set to the list's length.
        adjust_lr_fn: with None or "original", k = sqrt(max(1, rows/columns)). With "match_rms_adamw",
            k = 0.2*sqrt(max(rows, columns)), so that a learning rate tuned for AdamW suits both kinds of group.
            With "spectral_unclamped", k = sqrt(rows/columns).
        cautious_weight_decay: a matrix decays only where the update and the weight have the same sign.
        shared: see FusedOptimizer.

    Example::

        optimizer = Muon(muon_groups(model), lr=1e-3, adjust_lr_fn="match_rms_adamw")

    Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024); Liu et al., "Muon is Scalable
    for LLM Training" (2025).
    """

    BUILDER = FusedMuonBuilder
    FAMILY = _MuonFamily

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Triple | Sequence[Triple] | str = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        cautious_weight_decay: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        # Like the shared options, this one stays out of the groups until it is used.
        defaults |= {"cautious_weight_decay": cautious_weight_decay} if cautious_weight_decay else {}
        super().__init__(params, defaults, **shared)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and not _uses_muon(param_group):
            param_group |= _ADAMW_DEFAULTS | param_group  # before Muon's own eps is filled in
        super().add_param_group(param_group)

    def rule_for(self, group: Group) -> TracedRule:
        return self.RULE if _uses_muon(group) else FusedAdamBuilder.RULE

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        if not _uses_muon(group):
            adamw = hyperparameters.adam(group["betas"], group["eps"], True, DecayMode.BEFORE)
            return as_numbers(group, adamw) | {"amsgrad": False}
        scaling = group["adjust_lr_fn"].lower() if isinstance(group["adjust_lr_fn"], str) else group["adjust_lr_fn"]
        if scaling not in (None, "original", "match_rms_adamw", "spectral_unclamped"):
            raise ValueError(
                "adjust_lr_fn must be None, 'original', 'match_rms_adamw' or 'spectral_unclamped', "
                f"but got {group['adjust_lr_fn']!r}"
            )
        values = hyperparameters.not_negative(group, "momentum", "weight_decay", "eps")
        scale = {
            "match_rms_adamw": scaling == "match_rms_adamw",
            "unclamped": scaling == "spectral_unclamped",
            "transposed": switch("transposed", group.get("transposed", False)),
        }
        iterations, steps = _coefficients(group)
        flatten = None if group.get("flatten") is None else switch("flatten", group["flatten"])
        values |= {"iterations": iterations, "ns_steps": steps, "flatten": flatten}
        values["cautious_weight_decay"] = switch("cautious_weight_decay", group.get("cautious_weight_decay", False))
        return values | hyperparameters.switches(group, "nesterov") | scale


class NorMuon(Muon):
    """Muon that brings the updates of all output neurons to one size. With X as in Muon, and v for each row::

        v = beta2*v + (1-beta2)*row_mean(X^2);  N = X / sqrt(v);  p = p*(1 - lr*wd) - lr * 0.2 * N / rms(N)

    All that Muon says of shapes and groups holds. In a group with `"transposed": True`, v is for each column.

    Args:
        adjust_lr_fn: with "match_rms_adamw" the step is the paper's, as above. With Muon's other values, N is scaled
            to the norm of X, and then by Muon's k.
        shared: see FusedOptimizer.

    Example::

        optimizer = NorMuon(muon_groups(model), lr=1e-3)

    Li et al., "NorMuon: Making Muon more efficient and scalable" (2025).
    """

    RULE = normuon

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        beta2: float = 0.95,
        nesterov: bool = False,
        ns_coefficients: Triple | Sequence[Triple] | str = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        *,
        cautious_weight_decay: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "beta2": beta2, "eps": eps}
        defaults |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps}
        defaults |= {"adjust_lr_fn": adjust_lr_fn, "cautious_weight_decay": cautious_weight_decay}
        FusedOptimizer.__init__(self, params, defaults, **shared)

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        own = {"beta2": number("beta2", group["beta2"], below=1)} if _uses_muon(group) else {}
        return {**super().hyperparameters(group), **own}


def _uses_muon(group: Group) -> bool:
    return switch("use_muon", group.get("use_muon", True))


def _coefficients(group: Group) -> tuple[tuple[Triple, ...], int]:
    """The iterations' triples, and their count. `orthogonalize` repeats the last triple."""
    steps, given = number("ns_steps", group["ns_steps"], high=MOST_STEPS), group["ns_coefficients"]
    if not steps.is_integer():
        raise ValueError(f"ns_steps must be a whole number, but got {group['ns_steps']!r}")
    if names_polar_express(given):
        given = POLAR_EXPRESS[: max(1, int(steps))]
    try:
        given = given.tolist() if hasattr(given, "tolist") else list(given)
        listed = [given] if hasattr(given[0], "__float__") else given
        triples = [(a, b, c) for a, b, c in ([number("ns_coefficients", x, -math.inf) for x in it] for it in listed)]
    except (TypeError, ValueError, IndexError):
        raise ValueError(
            "ns_coefficients must be 3 finite numbers, a list of such triples, or 'polar_express', but got "
            f"{group['ns_coefficients']!r}"
        ) from None
    if len(triples) > max(1, steps):
        raise ValueError(f"ns_coefficients has {len(triples)} triples, but ns_steps is {steps:g}. Make them equal.")
    return tuple(triples), int(steps)
