"""The base of every fused optimizer. It speaks torch's protocol, and hands all work to the owners below it."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Unpack, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import torch_private
from ..op_builder.optimizers.builder import OptimizerBuilder
from ..op_builder.optimizers.builtin import CATALOGUED
from ..rules import TracedRule
from .backward.stepper import BackwardStepper
from .checkpoint import export, loading, saving
from .compat import compiling, scaling
from .engine.stepper import Durable, Stepper
from .options import keywords, table
from .options.choices import Choices
from .options.family import Family
from .options.table import SharedOptions
from .options.values import Group
from .state import averaging, full_precision

_KEPT_ATTRIBUTES = ("_sets_grad_none", "check_indices", *torch_private.OPTIMIZER_INIT_ONLY, torch_private.WAS_CALLED)


class FusedOptimizer(torch.optim.Optimizer):
    """Runs a rule on every backend, with all the shared options.

    A subclass sets `RULE` to a function made with `opforge.rules.rule`, or `BUILDER` to a builder of one, and gets a
    constructor that takes the rule's keywords.

    Keyword Args:
        maximize: ascend instead of descend.
        master_weights: keep an fp32 master of each 16-bit parameter.
        master_bits: 24 or 32. As master_weights, but a bf16 parameter keeps only its master's low bits.
        state_dtype: of the moments, or "int8". By default the parameter's, but fp32 for fp16 and with masters.
        min_8bit_size: with "int8", a tensor of fewer elements keeps fp32 state.
        stochastic_rounding: True by default: whatever is stored in 16 bits is rounded without bias, so that small
            updates add up. False rounds to nearest, as torch does.
        seed: of the rounding noise.
        grad_multiplier: multiplies each gradient as it is read.
        ema_decay: keep a moving average of the weights in fp32, such as with 0.999. See `averaged`.
        max_grad_norm: clip by the L2 norm over all groups, and skip a step whose norm is not finite.
        step_in_backward: update weights, and free their gradients, as backward makes them. step() does the rest.
        bucket_bytes: with step_in_backward, how many bytes of gradients gather before they are used.
        clipping: "running" lets step_in_backward clip, by an estimate of the norm (docs/stepping-in-backward.md).
        offload: True keeps the state and masters of CUDA parameters in pinned host memory, and False on their device.
            By default they live where the parameter does, which after `opforge.memory.offload` is pinned memory.
    """

    RULE: ClassVar[TracedRule]
    BUILDER: ClassVar[type[OptimizerBuilder]]
    FAMILY: ClassVar[type[Family]] = Family

    _step_supports_amp_scaling: Any = scaling.UnscalesInStep(lambda self: self._stepper.unscales_in_step)
    # Lightning wraps an optimizer in a subclass that forwards only what its class lacks, so this has no default here.
    _own_stepper: Stepper

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        rule = vars(cls).get("RULE", getattr(vars(cls).get("BUILDER"), "RULE", None))
        if inspect.isfunction(rule):
            raise TypeError(f"{cls.__name__}.RULE is a plain function. Put @rule(...) of opforge.rules above it.")
        if isinstance(rule, TracedRule):
            cls.RULE = rule
            if rule in CATALOGUED and "BUILDER" not in vars(cls):
                cls.BUILDER = CATALOGUED[rule]
            if cls.__init__ is FusedOptimizer.__init__ or hasattr(cls.__init__, "__signature__"):
                cls.__init__ = keywords.constructor(rule, FusedOptimizer.__init__)  # type: ignore[method-assign]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], **shared: Unpack[SharedOptions]) -> None:
        self._assemble(
            Durable(Choices(vars(self).pop("_early_options", {}) | shared, has_own_ema_decay="ema_decay" in defaults))
        )
        super().__init__(params, defaults | table.group_defaults(shared))
        self._start()

    def rule_for(self, group: Group) -> TracedRule:
        """Override it to give a group another rule. A keyword that the group lacks has that rule's default."""
        return self.RULE

    def state_names(self, group: Group) -> tuple[str, ...]:
        """The keys of the rule's state tensors, in the order of its slots."""
        rule = self.rule_for(group)
        return rule.slot_names(self._stepper.options.family.keywords_for(rule, group))

    def hyperparameters(self, group: Group) -> Mapping[str, Any]:
        """Override it to check a group, or to give the rule other values than the group's. It runs at every step."""
        return {}

    @property
    def max_grad_norm(self) -> float | None:
        return self._stepper.options.choices.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if hasattr(self, "_own_stepper"):
            self._stepper.options.choices.max_grad_norm = value
        else:  # A subclass may set it before it calls our constructor.
            self._early_options = {"max_grad_norm": value}

    @property
    def set_grad_none(self) -> bool:
        """The default of `zero_grad(set_to_none=)`."""
        return getattr(self, "_sets_grad_none", True)

    @set_grad_none.setter
    def set_grad_none(self, value: bool) -> None:
        self._sets_grad_none = value

    @property
    def backends(self) -> set[str]:
        """What served the last step, or will serve the first: "cpu", "cuda", "mps" or "foreach"."""
        return set(self._stepper.served) or self._stepper.load_kernels(self.param_groups)

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped as non-finite. Reading it syncs with the device."""
        return self._stepper.guard.skipped_steps

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping; None when clipping is off."""
        return self._stepper.grad_norm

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

    @torch_private.disable_dynamo  # The kernels are fused already, and tracing would specialize on addresses.
    def _step(self) -> None:
        self._stepper.step(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps each class's step with this, so it also encloses the hooks and a subclass's own step."""
        with_hooks = torch.optim.Optimizer.profile_hook_step(func)
        return compiling.as_one_operator(scaling.forgetting_scale_on_error(with_hooks))

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes inside it only add to the gradients, even with `step_in_backward`."""
        return self._stepper.accumulating()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside it the model holds the averages of `ema_decay`, and afterwards its own bits again."""
        with self._stepper.between_steps():
            self._stepper.require_closed_step("averaged()")
        with averaging.lending_averages(self._stepper.store):
            yield

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        set_to_none = self.set_grad_none if set_to_none is None else set_to_none
        self._stepper.before_zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: Group) -> None:
        count = len(self.param_groups)
        try:
            # torch would hash every parameter of every group again, so it completes this one beside the first alone.
            checker = object.__new__(torch.optim.Optimizer)
            vars(checker).update(vars(self), defaults=self.defaults, param_groups=self.param_groups[:1])
            checker.add_param_group(param_group)
            self.param_groups.append(param_group)
            self._stepper.options.admit(param_group)
            if self._stepper.is_started:
                saving.describe_new_group(self._stepper.store)
                self._stepper.take_groups([param_group])
        except BaseException:
            del self.param_groups[count:]
            raise

    def init_from_master(self) -> None:
        """Rewrites the parameters from their masters, with the very bits that the last step stored."""
        full_precision.init_from_master(self._stepper.store)

    def full_state(self, param: Tensor) -> dict[str, Tensor]:
        """Copies of the parameter's slots and of its "master", as fp32 tensors of its shape, whatever their formats."""
        return full_precision.full_state(self._stepper.store, param)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """The model's state dict in fp32 on the CPU, with masters for weights. Under FSDP2 every rank must call it."""
        return full_precision.master_state_dict(self._stepper.store, model)

    def load_masters(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """Loads an fp32 state dict into the model, and the bits that its 16-bit weights drop into their masters."""
        full_precision.load_masters(self._stepper.store, model, state_dict)

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with values such as numpy's converted so that torch.load(weights_only=True) opens it."""
        return saving.state_dict(self._stepper, super().state_dict)

    def torch_state_dict(self) -> dict[str, Any]:
        """A checkpoint for torch's class of this name: CPU copies with 8-bit state decoded, and no masters or average.

        Under FSDP2 every rank must call it, and gets whole tensors.
        """
        return export.torch_state_dict(self._stepper)

    @torch_private.disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Reads our checkpoints and those of the libraries in docs/migrating.md; all or nothing."""
        loading.load(self._stepper, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.store.require_own_weights("a copy of the optimizer")
        own = (name for name in _KEPT_ATTRIBUTES if name in vars(self) or not hasattr(type(self), name))
        attributes = {name: getattr(self, name) for name in own if hasattr(self, name)}
        return super().__getstate__() | attributes | {"_durable": self._stepper.durable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_durable" not in state:  # torch's protocol also calls this after a load.
            vars(self).update(state)
            return
        # torch adds "differentiable" to the defaults here, from where it would reach later groups.
        super().__setstate__(state | {"defaults": dict(state["defaults"])})
        self.defaults = state["defaults"]
        self._assemble(vars(self).pop("_durable"))
        self._start()

    @property
    def _stepper(self) -> Stepper:
        self._own_stepper.options.family.adopt(self)
        return self._own_stepper

    def _assemble(self, durable: Durable) -> None:
        stepper = BackwardStepper if durable.choices.mode.step_in_backward else Stepper
        self._own_stepper = stepper(self.FAMILY(self), durable)

    def _start(self) -> None:
        compiling.register(self)
        saving.describe_groups(self._stepper.store)
        self._stepper.start()


def stepper_of(optimizer: FusedOptimizer) -> Stepper:
    """Lets opforge's integrations reach what stands behind an optimizer. It is no public interface."""
    return optimizer._stepper  # noqa: SLF001
