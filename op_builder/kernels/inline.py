"""`load_kernels`: a KernelBuilder without a subclass."""

import inspect
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

from ..sources import SourceText
from .backends import Backend
from .builders import KernelBuilder, libraries_of

Source = str | os.PathLike[str]
_SUFFIXES = {"cpu": "cpp", "cuda": "cu"}


def load_kernels(name: str, *, cpu: Source | None = None, cuda: Source | None = None, fallback: Any = None) -> Any:
    """Returns the sources' `extern "C"` functions. Each follows its tensors' device, and is built at its first call.

    A `str` is source text, and a `Path` is a file. `fallback` holds Python functions with the same names and positional
    arguments: as a module, a class, an object or a dict. If there is only one function, it may be given by itself.
    """
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"the first argument of load_kernels must be the op's name, but got {name!r}")
    if not re.fullmatch(r"[^\0-\x1f(){};]+", name):
        raise ValueError(f"{name[:40]!r} cannot name an op. Pass a name first, and the source as cpu= or cuda=.")
    given = {
        backend: _as_source(name, backend, each) for backend, each in (("cpu", cpu), ("cuda", cuda)) if each is not None
    }
    if not given:
        raise TypeError(f"load_kernels({name!r}) needs a source. Pass cpu=, cuda= or both.")
    members: dict[str, Any] = {"NAME": name, "GIVEN": given, "__module__": __name__}
    if fallback is not None:
        members["fallback"] = lambda builder: _as_namespace(builder, fallback)
    return type("InlineBuilder", (_InlineBuilder,), members)().load()


class _InlineBuilder(KernelBuilder):
    GIVEN: ClassVar[Mapping[str, Path | SourceText]]

    def builder(self) -> Any:
        raise TypeError(
            f"{self.name} comes from load_kernels, and so has no module beside which a wheel could hold its kernels. "
            "Subclass KernelBuilder in your package."
        )

    def _kind(self) -> Hashable:
        return _InlineBuilder  # Each call makes a subclass, which must not try a failed build again.

    def _sources_for(self, backend: Backend) -> Sequence[Path | SourceText]:
        return [self.GIVEN[backend.NAME]] if backend.NAME in self.GIVEN else []


def _as_source(op: str, backend: str, given: Source) -> Path | SourceText:
    if isinstance(given, os.PathLike):
        return Path(given).expanduser().absolute()
    if not isinstance(given, str):
        raise TypeError(f"{backend}= takes source text as a str, or a file as a Path, but got {type(given).__name__}")
    if re.fullmatch(r"[^\n{;#]+", given.strip()):
        raise ValueError(
            f"{backend}={given!r} is a str, which stands for source text. For a file, pass Path({given!r})."
        )
    return SourceText(f"{op}.{_SUFFIXES[backend]}", given)


def _as_namespace(builder: KernelBuilder, fallback: Any) -> Any:
    if isinstance(fallback, Mapping):
        return SimpleNamespace(**fallback)
    if not callable(fallback) or inspect.isclass(fallback):
        return fallback
    names = {name for each in libraries_of(builder).values() for name in each.source.exported_names}
    return SimpleNamespace(**{names.pop() if len(names) == 1 else getattr(fallback, "__name__", ""): fallback})
