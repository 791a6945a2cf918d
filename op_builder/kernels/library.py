"""An op's kernels for one backend: their text, the units that it compiles to, and their loaded functions."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from .. import switches
from ..cache.entries import Readiness, load_once
from ..declarations import Declarations, declared_flags, declared_paths
from ..errors import IncompatibleError, LoadError, naming_errors
from ..loading import memo
from ..sources import SourceText, inline_includes
from ..toolchains.base import Toolchain, Unit
from .backends import Backend
from .constants import as_literals
from .exports import ExportedFunctions
from .functions import Compiled
from .prelude import SCALARS, uses, whole_text
from .prototypes import DescribedSource


@dataclasses.dataclass(frozen=True)
class Library:
    """The sources are read once, so that a dtype, a GPU or a set of constants that is met later gets the same code."""

    op: str
    backend: Backend
    source: DescribedSource
    flags: Sequence[str]
    checks_bounds: bool
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, builder: Declarations, backend: Backend, sources: Sequence[Path | SourceText]) -> Self:
        """Joins the sources and their headers into one text."""
        flags = [flag for method in backend.FLAG_METHODS for flag in declared_flags(builder, method)]
        flags += [f"-l{library}" for library in declared_flags(builder, "libraries_args") if backend.NAME == "cpu"]
        for flag in flags:
            if flag.startswith(("-I", "-include", "--include-path", "--pre-include")):
                raise IncompatibleError(f"the cache cannot see headers behind {flag!r}", "Use include_paths().")
            if flag.endswith("=native"):
                raise IncompatibleError(f"the cache cannot tell what {flag} means", "Drop it: the level is set.")
        folders = declared_paths(builder, "include_paths")
        text = "\n".join(inline_includes(source, folders) for source in sources)
        source = DescribedSource(text + "\n", backend.NAME == "cuda", flags)
        return cls(builder.name, backend, source, flags, uses(source, "Tensor") and switches.checks_bounds())

    def specialized(self, constants: Mapping[str, Any]) -> Self:
        return dataclasses.replace(self, constants={**self.constants, **constants})

    def identity(self) -> Hashable:
        """Equal identities mean equal builds."""
        return self.source.text, tuple(self.flags), self.checks_bounds, tuple(as_literals(self.constants).items())

    def unit(self, scalar: str | None, toolchain: Toolchain, target: str | None = None) -> Unit:
        text = whole_text(self.source, self.backend.NAME, scalar, self.checks_bounds, as_literals(self.constants))
        return Unit(self.op, text, toolchain, target, self.flags, users_code=True)

    def scalars(self) -> list[str | None]:
        """The dtypes that scalar_t may stand for, each of which is a unit. The first is built by `load()`."""
        return [*SCALARS] if self.source.leaves_scalar_open else [None]

    def first_unit(self) -> Unit:
        return self.unit(self.scalars()[0], self.backend.toolchain(self.backend.default_gpu()))

    def readiness(self) -> Readiness:
        unit = self.first_unit()
        for kind, _ in unit.ready_binaries():
            return kind
        unit.toolchain.probe()
        return "buildable"

    def load(
        self, namespace: str, consent: Callable[[], None], verbose: bool, gpu: int | None = None
    ) -> ExportedFunctions:
        """Loads the first variant, and makes operators in `torch.ops.opforge_<namespace>` of its functions.

        `consent` is called before each build, and may refuse it.
        """

        def before_build(unit: Unit) -> None:
            consent()
            self.backend.advise(unit)

        @functools.cache
        def variant(scalar: str | None, gpu: int | None) -> Compiled:
            with naming_errors(self.op):
                unit = self.unit(scalar, self.backend.toolchain(gpu))
                return load_once(unit, functools.partial(self._open, gpu), lambda: before_build(unit), verbose, gpu)

        first = variant(self.scalars()[0], self.backend.default_gpu() if gpu is None else gpu)
        if not first.prototypes:
            remedy = f"Define each one as `{self.backend.EXPORT} void name(...) {{`."
            raise LoadError("its sources export no function", remedy)
        namespace += "".join(f"_{name}_{literal}" for name, literal in as_literals(self.constants).items())
        # Operators stay registered for good, so a binary that is loaded again keeps the operators that it has.
        exports = memo("exports", namespace)
        with exports.lock:
            if id(first) not in exports.loaded:
                functions = {
                    name: self.backend.FUNCTION(prototype, variant, self.source.leaves_scalar_open, self.checks_bounds)
                    for name, prototype in first.prototypes.items()
                }
                exports.loaded[id(first)] = ExportedFunctions(namespace, functions)
        exported: ExportedFunctions = exports.loaded[id(first)]
        return exported

    def _open(self, gpu: int | None, path: Path) -> Compiled:
        binary = self.backend.open(path, gpu)
        try:
            prototypes = self.source.prototypes_in(path)
        except OSError as error:
            raise LoadError(f"{path} cannot be read ({error.strerror})", "Load the op again.") from error
        return Compiled(binary, {each.name: each for each in prototypes if self.backend.is_visible(binary, each.name)})
