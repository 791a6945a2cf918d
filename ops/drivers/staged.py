"""The launch of a StagedProgram: one launch for each stage, on any backend. The engine works between them."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats.blocks import headers_key
from ...op_builder.optimizers.staged import stages_of
from ...rules.staged import StagedProgram
from .base import Launch, Task
from .columns import Columns
from .operands import Kind, Operands
from .settings import Settings
from .table import TableLaunch


class StagedLaunch(Launch):
    """This launch lives for one step. Its operands are of one batch, and so have one shape."""

    program: StagedProgram
    first: Launch
    second: Launch

    def __init__(self, stage: type[Launch], library: Any, operands: Columns) -> None:
        super().__init__(library or (None, None), operands, None)
        self.backend = stage.backend  # type: ignore[misc]
        self.batch, self.local_shape = operands[0].member.batch, operands[0].param.shape
        self._stage, self._operands = stage, tuple(operands)
        self._kinds = _kinds_of_stages(self.kind, self.program)
        first, second = (kind.variant for kind in self._kinds)
        self.dtypes = getattr(torch, first.weights.visible.dtype), getattr(torch, second.grad.dtype)
        """The dtypes in which the first stage writes the temporaries, and in which the second reads them."""
        self._groups = {each.member.group for each in operands}
        self._settings: tuple[Any, ...] = (None,)

    def attach(self, temporaries: Tensor, row_of: Mapping[int, int]) -> None:
        """Binds the temporaries, before `configure`. `row_of` gives each position with a gradient its row of them."""
        views = []
        for each in self._operands:
            row, param = temporaries[row_of[each.member.position]], each.param
            views.append(
                row.as_strided(param.shape, param.stride()) if self.kind.addressable else row.view(param.shape)
            )
        self._make_stages([view.view(self.dtypes[0]) for view in views], views)

    def configure(self, settings: Sequence[Settings], step: int) -> None:
        if settings is not self._settings[0]:
            self._settings = (settings, *self._settings_of_stages(settings))
        self.first.configure(self._settings[1], step)
        self.second.configure(self._settings[2], step)

    def grad_measures(self, control: Tensor | None) -> Tensor:
        return self.first.grad_measures(control)

    def clip(self, measures: Tensor, limit: float, scaling: Tensor | None, record: Tensor) -> Tensor:
        return self.first.clip(measures, limit, scaling, record)

    def tasks(self, index: int, control: Tensor | None) -> list[Task]:
        raise NotImplementedError("each stage has its own passes")

    def _make_stages(self, written: Sequence[Tensor], read: Sequence[Tensor]) -> None:
        def stage(at: int, each: Operands, param: Tensor, grad: Tensor | None) -> Operands:
            state = {key: each.state[key] for key in self._kinds[at].keys}
            rows = each.member.rows if self._kinds[at].variant.rows else None
            return Operands(each.member._replace(kind=self._kinds[at], rows=rows), param, grad, state, None, each.index)

        first = [stage(0, each, view, each.grad) for each, view in zip(self._operands, written, strict=True)]
        second = [stage(1, each, each.param, view) for each, view in zip(self._operands, read, strict=True)]
        self.first = self._stage(self.library[0], Columns.of(first), None)
        self.second = self._stage(self.library[1], Columns.of(second), None)

    def _settings_of_stages(self, settings: Sequence[Settings]) -> tuple[dict[int, Settings], dict[int, Settings]]:
        """Each stage's settings, by group. The gradient's factors apply in the first stage alone."""
        program, first, second = self.program, {}, {}
        for group in self._groups:
            lr, multiplier, numbers = settings[group]
            own, count = numbers[program, False], program.first.number_count
            first[group] = Settings(lr, multiplier, {(program.first, False): own[:count]})
            second[group] = Settings(lr, 1.0, {(program.second, False): own[count:]})
        return first, second


class StagedTables(StagedLaunch):
    """Like a TableLaunch, this launch holds no tensor, so a launch set can use it again at later steps."""

    first: TableLaunch
    second: TableLaunch

    def __init__(self, stage: type[Launch], library: Any, operands: Columns) -> None:
        super().__init__(stage, library, operands)
        placeholders = [torch.empty(self.local_shape, device="meta")] * len(operands)
        self._make_stages(placeholders, placeholders)
        self.grad_addresses, self._operands = self.first.grad_addresses, ()

    def attach(self, temporaries: Tensor, row_of: Mapping[int, int]) -> None:
        start, size = temporaries.data_ptr(), temporaries.shape[1] * temporaries.element_size()
        addresses = array("Q", [start + size * row_of[at] if at in row_of else 0 for at in self.positions])
        self.first.grad_addresses, self.second.grad_addresses = self.grad_addresses, addresses
        self.first.move_params(addresses)


def _kinds_of_stages(kind: Kind, program: StagedProgram) -> tuple[Kind, Kind]:
    (first, first_variant), (second, second_variant) = stages_of(program, kind.variant, kind.runs_on.type == "cpu")
    slots = kind.keys[: len(first.slots)]
    own = (*slots, *(headers_key(slots[at]) for at in first_variant.blocked))
    return (
        kind._replace(program=first, variant=first_variant, keys=(*own, "step")),
        kind._replace(program=second, variant=second_variant, keys=tuple(key for key in kind.keys if key not in own)),
    )
