"""DeepSpeed and the older FSDP give an optimizer other tensors than the model's. What those would spoil is refused."""

import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ... import torch_private
from ...rules.staged import StagedProgram
from ..options.description import GroupLayout
from ..options.owner import Options, params_of
from ..options.values import Group
from ..tensors import sharding

_USE_WHOLE_TENSORS = "Use fully_shard (FSDP2) or DDP"


class _Wrapper(NamedTuple):
    """A training library that has replaced the model's parameters in the optimizer."""

    name: str
    steps: str
    """What the optimizer gets in their place."""
    is_flat: bool
    clipping: str
    """How to have the wrapper itself clip."""


_ZERO = _Wrapper(
    "DeepSpeed ZeRO", "flat partitions of its own", True, 'set "gradient_clipping" in the DeepSpeed config'
)
_COPIES = _Wrapper("DeepSpeed's 16-bit training", "fp32 copies of the weights", False, _ZERO.clipping)
_FSDP1 = _Wrapper("FullyShardedDataParallel", "flat pieces of tensors", True, "call the model's clip_grad_norm_()")


class SubstituteWatch:
    """Recognizes such a wrapper by the tensors in an optimizer's groups.

    FSDP1 marks its tensors. DeepSpeed does not, but it puts plain tensors where the optimizer was given Parameters.
    The watch holds no tensor, so that parameters which have been replaced can be freed.
    """

    def __init__(self) -> None:
        self._is_fsdp1: bool | None = None
        self.note_groups([])

    def note_groups(self, groups: Sequence[Group]) -> None:
        """Takes the groups that the optimizer was made with."""
        self._was_given_parameters = any(isinstance(param, torch.nn.Parameter) for param in params_of(groups))
        # ZeRO shows one group at a time, and a later group's option must be refused before the first group moves.
        self._unchecked = [_options(group) for group in groups]

    def check_step(self, options: Options) -> None:
        """Raises if the wrapper would turn this step into another algorithm's."""
        if (wrapper := self._wrapper(groups := options.groups)) is None:
            return
        if options.limit and wrapper.is_flat:
            remedy = f"Drop it, and {wrapper.clipping}"
            raise _refusal(wrapper, "max_grad_norm would clip each of those by its own norm", remedy)
        checked = [*self._unchecked, *map(_options, groups)]
        layouts = list(map(options.layout_of, checked))
        for group, layout in zip(checked, layouts, strict=True):
            if (conflict := _conflict(wrapper, group, layout)) is not None:
                raise _refusal(wrapper, *conflict)
        is_first, self._unchecked = bool(self._unchecked), []
        asks_for_masters = any(layout.storage.master_weights for layout in layouts)
        if is_first and asks_for_masters and wrapper is not _FSDP1 and _are_all_fp32(groups):
            warnings.warn(
                f"opforge: {wrapper.name} keeps fp32 masters itself, so master_weights and master_bits have no effect.",
                stacklevel=2,
            )

    def require_models_weights(self, groups: Sequence[Group], action: str) -> None:
        """Raises if what `action` does to the optimizer's tensors would not be done to the model's weights."""
        if (wrapper := self._wrapper(groups)) is not None:
            raise _refusal(wrapper, f"{action} cannot reach the model's weights", _USE_WHOLE_TENSORS)

    def _wrapper(self, groups: Sequence[Group]) -> _Wrapper | None:
        if not sharding.in_job():
            return None
        if self._is_fsdp1 is None and any(group["params"] for group in groups):
            # Without sharding, FSDP1 can leave the parameters their shapes, and then changes nothing.
            marked = list(filter(torch_private.is_flattened_by_fsdp1, params_of(groups)))
            self._is_fsdp1 = bool(marked) and all(param.dim() == 1 for param in marked)
        if self._is_fsdp1:
            return _FSDP1
        if not (self._was_given_parameters and "deepspeed" in sys.modules):
            return None
        if any(isinstance(param, torch.nn.Parameter) for param in params_of(groups)):
            return None
        has_one_each = all(len(group["params"]) <= 1 for group in groups)
        return _ZERO if has_one_each and all(param.dim() == 1 for param in params_of(groups)) else _COPIES


def _conflict(wrapper: _Wrapper, group: Group, layout: GroupLayout) -> tuple[str, str] | None:
    """What the wrapper would spoil in this group, and the remedy."""
    programs = [rule.program for rule in layout.rules]
    if "train_mode" in group:
        return "schedule-free's eval() could not give the model the average", f"{_USE_WHOLE_TENSORS}, or AdamW"
    if any(slot.is_average for program in programs for slot in program.slots):
        return "averaged() could not give the model the average", f"{_USE_WHOLE_TENSORS}, or drop ema_decay"
    if not wrapper.is_flat:
        return None
    remedy = f"{_USE_WHOLE_TENSORS}, or an optimizer that treats each element alone, such as AdamW"
    if any(isinstance(program, StagedProgram) for program in programs):
        return "Muon would not see whole matrices", remedy
    if any(program.walks_rows for program in programs):
        return "there would be no rows or columns to keep state for", remedy
    if any(program.measures or program.commons for program in programs):
        return "a trust ratio, or any other sum over a tensor, would span the wrong elements", remedy
    if len(set(programs)) > 1 or any(program.reads_shape for program in programs):
        return "the rule would not see each parameter's shape", remedy
    return None


def _refusal(wrapper: _Wrapper, consequence: str, remedy: str) -> ValueError:
    return ValueError(f"{wrapper.name} gives the optimizer {wrapper.steps}, so {consequence}. {remedy}.")


def _are_all_fp32(groups: Sequence[Group]) -> bool:
    return all(param.dtype == torch.float32 for param in params_of(groups))


def _options(group: Group) -> Group:
    """The group without its tensors."""
    return group | {"params": [], "param_names": []}
