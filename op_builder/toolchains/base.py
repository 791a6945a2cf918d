"""The interface of a compiler of header-free kernels, and the unit that it compiles."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, TypeVar

from ..cache import folder
from ..cache.entries import LOG, BinarySpec, Built, Readiness, build_and_load, find_cached, find_prebuilt
from .diagnostics import addressing_the_author

Loaded = TypeVar("Loaded")


class Toolchain(ABC):
    """Compiles one self-contained text for one target."""

    BACKEND: ClassVar[str]
    FLAGS_FOR_USERS_CODE: ClassVar[tuple[str, ...]] = ()
    """These flags make errors of the warnings that mean a crash at run time, and let ordinary loops be fast."""

    @abstractmethod
    def targets(self) -> Sequence[str]:
        """The targets whose binaries run here. The first is the best, and the one to build."""

    @abstractmethod
    def flags(self, target: str) -> list[str]: ...

    @abstractmethod
    def fingerprint(self) -> str | None:
        """Identifies the compiler and the variables that steer it, without starting it.

        Returns None if it is absent.
        """

    @abstractmethod
    def check(self) -> None:
        """Raises IncompatibleError if a tool is missing."""

    def probe(self) -> None:
        """Raises as `check` does, but may also try the tools out."""
        self.check()

    def outside_files(self, source: str, flags: Sequence[str]) -> Collection[str]:
        """The paths at which the compiler may look for libraries, and for the headers that were not pasted in."""
        return ()

    @abstractmethod
    def compile(self, source: str, flags: Sequence[str], folder: Path) -> Built: ...


class Unit(BinarySpec):
    """One text, compiled by a toolchain for a target.

    With `users_code`, the build shows the compiler's warnings, and a missing `return` is an error.
    """

    def __init__(
        self,
        op: str,
        source: str,
        toolchain: Toolchain,
        target: str | None = None,
        flags: Sequence[str] = (),
        *,
        users_code: bool = False,
    ) -> None:
        super().__init__(op, target or toolchain.targets()[0])
        self.source = source
        self.toolchain = toolchain
        self.users_code = users_code
        self.extra_flags = [*(toolchain.FLAGS_FOR_USERS_CODE if users_code else ()), *flags]
        self.flags = [*toolchain.flags(self.target), *self.extra_flags]

    def inputs(self) -> Sequence[str]:
        return [self.source, *self.flags]

    def compiler_fingerprint(self) -> str | None:
        return self.toolchain.fingerprint()

    def check(self) -> None:
        self.toolchain.check()

    def outside_files(self) -> Collection[str]:
        return self.toolchain.outside_files(self.source, self.flags)

    def build(self, folder: Path) -> Built:
        with addressing_the_author(self.op, folder / LOG) if self.users_code else contextlib.nullcontext():
            return self.toolchain.compile(self.source, self.flags, folder)

    def ready_binaries(self) -> Iterator[tuple[Readiness, Path]]:
        targets = self.toolchain.targets()
        units = [Unit(self.op, self.source, self.toolchain, target, self.extra_flags) for target in targets]
        if folder.prebuilt_folders():
            yield from (("prebuilt", binary) for binary in map(find_prebuilt, units) if binary)
        # A cached binary for a lower level is used only where there is no compiler to build the best level.
        for unit in units if self.toolchain.fingerprint() is None else [self]:
            if binary := find_cached(unit):
                yield "cached", binary

    def load(self, load: Callable[[Path], Loaded], verbose: bool = False) -> Loaded:
        ready = self.load_ready(load)
        return build_and_load(self, load, verbose) if ready is None else ready
