"""Changes each library as the program imports it, so that constructing its optimizer gives ours."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import log
from .names import LIBRARIES, is_replaced
from .settings import Settings


def install() -> None:
    log.start(settings := Settings.inherited())
    patches: dict[str, Callable[[ModuleType], None]] = {
        name: functools.partial(_redirect_optimizers, settings) for name in LIBRARIES
    }
    patches["transformers.trainer"] = lambda module: _late("trainers").patch(module.Trainer, settings)
    sys.meta_path.insert(0, _Watcher(patches))


def _late(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _redirect_optimizers(settings: Settings, module: ModuleType) -> None:
    for name, cls in vars(module).items():
        if isinstance(cls, type) and is_replaced(module.__name__, name):
            _redirect(cls, module.__name__, settings)


def _redirect(original: Any, library: str, settings: Settings) -> None:
    """The class itself stays, so every name for it is reached, and its subclasses keep the code that they expect."""

    @functools.wraps(original.__init__)
    def construct(cls: type, /, *arguments: Any, **keywords: Any) -> Any:
        if not (arguments or keywords):  # pickle and copy make an empty object first.
            return object.__new__(cls)
        if cls is not original:
            log.say(f"{cls.__module__}.{cls.__name__} stays as it is, since a subclass may step in its own way")
            return object.__new__(cls)
        return _late("counterparts").construct(library, original, arguments, keywords, settings)

    original.__new__ = staticmethod(construct)


class _Watcher(MetaPathFinder):
    def __init__(self, patches: dict[str, Callable[[ModuleType], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._patches:
            return None
        # An earlier finder has been asked already, or is the one that is asking this one.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next((each for each in found if each is not None), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader, self._patches[name])
        return spec


class _PatchingLoader(Loader):
    def __init__(self, loader: Loader, patch: Callable[[ModuleType], None]) -> None:
        self._loader, self._patch = loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._patch(module)
