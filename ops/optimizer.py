"""The base of every fused optimizer."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import is_
from typing import Any, ClassVar, Unpack, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from .. import torch_private
from ..op_builder import OptimizerBuilder
from . import checkpoint, options, scaling
from .groups import Group, GroupReader, Layout
from .options import SharedOptions
from .runtime import sharding, zero
from .runtime.cuda import is_capturing
from .runtime.fallback.batches import cut
from .runtime.fallback.launch import GPU_BATCH_BYTES
from .runtime.fallback.rounding import param_of_master
from .runtime.guard import GradientGuard
from .runtime.hyperparameters import Settings, make_settings, number
from .runtime.kernels import Kernels
from .runtime.launch import Launch
from .runtime.operands import FORMAT_OF, Operands, check_dtype, is_dense
from .runtime.plan import Planner, Request
from .runtime.rows import RowGradient
from .runtime.step import run_update
from .state import Parameter
from .values import is_immutable


class FusedOptimizer(torch.optim.Optimizer):
    """Runs a builder's rule on every backend, with all the shared options.

    A subclass sets `BUILDER`, passes its `defaults` (with "lr", and "weight_decay" if it has one), and
    defines `state_names` and `hyperparameters`.

    Keyword Args:
        maximize: ascend instead of descend.
        master_weights: keep an fp32 master of each 16-bit parameter.
        state_dtype: dtype of the moments. By default the parameter's, but fp32 for fp16 and with masters.
        stochastic_rounding: round whatever is stored in 16 bits without bias.
        seed: of the rounding noise.
        grad_multiplier: multiplies each gradient as it is read.
        max_grad_norm: clip by the L2 norm over all groups, and skip a step whose norm is not finite.
    """

    BUILDER: ClassVar[type[OptimizerBuilder]]
    _TAKES_SPARSE: ClassVar[bool] = False
    _ROW_WISE: ClassVar[bool] = False
    _PICKLED: ClassVar[tuple[str, ...]] = ("_max_grad_norm", "_editable_limit", "_guard", "set_grad_none")

    _step_supports_amp_scaling: Any = scaling.UnscalesInStep()
    _editable_limit: Any = None
    """`max_grad_norm` as it was given, if that is a tensor or the like."""
    set_grad_none = True
    _served: set[str]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], **shared: Unpack[SharedOptions]) -> None:
        self.max_grad_norm = shared.pop("max_grad_norm", None)
        self._guard = GradientGuard()
        super().__init__(params, defaults | options.group_defaults(shared))
        self._start()

    def state_names(self, group: Group) -> tuple[str, ...]:
        """The keys of the rule's state tensors, in the order of its slots."""
        raise NotImplementedError(f"{type(self).__name__} must define state_names()")

    def hyperparameters(self, group: Group) -> Mapping[str, float]:
        """A value for each name in the rule's `hyperparameters`. Raises for one that is out of range."""
        raise NotImplementedError(f"{type(self).__name__} must define hyperparameters()")

    @property
    def max_grad_norm(self) -> float | None:
        # Reading a GPU tensor would break a graph capture, which fixes the value anyway.
        if self._editable_limit is not None and not is_capturing():
            self._max_grad_norm = options.read_max_grad_norm(self._editable_limit)
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        limit, editable = options.read_max_grad_norm(value), None if is_immutable(value) else value
        self._max_grad_norm, self._editable_limit = limit, editable

    @property
    def backends(self) -> set[str]:
        """What served the last step, or will serve the first: "cpu", "cuda", "mps" or "foreach"."""
        return set(self._served) if self._served else self._load_kernels(self.param_groups)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped as non-finite. Reading it syncs with the device."""
        return self._guard.skipped_steps

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping; None when clipping is off."""
        norm = self._guard.norm
        if norm is None or not self.max_grad_norm:
            return None
        doubles = any(param.dtype == torch.float64 for group in self.param_groups for param in group["params"])
        return norm.clone() if doubles else norm.to(torch.float32, copy=True)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. Gradients are left as they are."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps each class's step with this, so it also encloses the hooks and a subclass's own step."""
        return scaling.forgetting_scale_on_error(torch.optim.Optimizer.profile_hook_step(func))

    @_disable_dynamo  # the kernels are fused already, and tracing would specialize on addresses
    def _step(self) -> None:
        limit = self.max_grad_norm or 0.0
        if not self._served:
            needs_norms, clips = self.BUILDER.RULE.needs_norms, bool(limit)
            zero.check_partitions(self.param_groups, needs_norms=needs_norms, clips=clips, row_wise=self._ROW_WISE)
        with torch.no_grad():
            layouts, settings = self._group_reader.read(self.param_groups, self._parse_group)
            request = self._request(layouts)
            launches = self._planner.launches(request)
            for launch in launches:
                launch.configure(settings, 0)
            request.finish_checks()
            scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            controls = self._guard.controls(launches, request.grads, limit, scale, found_inf)
            run_update(request, launches, controls)
            self._served = {launch.backend for launch in launches} or self._served
            self._after_step(request, launches)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        count = len(self.param_groups)
        try:
            super().add_param_group(param_group)
            self._admit_group(param_group)
            if "_planner" in vars(self):
                self._load_kernels([param_group])
        except BaseException:
            del self.param_groups[count:]
            raise

    @torch.no_grad()
    def init_from_master(self) -> None:
        """Rewrites the parameters from their masters, with the very bits that the last step stored."""
        layouts = self._layouts(self.param_groups)
        if not any(layout.storage.master_weights for layout in layouts):
            raise ValueError("there are no masters to start from. Construct the optimizer with master_weights=True.")
        restorable = []
        for parameter in self._parameters(self.param_groups, layouts):
            state = self.state.get(parameter.tensor, {})
            if "master" in state and "master" in parameter.expected_dtypes():
                self._complete_state(parameter, state)
                restorable.append(parameter.operands(state, None))
        for operands in restorable:
            dtype, stochastic = operands.param.dtype, operands.variant.stochastic
            for views in cut({"param": operands.param, "master": operands.state["master"]}, GPU_BATCH_BYTES // 4):
                views["param"].copy_(param_of_master(views["master"], dtype, stochastic, operands.master_key))

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with values such as numpy's converted so that torch.load(weights_only=True) opens it."""
        return checkpoint.make_portable(super().state_dict())

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Reads our checkpoints and those of torch, DeepSpeed, apex and ONNX Runtime; all or nothing."""
        checkpoint.load(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        names = (*self._PICKLED, *torch_private.OPTIMIZER_INIT_ONLY)
        own = (name for name in names if name in vars(self) or (hasattr(self, name) and not hasattr(type(self), name)))
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_planner" in vars(self):
            vars(self).update(state)  # all at once, so that an interrupt finds the old or the new
            return
        # torch adds "differentiable" to the defaults here, from where it would reach later groups.
        defaults = state.get("defaults") or self.defaults
        super().__setstate__(state | {"defaults": dict(defaults)})
        self.defaults = defaults
        self._start()

    # Hooks for our own subclasses.

    def _normalize_group(self, group: Group) -> None:
        """Rewrites a new group's options into the keys that checkpoints hold."""

    def _translate_checkpoint(self, live: Group, saved: Group, entries: list[dict[str, Any]]) -> None:
        """Rewrites copies of a group and its state, in place, before `saved` is laid over `live`."""

    def _exempt_from_decay(self, group: Group) -> frozenset[int]:
        return frozenset()

    def _complete_state(self, parameter: Parameter, state: dict[str, Any]) -> None:
        parameter.complete(state, {})

    def _check_rows(self, parameter: Parameter, rows: RowGradient) -> None:
        """Sees the rows that a sparse gradient names, before any weight changes."""

    def _after_step(self, request: Request, launches: Sequence[Launch]) -> None:
        """Sees what ran."""

    # The machinery.

    def _start(self) -> None:
        self._group_reader = GroupReader()
        self._served = set()
        self._planner = Planner(Kernels(self.BUILDER()))  # last, because it marks the optimizer as started
        self._load_kernels(self.param_groups)

    def _admit_group(self, group: Group) -> None:
        if "max_grad_norm" in group:
            raise ValueError(
                "max_grad_norm spans all groups. Pass it to the optimizer, not in a group. "
                "Under ZeroRedundancyOptimizer, where a rank sees only some gradients, call clip_grad_norm_ instead."
            )
        params = group["params"]
        if len(set(params)) != len(params):
            raise ValueError("a parameter appears twice in one group, and would be updated twice. List it once.")
        for index, param in enumerate(params):
            if param.requires_grad:
                check_dtype(f"parameter {index} of group {len(self.param_groups) - 1}", param)
        options.normalize(group)
        self._normalize_group(group)
        options.warn_of_misspellings(group, self.defaults)
        number("lr", group["lr"])
        self._parse_group(group)

    def _parse_group(self, group: Group) -> tuple[Layout, Settings]:
        if group.get("differentiable"):
            raise ValueError("autograd cannot see into a fused step. For differentiable=True, use torch.optim.")
        multiplier = options.read_grad_multiplier(group)
        values = self.hyperparameters(group)
        settings = make_settings(self.BUILDER.RULE, group["lr"], group.get("weight_decay", 0.0), values, multiplier)
        layout = Layout(tuple(self.state_names(group)), options.read_storage(group), self._exempt_from_decay(group))
        return layout, settings

    def _layouts(self, groups: list[Group]) -> list[Layout]:
        # A schedule that has run out may leave a negative lr, which matters only to another step.
        return [self._parse_group(group | {"lr": 0.0})[0] for group in groups]

    def _parameter(self, groups: list[Group], layouts: list[Layout], group: int, index: int, at: int) -> Parameter:
        names = groups[group].get("param_names", ())
        name = names[index] if index < len(names) else None
        return Parameter(groups[group]["params"][index], at, group, index, name, layouts[group], self._ROW_WISE)

    def _parameters(self, groups: list[Group], layouts: list[Layout]) -> Iterator[Parameter]:
        places = ((group, index) for group, each in enumerate(groups) for index in range(len(each["params"])))
        return (self._parameter(groups, layouts, *place, at) for at, place in enumerate(places))

    def _load_kernels(self, groups: list[Group]) -> set[str]:
        """Builds what the parameters will probably need, and says what would serve them."""
        kernels, wanted, served = self._planner.kernels, [], set()
        for parameter in self._parameters(groups, self._layouts(groups)):
            param = sharding.local(parameter.tensor)
            if is_lazy(param) or param.dtype not in FORMAT_OF or param.is_meta or param.layout != torch.strided:
                continue
            grad_dtype: Any = getattr(parameter.tensor, "grad_dtype", None) if parameter.tensor.is_leaf else None
            rows = self._TAKES_SPARSE and param.dim() > 1
            variant = parameter.variant(grad_dtype if grad_dtype in FORMAT_OF else param.dtype, rows)
            wanted.append((param.device, variant, is_dense(param)))
        kernels.require((device, variant) for device, variant, _ in wanted)
        for device, variant, dense in set(wanted):
            served.add(kernels.serving(device, variant) if dense else "foreach")
        return served

    def _request(self, layouts: list[Layout]) -> Request:
        groups = self.param_groups
        params: list[Tensor] = []
        for group in groups:
            params += group["params"]
        sizes = [len(group["params"]) for group in groups]
        grads = [param.grad for param in params]
        # A tensor's hash is Python code, so look-ups are avoided where the state is in the parameters' order.
        in_order = len(self.state) == len(params) and all(map(is_, self.state, params))
        states: list[Any] = list(self.state.values() if in_order else map(self.state.get, params))
        starts: list[int] = []

        def parameter_at(position: int) -> Parameter:
            if not starts:
                starts.extend(accumulate(sizes, initial=0))
            group = bisect_right(starts, position) - 1
            return self._parameter(groups, layouts, group, position - starts[group], position)

        checked: dict[int, Operands] = {}
        late_checks: list[Callable[[], None]] = []

        def operands(position: int) -> Operands:
            # Once a step: a redistribution is a collective, and only some ranks may go on to plan again.
            if position in checked:
                return checked[position]
            parameter = parameter_at(position)
            grad, rows, transient = parameter.checked_grad(grads[position], self._TAKES_SPARSE)
            if rows is not None:
                late_checks.append(partial(self._check_rows, parameter, rows))
            state = states[position] = self.state[parameter.tensor]
            self._complete_state(parameter, state)
            return checked.setdefault(position, parameter.operands(state, grad, rows, transient))

        def idle_operands(position: int) -> Operands | None:
            return parameter_at(position).idle_operands(states[position]) if states[position] else None

        return Request(params, grads, states, (layouts, sizes), operands, idle_operands, late_checks)
