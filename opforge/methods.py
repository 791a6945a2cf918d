"""Wraps a method of one object, and leaves its class alone."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

_WRAPPERS = "opforge_wrappers"
"""This attribute of a function lists what wraps it. functools.wraps hands it on to others' wrappers."""


def wrap_method(owner: Any, name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    """Turns each later call into `around(owner, method, *args, **kwargs)`, unless it is one already.

    The result is a bound method with the old signature, which is what Trainer and Accelerate expect. A deep copy of
    the owner calls `around` with the copy, and a pickled one loses the wrapper. Returns the method's function.
    """
    current = getattr(owner, name)
    function: Callable[..., Any] = getattr(current, "__func__", None) or getattr(type(owner), name)
    if around in (wrappers := getattr(current, _WRAPPERS, ())):
        return function
    # A method that the object itself has stays in an attribute, so that a deep copy binds it anew.
    earlier = next(key for at in itertools.count() if (key := f"opforge_{name}_{at}") not in vars(owner))
    if is_own := name in vars(owner):
        vars(owner)[earlier] = current

    @functools.wraps(function)
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        inner = getattr(self, earlier) if is_own else functools.partial(function, self)
        return around(self, inner, *arguments, **keywords)

    if not (is_own and hasattr(current, "__wrapped__")):
        # Accelerate's unwrap_model follows `__wrapped__` to its end, which should be here unless we wrap its wrapper.
        vars(method)["__signature__"] = inspect.signature(vars(method).pop("__wrapped__"))
    method.__name__ = name  # A bound method is pickled by its name.
    setattr(method, _WRAPPERS, (*wrappers, around))
    vars(owner)[name] = types.MethodType(method, owner)
    return method


def rebind(copy: Any, original: Any) -> None:
    """Makes the wrapped methods of a shallow copy its own."""
    bound = (item for item in vars(copy).items() if isinstance(item[1], types.MethodType))
    vars(copy).update({name: types.MethodType(it.__func__, copy) for name, it in bound if it.__self__ is original})
