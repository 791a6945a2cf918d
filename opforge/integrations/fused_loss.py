"""`fuse_loss`: a causal language model's own forward runs, but its head puts off the logits."""

import contextlib
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import torch_private
from ..methods import rebind, wrap_method
from ..op_builder.torch_build import constant_while_compiling
from .deferred_logits import Deferral
from .logit_forms import is_autocast

Model = TypeVar("Model", bound=nn.Module)

_CALLS_THAT_MAY_WAIT = 2
"""A loop still holds the outputs of its last call during the next. Any older ones are being collected."""
_PLAIN_TYPES = (Tensor, nn.Parameter, torch_private.FakeTensor)
_WITHOUT_LABELS = "it is trained without `labels`, as under the Trainer's label_smoothing_factor or compute_loss_func"


@dataclass
class _History:
    causes_given: set[str] = field(default_factory=set)
    deferrals: list["weakref.ref[Deferral]"] = field(default_factory=list)


_HISTORIES: "weakref.WeakKeyDictionary[nn.Module, _History]" = weakref.WeakKeyDictionary()


def fuse_loss(model: Model) -> Model:
    """Makes a Hugging Face language model use `linear_cross_entropy` whenever it gets `labels`. Returns the model.

    The loss and the gradients stay the model's own, and `outputs.logits` is computed if something reads it.
    A model that does more with its logits than scale and cap them keeps its own path, and warns once.
    """
    wrap_method(target := _language_model_in(model), "forward", _forward)
    wrap_method(target, torch_private.REPLICATE, _replicate)
    return model


def _language_model_in(model: Any) -> Any:
    """Finds the model inside wrappers, such as those of PEFT, DDP and torch.compile."""
    modules: Any = model.modules() if isinstance(model, nn.Module) else ()
    for each in modules:
        if hasattr(type(each), "get_output_embeddings") and hasattr(type(each), "loss_function"):
            if each.get_output_embeddings() is not None and _place_of_labels(type(each)) is not None:
                return each
            break
    raise TypeError(
        f"fuse_loss needs a Hugging Face model that has a language head and takes `labels`, but got a "
        f"{type(model).__name__}. Load it with AutoModelForCausalLM, or call opforge.ops.linear_cross_entropy yourself."
    )


@constant_while_compiling
def _place_of_labels(cls: Any) -> int | None:
    names = list(inspect.signature(cls.forward).parameters)[1:]
    return names.index("labels") if "labels" in names else None


def _replicate(model: nn.Module, replicate: Callable[[], nn.Module]) -> nn.Module:
    rebind(replica := replicate(), model)
    return replica


def _forward(model: Any, own: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    place = _place_of_labels(type(model)) if arguments else None
    if (arguments[place] if place is not None and place < len(arguments) else keywords.get("labels")) is None:
        if not torch.compiler.is_compiling() and model.training and torch.is_grad_enabled():
            _warn_once(model, _WITHOUT_LABELS)
        return own(*arguments, **keywords)
    if torch.compiler.is_compiling():
        _warn_of_compiling(type(model).__name__)
        return own(*arguments, **keywords)
    if torch_private.is_transforming() or torch_private.is_jit_tracing():
        return own(*arguments, **keywords)
    with _deferring(model):
        return own(*arguments, **keywords)


@constant_while_compiling
def _warn_of_compiling(name: str) -> None:
    warnings.warn(
        f"fuse_loss has no effect while {name} is compiled whole, so its logits are computed. Compile its layers, "
        "or `model.base_model`, instead.",
        stacklevel=2,
    )


@contextlib.contextmanager
def _deferring(model: Any) -> Iterator[None]:
    # The head is looked up at each call, since PEFT and resize_token_embeddings replace it.
    head, history = model.get_output_embeddings(), _HISTORIES.setdefault(model, _History())
    _compute_collected_logits(history)
    deferral = Deferral(any(map(torch_private.is_managed_by_fsdp, head.modules())))
    mode = _PuttingOff(deferral, getattr(head, "out_features", None))
    with (
        head.register_forward_pre_hook(mode.begin),
        head.register_forward_hook(mode.end, prepend=True, always_call=True),
        contextlib.closing(mode),  # torch calls no hook after Ctrl-C.
    ):
        yield
    for product in deferral.products:
        product.outlast_training()
    history.deferrals.append(weakref.ref(deferral))
    deferral.has_returned = True
    if cause := _cause_of_own_path(deferral):
        _warn_once(model, cause)


def _warn_once(model: nn.Module, cause: str) -> None:
    if cause not in (given := _HISTORIES.setdefault(model, _History()).causes_given):
        given.add(cause)
        warnings.warn(f"{type(model).__name__} keeps its own logits despite fuse_loss: {cause}.", stacklevel=3)


def _cause_of_own_path(deferral: Deferral) -> str | None:
    if deferral.reader is not None:
        return f"its logits go through `{deferral.reader}` in a way that is more than a scale, a cap and a plain loss"
    if not deferral.products:
        return "its head is no plain linear layer"
    return None if deferral.has_fused_a_loss else "it takes no cross-entropy of its logits"


def _compute_collected_logits(history: _History) -> None:
    """Each call's logits hold a copy of the head's weights. For a user who collects them, small logits are cheaper."""
    waiting = [each for alive in history.deferrals if (each := alive()) is not None and each.reader is None]
    for deferral in waiting[: 1 - _CALLS_THAT_MAY_WAIT]:
        if any(product.is_larger_than_its_logits for product in deferral.products):
            with contextlib.suppress(RuntimeError):  # Whoever reads these logits gets the error.
                deferral.compute("a later call")
    history.deferrals = list(map(weakref.ref, waiting[1 - _CALLS_THAT_MAY_WAIT :]))


class _PuttingOff(TorchFunctionMode):
    """While the head runs, this puts off each `linear` that gives logits: its own, and those of its adapters."""

    def __init__(self, deferral: Deferral, class_count: int | None) -> None:
        super().__init__()
        self._deferral, self._class_count, self._entered = deferral, class_count, contextlib.ExitStack()
        self._thread = threading.get_ident()

    def begin(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:  # The head's hooks also run for calls in other threads.
            self._entered.enter_context(self)

    def end(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self.close()

    def close(self) -> None:
        self._entered.close()

    def __torch_function__(self, function: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if function is nn.functional.linear and not keywords and self._gives_logits(*arguments):
            return self._deferral.linear(*arguments)
        return function(*arguments, **keywords or {})

    def _gives_logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        """Anything unusual, and any mistake, is left to torch's own `linear`."""
        tensors = [hidden, weight] if bias is None else [hidden, weight, bias]
        if not all(type(each) in _PLAIN_TYPES and each.is_floating_point() for each in tensors):
            return False
        is_cast = is_autocast(hidden.device)
        are_alike = all(each.device == hidden.device and (is_cast or each.dtype == hidden.dtype) for each in tensors)
        fits = weight.shape == (self._class_count, hidden.shape[-1]) and not (hidden.is_nested or hidden.is_meta)
        return are_alike and fits and self._deferral.reader is None and self._deferral.is_in_its_mode
