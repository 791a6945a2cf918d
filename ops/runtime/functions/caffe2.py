"""Caffe2's Adam operators. opforge.ops.caffe2 documents them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import hyperparameters
from ..hyperparameters import DecayMode, make_settings
from ..operands import Operands, check_slots, check_tensor, make_variant
from ..plan import Planner, Request
from ..rows import rows_of
from .base import Functions


class Caffe2Functions(Functions):
    def adam(
        self,
        param: Tensor,
        indices: Tensor | None,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        *,
        lr: float | Tensor,
        step: Any,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        output_grad: Tensor | None = None,
        row_wise: bool = False,
        check_indices: bool = True,
    ) -> None:
        """Updates the rows in `indices`, or everything if that is None."""
        values = hyperparameters.adam(betas, eps, True, DecayMode.BEFORE, corrects_eps=True)
        settings = make_settings(self._rule, lr, 0.0, values)
        check_tensor("param", param)
        if indices is not None:
            _check_indices(indices, param)
        elif row_wise:
            raise TypeError("row-wise Adam needs indices. For every row, pass torch.arange(len(param)).")
        shape = param.shape if indices is None else indices.shape + param.shape[1:]
        check_tensor("grad", grad, shape, param.device, written=False)
        state = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        check_slots("param", param, state, row_wise)
        rows = None
        if indices is not None:
            rows = rows_of(param, indices.reshape(-1))
            grad = grad.reshape(rows.count, *param.shape[1:]).contiguous()
        if output_grad is not None:
            check_tensor("output_grad", output_grad, shape, param.device, grad.dtype)
            state["output"] = output_grad
            if rows is not None:
                flat = output_grad.is_contiguous()
                state["output"] = output_grad.view(grad.shape) if flat else torch.zeros_like(grad)

        flags = {"rows": rows is not None, "row_state": row_wise, "output": output_grad is not None}
        variant = make_variant((param.dtype, grad.dtype, exp_avg.dtype), 2, **flags)
        operands = Operands(0, 0, variant, param, grad, state, rows)
        planner = self._planner_for([param]) if rows is None else Planner(self._kernels)
        request = Request([param], [grad], [state], variant, lambda _: operands)
        if rows is not None and (check_indices or param.is_cpu):
            request.late_checks.append(partial(rows.check_range, "param"))
        self._run(request, planner, settings, step)
        if output_grad is not None and rows is not None and not output_grad.is_contiguous():
            output_grad.detach().copy_(state["output"].view(shape))


def _check_indices(indices: Any, param: Tensor) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be an int32 or int64 tensor, but got {getattr(indices, 'dtype', indices)!r}")
    if indices.device != param.device:
        raise ValueError(f"indices is on {indices.device}. Move it to {param.device}, where the parameter is.")
    if param.dim() == 0:
        raise ValueError("param has no rows to index. Give it at least one dimension.")
