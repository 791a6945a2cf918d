"""The base of every fused optimizer."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Unpack, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import torch_private
from ..op_builder.optimizer_builder import OptimizerBuilder, builder_for
from ..rules import TracedRule
from ..rules.formats import LOW_KEY
from . import (
    averaging,
    binding,
    checkpoint,
    compiling,
    conversion,
    full_precision,
    keywords,
    masters,
    offload,
    options,
    requests,
    scaling,
    watching,
)
from .backward import BackwardStepper
from .compat import zero
from .groups import Group, GroupReader, Layout
from .options import SharedOptions
from .runtime import step as stepping
from .runtime.bucket import Request
from .runtime.capture import is_capturing
from .runtime.drivers.base import Launch
from .runtime.guard import GradientGuard
from .runtime.library import Library
from .runtime.operands import COMPLEX_DTYPES, check_dtype
from .runtime.plan import Planner
from .runtime.settings import Settings, Unsupported, number
from .state import Parameter, Parameters
from .values import is_immutable


class FusedOptimizer(torch.optim.Optimizer):
    """Runs a rule on every backend, with all the shared options.

    A subclass sets `RULE` to a function made with `opforge.rules.rule`, and gets a constructor that takes the rule's
    keywords. For a rule in C++ it sets `BUILDER`, passes its `defaults` (with "lr", and "weight_decay" if it has
    one), and defines `state_names` and `hyperparameters`.

    Keyword Args:
        maximize: ascend instead of descend.
        master_weights: keep an fp32 master of each 16-bit parameter.
        master_bits: 24 or 32. As master_weights, but a bf16 parameter keeps only its master's low bits.
        state_dtype: of the moments, or "int8". By default the parameter's, but fp32 for fp16 and with masters.
        min_8bit_size: with "int8", a tensor of fewer elements keeps fp32 state.
        stochastic_rounding: round whatever is stored in 16 bits without bias.
        seed: of the rounding noise.
        grad_multiplier: multiplies each gradient as it is read.
        ema_decay: keep a moving average of the weights in fp32, such as with 0.999. See `averaged`.
        max_grad_norm: clip by the L2 norm over all groups, and skip a step whose norm is not finite.
        step_in_backward: update weights, and free their gradients, as backward makes them. step() does the rest.
        bucket_bytes: with step_in_backward, how many bytes of gradients gather before they are used.
        clipping: "running" lets step_in_backward clip, by an estimate of the norm (docs/stepping-in-backward.md).
        offload: keep the state and masters of CUDA parameters in pinned host memory.
    """

    RULE: ClassVar[TracedRule | None] = None
    BUILDER: ClassVar[type[OptimizerBuilder]]
    _TAKES_SPARSE: ClassVar[bool] = False
    _HOLDS_TABLES: ClassVar[bool] = False
    """It is made for sparse gradients, and a row is all that one index of a parameter's first dimension names."""
    _PICKLED: ClassVar[tuple[str, ...]] = (
        "_max_grad_norm",
        "_editable_limit",
        "_guard",
        "_roundings",
        "_storages",
        "_stepping_mode",
        "_has_own_ema_decay",
        "set_grad_none",
    )

    _step_supports_amp_scaling: Any = scaling.UnscalesInStep()
    _editable_limit: Any = None
    """`max_grad_norm` as it was given, if that is a tensor or the like."""
    _stepping_mode = options.Mode()
    _backward_stepper: BackwardStepper | None = None
    _has_own_ema_decay = False
    """A subclass has a hyperparameter of that name, which is then none of ours."""
    _lent_averages: dict[Tensor, Tensor] | None = None
    set_grad_none = True
    _served: set[str]
    _roundings: dict[Tensor, int]
    """How each parameter that has a master was last rounded from it (masters.py)."""
    _storages: dict[int, set[options.Storage]]
    """By group, the formats that its state has been checked or loaded in."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        rule = vars(cls).get("RULE")
        if "RULE" not in vars(cls) and "BUILDER" in vars(cls) and cls.hyperparameters is FusedOptimizer.hyperparameters:
            rule = cls.BUILDER.RULE
        if inspect.isfunction(rule):
            raise TypeError(f"{cls.__name__}.RULE is a plain function. Put @rule(...) of opforge.rules above it.")
        if isinstance(rule, TracedRule):
            cls.RULE = rule
            if cls.__init__ is FusedOptimizer.__init__ or hasattr(cls.__init__, "__signature__"):
                cls.__init__ = keywords.constructor(rule, FusedOptimizer.__init__)  # type: ignore[method-assign]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], **shared: Unpack[SharedOptions]) -> None:
        given: dict[str, Any] = dict(shared)
        self._stepping_mode = options.take_mode(given)
        self.max_grad_norm = given.pop("max_grad_norm", None)
        self._has_own_ema_decay = "ema_decay" in defaults
        self._guard = GradientGuard()
        self._builder = self._make_builder()
        super().__init__(params, defaults | options.group_defaults(given))
        self._start()

    def rule_for(self, group: Group) -> TracedRule | None:
        """Override it to give a group another rule. A keyword that the group lacks has that rule's default."""
        return self.RULE if isinstance(self.RULE, TracedRule) else None

    def state_names(self, group: Group) -> tuple[str, ...]:
        """The keys of the rule's state tensors, in the order of its slots."""
        if (rule := self.rule_for(group)) is None:
            raise NotImplementedError(f"{type(self).__name__} must define state_names()")
        return rule.slot_names(binding.keywords_of(self, rule, group))

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        """A value for each name in the rule's `hyperparameters`. Raises for one that is out of range.

        A traced rule reads the group's values, and takes those that this returns in their place.
        """
        if self.rule_for(group) is None:
            raise NotImplementedError(f"{type(self).__name__} must define hyperparameters()")
        return {}

    @property
    def max_grad_norm(self) -> float | None:
        # Reading a GPU tensor would break a graph capture, which fixes the value anyway.
        if self._editable_limit is not None and not is_capturing():
            self._max_grad_norm = options.read_max_grad_norm(self._editable_limit)
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        limit, editable = options.read_max_grad_norm(value), None if is_immutable(value) else value
        self._stepping_mode.check_limit(limit)
        self._max_grad_norm, self._editable_limit = limit, editable

    @property
    def backends(self) -> set[str]:
        """What served the last step, or will serve the first: "cpu", "cuda", "mps" or "foreach"."""
        return set(self._served) if self._served else binding.load_kernels(self, self.param_groups)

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
        """Updates every parameter that has a gradient. Only `step_in_backward` frees the gradients."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps each class's step with this, so it also encloses the hooks and a subclass's own step."""
        return compiling.as_one_operator(scaling.forgetting_scale_on_error(watching.with_hooks(func)))

    @torch_private.disable_dynamo  # the kernels are fused already, and tracing would specialize on addresses
    def _step(self) -> None:
        with self._planner.lock:
            if self._backward_stepper is not None:
                self._backward_stepper.finish_step()
                return
            limit, layouts, settings = self._read_options()
            request = requests.for_all(self, layouts)
            launches = self._planner.launches(request)
            stepping.configure(request, launches, settings)
            scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            controls = self._guard.controls(launches, request.grads, limit, scale, found_inf)
            stepping.run_passes(request, launches, controls)
            self._served = {launch.backend for launch in launches} or self._served
            self._after_step(request, launches, True)

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes inside it only add to the gradients, even with `step_in_backward`."""
        return contextlib.nullcontext() if self._backward_stepper is None else self._backward_stepper.accumulating()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Inside it the model holds the averages of `ema_decay`, and afterwards its own bits again."""
        return averaging.averaged(self)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        set_to_none = self.set_grad_none if set_to_none is None else set_to_none
        if self._backward_stepper is not None:
            self._backward_stepper.before_zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        count = len(self.param_groups)
        try:
            super().add_param_group(param_group)
            self._admit_group(param_group)
            if "_planner" in vars(self):
                binding.load_kernels(self, [param_group])
            if self._backward_stepper is not None:
                self._backward_stepper.watch(param_group["params"])
        except BaseException:
            del self.param_groups[count:]
            raise

    def init_from_master(self) -> None:
        """Rewrites the parameters from their masters, with the very bits that the last step stored."""
        full_precision.init_from_master(self)

    def full_state(self, param: Tensor) -> dict[str, Tensor]:
        """Copies of the parameter's slots and of its "master", as fp32 tensors of its shape, whatever their formats."""
        return full_precision.full_state(self, param)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """The model's state dict in fp32 on the CPU, with masters for weights. Under FSDP2 every rank must call it."""
        return full_precision.master_state_dict(self, model)

    def load_masters(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """Loads an fp32 state dict into the model, and the bits that its 16-bit weights drop into their masters."""
        full_precision.load_masters(self, model, state_dict)

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with values such as numpy's converted so that torch.load(weights_only=True) opens it."""
        if self._backward_stepper is not None:
            self._backward_stepper.warn_of_open_step("the optimizer was saved before step()")
        return checkpoint.make_portable(self, super().state_dict())

    @torch_private.disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Reads our checkpoints and those of the libraries in docs/checkpoints.md; all or nothing."""
        checkpoint.load(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        averaging.require_own_weights(self, "a copy of the optimizer")
        names = (*self._PICKLED, *torch_private.OPTIMIZER_INIT_ONLY, torch_private.WAS_CALLED)
        own = (name for name in names if name in vars(self) or (hasattr(self, name) and not hasattr(type(self), name)))
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_planner" in vars(self):
            vars(self).update(state)  # all at once, so that an interrupt finds the old or the new
            return
        # torch adds "differentiable" to the defaults here, from where it would reach later groups.
        defaults = state.get("defaults") or self.defaults
        super().__setstate__(state | {"defaults": dict(defaults)})
        self.defaults, self._builder = defaults, self._make_builder()
        self._start()

    # Hooks for our own subclasses.

    def _normalize_group(self, group: Group) -> None:
        """Rewrites a new group's options into the keys that checkpoints hold."""

    def _translate_checkpoint(self, live: Group, saved: Group, entries: list[dict[str, Any]]) -> None:
        """Rewrites copies of a group and its state, in place, before `saved` is laid over `live`."""

    def _translate_for_saving(self, live: Group, saved: Group, state: dict[Any, Any]) -> None:
        """Edits a saved group, or replaces its entries in `state`, which may be the live dictionaries."""

    def _exempt_from_decay(self, group: Group) -> frozenset[int]:
        return frozenset()

    def _bindings(self, group: Group) -> list[binding.Binding]:
        """For parameters of 0, 1, ... dimensions. The last is for all that have more, too."""
        return [binding.bind(self, group)]

    def _check_parameter(self, label: str, param: Tensor, group: Group) -> None:
        """Sees each trainable parameter of a new group."""
        if param.dtype not in COMPLEX_DTYPES:
            check_dtype(label, param)

    def _admit_gradient(self, parameter: Parameter, grad: Tensor) -> Tensor:
        """The gradient to step with. It sees a sparse one at every step, and a dense one when it is planned for."""
        if parameter.tensor.is_complex() and not parameter.takes_complex:
            raise Unsupported(
                f"{type(self).__name__} does not support complex parameters, and {parameter.label} is one. Use AdamW."
            )
        if grad.layout != torch.strided and not self._TAKES_SPARSE:
            raise Unsupported(
                f"{type(self).__name__} does not support sparse gradients, and the gradient of {parameter.label} is "
                "sparse. Use SparseAdam, RowWiseSparseAdam, SGD or an Adagrad, or make the gradient dense."
            )
        return grad

    def _first_value(self, parameter: Parameter, name: str) -> Any:
        group = self.param_groups[parameter.group]
        slot = parameter.program.slots[parameter.state_names.index(name)]
        state, rounding = self.state[parameter.tensor], self._rounding_of(parameter.tensor, group)
        weights = functools.partial(conversion.precise_weights, parameter, state, rounding)
        if slot.is_average:
            return weights()
        if (rule := self.rule_for(group)) is None or slot.name not in rule.slots:
            return 0.0
        if not callable(init := rule.slots[slot.name].init):
            return init
        values = binding.keywords_of(self, rule, group) | {"lr": group["lr"]}
        return conversion.initial_value(rule.slots[slot.name], weights, values)

    def _complete_state(self, parameter: Parameter, state: dict[str, Any]) -> None:
        if LOW_KEY in state and "master" in parameter.expected:
            self._roundings[parameter.tensor] = masters.AS_SPLIT
        rounding = self._rounding_of(parameter.tensor, self.param_groups[parameter.group]) if state else masters.NEAREST
        (seen := self._storages.setdefault(parameter.group, set())).add(parameter.layout.storage.without_noise)
        conversion.complete(parameter, state, functools.partial(self._first_value, parameter), rounding, len(seen) > 1)

    def _checks_rows(self, ids: Tensor) -> bool:
        """Whether a sparse gradient's ids must be seen to lie in the table, before any weight changes."""
        return True

    def _after_step(self, request: Request, launches: Sequence[Launch], is_first_part: bool) -> None:
        """Sees what ran. With `step_in_backward`, a step has several parts."""

    # The machinery.

    def _make_builder(self) -> OptimizerBuilder:
        if hasattr(self, "BUILDER"):
            return self.BUILDER()
        if not isinstance(self.RULE, TracedRule):
            raise TypeError(f"{type(self).__name__} has no rule. Set its RULE to a function made with @rule(...).")
        return builder_for(self.RULE, f"{type(self).__name__}Builder")

    def _start(self) -> None:
        self._group_reader = GroupReader()
        self._served, self._handle = set(), compiling.handle_of(self)
        vars(self).update({"_roundings": {}, "_storages": {}} | vars(self))
        self._planner = Planner(Library(self._builder))  # last, because it marks the optimizer as started
        binding.load_kernels(self, self.param_groups)
        self._backward_stepper = BackwardStepper(self) if self._stepping_mode.step_in_backward else None

    def _read_options(self) -> tuple[float, list[Layout], list[Settings]]:
        """The clipping limit, or 0, and what each group asks of this step."""
        limit = self.max_grad_norm or 0.0
        if self._lent_averages is not None:
            averaging.require_own_weights(self, "a step")
        if not self._served:
            zero.refuse_name_patterns(self.param_groups)
        layouts, settings = self._group_reader.read(self.param_groups, self._parse_group)
        if not self._served:
            programs = [each.program for layout in layouts for each in layout.treatments]
            zero.check_partitions(self.param_groups, programs, bool(limit))
            offload.require_room(self, self.state)
        return limit, layouts, settings

    def _admit_group(self, group: Group) -> None:
        options.check_new_group(group)
        for index, param in enumerate(group["params"]):
            if param.requires_grad:
                self._check_parameter(f"parameter {index} of group {len(self.param_groups) - 1}", param, group)
        options.normalize(group)
        self._normalize_group(group)
        options.warn_of_misspellings(group, self.defaults)
        number("lr", group["lr"])
        self._parse_group(group)

    def _parse_group(self, group: Group) -> tuple[Layout, Settings]:
        return binding.parse(self, group)

    def _parameters(self, groups: Sequence[Group]) -> Parameters:
        # A schedule that has run out may leave a negative lr, which matters only to another step.
        return Parameters(groups, [self._parse_group(group | {"lr": 0.0})[0] for group in groups], self._HOLDS_TABLES)

    def _rounding_of(self, param: Tensor, group: Group) -> int:
        return self._roundings[param] if param in self._roundings else masters.rounding_of(group)
