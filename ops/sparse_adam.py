"""Adam for embedding tables: only the rows that a gradient names change."""

from collections.abc import Mapping
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..op_builder import SparseAdamBuilder
from ..rules.adam import DecayMode
from . import hyperparameters
from .groups import Group
from .optimizer import FusedOptimizer
from .options import SharedOptions
from .runtime.rows import Rows, check_range
from .runtime.settings import switch
from .state import Parameter


class SparseAdam(FusedOptimizer):
    """torch.optim.SparseAdam, fused, for sparse and dense gradients alike.

    Repeated rows are summed first. Then, for each row that is named::

        p *= 1 - lr*wd;  p -= lr * (sqrt(c2)/c1) * m / (sqrt(v) + eps)

    A row id outside the table raises IndexError, which costs a GPU one sync for each sparse gradient.
    With `check_indices=False` a native GPU step does not sync, and ignores such rows.
    """

    BUILDER = SparseAdamBuilder
    _TAKES_SPARSE = True
    _PICKLED = (*FusedOptimizer._PICKLED, "check_indices")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        check_indices: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        self.check_indices = switch("check_indices", check_indices)
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, **shared)

    def state_names(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def hyperparameters(self, group: Group) -> Mapping[str, float]:
        return hyperparameters.adam(group["betas"], group["eps"], True, DecayMode.BEFORE, corrects_eps=True)

    def _check_rows(self, parameter: Parameter, ids: Tensor, rows: Rows) -> None:
        if self.check_indices or parameter.tensor.is_cpu:
            check_range(ids, rows, parameter.label)


class RowWiseSparseAdam(SparseAdam):
    """SparseAdam with one second moment a row, v[r] <- b2*v[r] + (1-b2)*mean(g[r]^2), which halves its state.

    That suits embedding tables, whose rows hold numbers of like size. Put a model's other layers in a group with
    `rowwise=False`, where each element keeps its own.
    """

    def _has_row_state(self, group: Group) -> bool:
        return switch("rowwise", group.get("rowwise", True))
