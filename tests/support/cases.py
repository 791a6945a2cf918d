"""The table of optimizers that the shared tests run. A new optimizer adds a row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from opforge import ops
from support import reference


@dataclass(frozen=True)
class Case:
    id: str
    cls: type
    arguments: dict
    reference: Callable
    torch_class: type | None = None
    core: bool = False
    """One for each rule: these also run the tests of the drivers."""

    def make(self, params, **options):
        return self.cls(params, **self.arguments | options)


# Large enough that the order of decay and update, and the place of eps, show in the result.
DECAYED = {"lr": 0.1, "weight_decay": 0.1}
ADAM = {**DECAYED, "betas": (0.8, 0.95), "eps": 1e-2}
LION = {**DECAYED, "betas": (0.83, 0.95)}
LARS = {**DECAYED, "momentum": 0.8, "lars_coeff": 0.7, "eps": 1e-2}
ADAGRAD = {**DECAYED, "eps": 1e-2}
TRANSFORMERS = {**ADAM, "adam_w_mode": ops.AdamWMode.ADAMW_TRANSFORMERS}

l2_adam, adamw, transformers_adamw = (partial(reference.adam, mode=mode) for mode in ("l2", "torch", "transformers"))

CASES = [
    Case("adamw", ops.AdamW, ADAM, adamw, torch.optim.AdamW, core=True),
    Case("adam", ops.Adam, ADAM, l2_adam, torch.optim.Adam),
    Case("amsgrad", ops.AdamW, {**ADAM, "amsgrad": True}, adamw, torch.optim.AdamW),
    Case("fused_adam", ops.FusedAdam, ADAM, adamw),
    Case("fused_adam_l2", ops.FusedAdam, {**ADAM, "adam_w_mode": False, "bias_correction": False}, l2_adam),
    Case("transformers", ops.FusedAdam, TRANSFORMERS, transformers_adamw),
    Case("transformers_uncorrected", ops.FusedAdam, {**TRANSFORMERS, "bias_correction": False}, transformers_adamw),
    Case("cpu_adam", ops.DeepSpeedCPUAdam, {**ADAM, "adamw_mode": False}, l2_adam),
    Case("sparse_adam", ops.SparseAdam, ADAM, reference.sparse_adam),
    Case("row_wise", ops.RowWiseSparseAdam, ADAM, partial(reference.sparse_adam, row_wise=True), core=True),
    Case("lars", ops.FusedLARS, LARS, reference.lars, core=True),
    Case("lars_unadapted", ops.FusedLARS, {**LARS, "adapt": False}, reference.lars),
    Case("lamb", ops.FusedLamb, ADAM, reference.lamb, core=True),
    Case("lamb_clamped", ops.FusedLamb, {**ADAM, "eps_inside_sqrt": True, "max_coeff": 0.9}, reference.lamb),
    Case("lamb_apex", ops.FusedLamb, {**ADAM, "variant": "apex", "max_coeff": 0.1}, reference.lamb),
    Case("lamb_apex_no_decay", ops.FusedLamb, {**ADAM, "variant": "apex", "weight_decay": 0}, reference.lamb),
    Case("nvlamb", ops.FusedLamb, {**ADAM, "variant": "apex", "weight_decay": 0, "use_nvlamb": True}, reference.lamb),
    Case(
        "lamb_l2",
        ops.FusedLamb,
        {**ADAM, "variant": "apex", "adam_w_mode": False, "grad_averaging": False},
        reference.lamb,
    ),
    Case("lion", ops.FusedLion, LION, reference.lion),
    Case("cpu_lion", ops.DeepSpeedCPULion, LION, reference.lion),
    Case(
        "adagrad",
        ops.FusedAdagrad,
        {**ADAGRAD, "lr_decay": 0.3, "initial_accumulator_value": 0.5},
        reference.adagrad,
        torch.optim.Adagrad,
    ),
    Case("cpu_adagrad", ops.DeepSpeedCPUAdagrad, ADAGRAD, reference.adagrad),
    Case("sgd", ops.FusedSGD, DECAYED, reference.sgd, torch.optim.SGD),
    Case("sgd_damped", ops.FusedSGD, {**DECAYED, "momentum": 0.8, "dampening": 0.3}, reference.sgd, torch.optim.SGD),
    Case("nesterov", ops.FusedSGD, {**DECAYED, "momentum": 0.8, "nesterov": True}, reference.sgd, torch.optim.SGD),
]
CASE = {case.id: case for case in CASES}
ADAMW = CASE["adamw"]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


every_case = over(CASES)
core_cases = over([case for case in CASES if case.core])
each_rule = over([case for case in CASES if case.core or case.id in ("lion", "adagrad", "sgd_damped", "sparse_adam")])
torch_cases = over([case for case in CASES if case.torch_class])
