"""The hooks that report each finished gradient. A parameter has at most one, of the optimizer that asked last."""

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from ... import torch_private

_OWNERS: "weakref.WeakValueDictionary[int, Hooks]" = weakref.WeakValueDictionary()
"""Each parameter's hooks, by its id. That id may since have passed to another tensor, so the owner must confirm it."""


class _Registration(NamedTuple):
    handle: RemovableHandle
    contents: int
    """This names what the parameter held when the hook was connected, which `torch.utils.swap_tensors` replaces."""


class Hooks:
    """The hooks keep neither the owner of `method` nor the parameters alive, and go when this object is dropped.

    A parameter is known only by its id, because torch cannot swap a tensor that has a weak reference.
    """

    def __init__(self, method: Callable[[Tensor], None], has_claimed: Callable[[Tensor], bool]) -> None:
        weak, self.has_claimed = weakref.WeakMethod(method), weakref.WeakMethod(has_claimed)

        def call(param: Tensor) -> None:
            if (alive := weak()) is not None:
                alive(param)

        untraced = torch_private.disable_dynamo(call)

        def hook(param: Tensor) -> None:
            # Turning the compiler off costs as much as all the rest, so it is done only while the compiler is on.
            (untraced if torch.compiler.is_dynamo_compiling() else call)(param)

        self._hook = hook
        self._held: dict[int, _Registration] = {}
        weakref.finalize(self, _remove_all, self._held).atexit = False

    def __len__(self) -> int:
        return len(self._held)

    def add(self, params: Iterable[Tensor]) -> None:
        """Takes the parameters over from any other optimizer."""
        for param in params:
            owner = _owner_of(param)
            if owner is self or not _can_have_hook(param):
                continue
            if owner is not None:
                owner.remove(id(param))
            # torch refuses a hook on a frozen tensor, but keeps one. So it is there when the tensor is unfrozen.
            was_trained = param.requires_grad
            try:
                handle = param.requires_grad_().register_post_accumulate_grad_hook(self._hook)
            finally:
                param.requires_grad_(was_trained)
            self._held[id(param)] = _Registration(handle, torch_private.contents_id(param))
            _OWNERS[id(param)] = self

    def follow(self, params: list[Tensor]) -> bool:
        """Leaves hooks on just these parameters. Returns False if another optimizer has some, which it keeps."""
        for key in self._held.keys() - map(id, params):
            self.remove(key)
        available = [param for param in params if _owner_of(param) in (self, None)]
        self.add(available)
        return len(available) == len(params)

    def reconnect(self, params: Iterable[Tensor]) -> bool:
        """Swapping a tensor's contents silences its hooks. This revives them, and returns whether any was swapped."""
        was_swapped = False
        for param in params:
            if _owner_of(param) is self:
                torch_private.reconnect_gradient_hooks(param)
                (handle, before), now = self._held[id(param)], torch_private.contents_id(param)
                self._held[id(param)] = _Registration(handle, now)
                was_swapped |= now != before
        return was_swapped

    def is_on(self, param: Tensor) -> bool:
        held = self._held.get(id(param))
        return held is not None and held.handle.id in torch_private.gradient_hooks(param)

    def remove(self, key: int) -> None:
        self._held.pop(key).handle.remove()
        if _OWNERS.get(key) is self:
            del _OWNERS[key]


def is_stepped_in_backward(param: Tensor) -> bool:
    return _owner_of(param) is not None


def is_claimed(param: Tensor) -> bool:
    """Whether an optimizer has found the parameter's gradient final, and will use it up."""
    has_claimed = None if (owner := _owner_of(param)) is None else owner.has_claimed()
    return has_claimed is not None and has_claimed(param)


def _owner_of(param: Tensor) -> Hooks | None:
    owner = _OWNERS.get(id(param))
    return owner if owner is not None and owner.is_on(param) else None


def _can_have_hook(param: Tensor) -> bool:
    is_trainable = param.is_floating_point() or param.is_complex()
    return is_trainable and not is_lazy(param) and param.is_leaf and not param.is_inference()


def _remove_all(held: dict[int, _Registration]) -> None:
    for registration in held.values():
        registration.handle.remove()


def before_each_forward(method: Callable[[], None]) -> Callable[[], object]:
    """Calls the method before any module runs, until the returned function is called or the method's owner dies."""
    weak = weakref.WeakMethod(method)

    def call(*_: object) -> None:
        if (alive := weak()) is not None:
            alive()

    handle = torch.nn.modules.module.register_module_forward_pre_hook(torch_private.disable_dynamo(call))
    stop = weakref.finalize(method.__self__, handle.remove)  # type: ignore[attr-defined]
    stop.atexit = False
    return stop
