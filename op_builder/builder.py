"""The base of every op builder."""

import logging
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from .errors import BuildError

logger = logging.getLogger("opforge")


@dataclass(frozen=True)
class Status:
    """What `load()` would do now, and why."""

    state: Literal["prebuilt", "cached", "buildable", "fallback", "unavailable"]
    reason: str = ""
    remedy: str = ""


class Builder(ABC):
    """Names an op, says whether it can be built here, and loads it."""

    NAME: ClassVar[str]
    BUILD_VAR: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "NAME" in vars(cls) and "BUILD_VAR" not in vars(cls):
            cls.BUILD_VAR = f"DS_BUILD_{cls.NAME.upper()}"

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    @classmethod
    def for_backend(cls, backend: str) -> type[Self]:
        """The subclass that serves this op on "cpu", "cuda" or "mps"."""
        return cls

    @abstractmethod
    def absolute_name(self) -> str:
        """The dotted name of what `load()` returns."""

    @abstractmethod
    def check(self) -> None:
        """Raises IncompatibleError if this machine can neither load nor build the op. Compiles no op."""

    @abstractmethod
    def status(self) -> Status:
        """Compiles no op."""

    @abstractmethod
    def load(self, verbose: bool = False) -> Any:
        """The op's functions: from memory, a prebuild or the cache, or else compiled now."""

    def is_compatible(self, verbose: bool = False) -> bool:
        try:
            self.check()
        except BuildError as error:
            if verbose:
                self.warning(str(error))
            return False
        return True

    def warning(self, message: str) -> None:
        logger.warning("opforge: %s: %s", self.name, message)

    def resolve_path(self, path: str | Path, declared_by: str) -> Path:
        """Finds a relative path beside the module whose class defines `declared_by`, or in its packages."""
        owner = next(cls for cls in type(self).__mro__ if declared_by in vars(cls))
        module = sys.modules.get(owner.__module__)
        file = getattr(module, "__file__", None)
        if file is None:
            return Path(path).absolute()
        depth = len((getattr(module, "__package__", None) or "").split("."))
        candidates = [folder / path for folder in Path(file).absolute().parents[: depth + 1]]
        return next(filter(Path.exists, candidates), candidates[0])
