"""Adagrad."""

from collections.abc import Mapping
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..op_builder import CPUAdagradBuilder, FusedAdagradBuilder, SparseAdagradBuilder
from .optimizer import FusedOptimizer
from .options.family import RowWiseFamily, SparseFamily, StateEntry
from .options.hyperparameters import not_negative, refuse_mixed_implementations
from .options.table import ExtraOptions, SharedOptions
from .options.values import Group, number, switch
from .state.master_keeper import MASTER_KEYS


class _AdagradFamily(SparseFamily):
    def first_value(self, name: str, group: Group, weights: object) -> float | None:
        return float(group.get("initial_accumulator_value", 0)) if name == "sum" else None

    def translate_loaded(self, live: Group, saved: Group, entries: list[StateEntry]) -> None:
        for entry in entries:
            if entry.keys() == {"step", "exp_avg_sq"}:  # DeepSpeed's name for the sum
                entry["sum"] = entry.pop("exp_avg_sq")


class _TorchAdagradFamily(_AdagradFamily):
    refuses_decay = True


class _RowWiseAdagradFamily(RowWiseFamily, _AdagradFamily):
    pass


class _AdagradBase(FusedOptimizer):
    def hyperparameters(self, group: Group) -> Mapping[str, float]:
        number("initial_accumulator_value", group.get("initial_accumulator_value", 0))
        return not_negative({"lr_decay": 0} | group, "lr_decay", "eps", "weight_decay")


class FusedAdagrad(_AdagradBase):
    """Divides each gradient, dense or sparse, by the root of the sum of all its squares so far::

        g += wd*p;  sum += g^2;  p -= lr / (1 + (t-1)*lr_decay) * g / (sqrt(sum) + eps)

    Args:
        weight_decay: must be 0 for a parameter with sparse gradients.
        initial_accumulator_value: where the sum starts.
        check_indices: as in SparseAdam.
        shared: see FusedOptimizer. `foreach` and `fused` are as in Adam.

    Example::

        optimizer = FusedAdagrad(model.parameters(), lr=1e-2)

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods" (2011).
    """

    BUILDER = FusedAdagradBuilder
    FAMILY = _TorchAdagradFamily

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        differentiable: bool = False,
        fused: bool | None = None,
        check_indices: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        self.check_indices = switch("check_indices", check_indices)
        defaults: Group = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        defaults |= {"initial_accumulator_value": initial_accumulator_value}
        super().__init__(
            params,
            defaults | {"foreach": foreach, "differentiable": differentiable, "fused": fused},
            **shared,
        )

    def share_memory(self) -> None:
        """Creates the sums and moves them to shared memory, so that several processes can train with them."""
        store = self._stepper.store
        for parameter in store.parameters():
            if parameter.tensor.is_floating_point() or parameter.tensor.is_complex():
                entry = store.make_ready(parameter)
                for key in parameter.expected.keys() - {*MASTER_KEYS}:
                    entry[key].share_memory_()


class Adagrad(FusedAdagrad):
    """torch.optim.Adagrad, fused. It is FusedAdagrad, under torch's name and signature::

        g += wd*p;  sum += g^2;  p -= lr / (1 + (t-1)*lr_decay) * g / (sqrt(sum) + eps)

    Args:
        shared: these and all other arguments are FusedAdagrad's.

    Example::

        optimizer = Adagrad(model.parameters(), lr=1e-2)

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods" (2011).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        check_indices: bool = True,
        **shared: Unpack[ExtraOptions],
    ) -> None:
        refuse_mixed_implementations(foreach, fused, differentiable)
        own: Group = {"maximize": maximize, "differentiable": differentiable, "fused": fused}
        own |= {"check_indices": check_indices, **shared}
        super().__init__(params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, foreach, **own)


class RowWiseAdagrad(_AdagradBase):
    """Adagrad with one sum for each row, the usual choice for a recommender's embedding tables.

    Repeated rows are summed first. Then, for each row r that the gradient names::

        g[r] += wd*p[r];  sum[r] += mean(g[r]^2);  p[r] -= lr / (1 + (t-1)*lr_decay) * g[r] / (sqrt(sum[r]) + eps)

    Put a model's other layers in a group with `rowwise=False`, where each element keeps its own sum.

    Args:
        initial_accumulator_value: where the sums start.
        check_indices: as in SparseAdam.
        shared: see FusedOptimizer.

    Example::

        optimizer = RowWiseAdagrad(torch.nn.EmbeddingBag(1000, 16, sparse=True).parameters(), lr=0.05)

    Mudigere et al., "Software-Hardware Co-design for Fast and Scalable Training of Deep Learning Recommendation
    Models" (2021).
    """

    BUILDER = SparseAdagradBuilder
    FAMILY = _RowWiseAdagradFamily

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        check_indices: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        self.check_indices = switch("check_indices", check_indices)
        defaults: Group = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(params, defaults | {"initial_accumulator_value": initial_accumulator_value}, **shared)


class DeepSpeedCPUAdagrad(_AdagradBase):
    """FusedAdagrad with the signature of DeepSpeed's CPU Adagrad::

        g += wd*p;  sum += g^2;  p -= lr * g / (sqrt(sum) + eps)

    Args:
        weight_decay: with a sparse gradient, only the rows that it names decay.
        fp32_optimizer_states: keep the sums of 16-bit parameters in fp32.
        shared: see FusedOptimizer.

    Example::

        optimizer = DeepSpeedCPUAdagrad(model.parameters(), lr=1e-2)

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods" (2011).
    """

    BUILDER = CPUAdagradBuilder
    FAMILY = _AdagradFamily

    def __init__(
        self,
        model_params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        if amsgrad:
            raise ValueError("Adagrad's sum never falls, so it has no AMSGrad form. Drop amsgrad=True.")
        defaults: Group = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        self.check_indices = True
        super().__init__(model_params, defaults | {"fp32_optimizer_states": fp32_optimizer_states}, **shared)
