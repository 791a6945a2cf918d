"""Ops for Apple GPUs. torch compiles their shaders in the process, so they need neither Xcode nor our disk cache."""

import re
import threading
import time
from collections.abc import Callable
from typing import Any

from .cache import logger
from .errors import CompileError, IncompatibleError

ShaderCompiler = Callable[[str], Any]

_libraries: dict[tuple[ShaderCompiler, str], Any] = {}
"""By compiler and text. A text that failed has the compiler's exception here."""
_lock = threading.Lock()


def require_mps() -> None:
    try:
        import torch
    except ImportError as error:
        raise IncompatibleError("torch is not installed", "Install it with `pip install torch`.") from error
    if not torch.backends.mps.is_available():
        raise IncompatibleError("torch sees no MPS device", "Use a Mac with Apple silicon, and torch built for it.")


def find_shader_compiler() -> ShaderCompiler:
    require_mps()  # the function exists on Linux too
    import torch

    compiler: ShaderCompiler | None = getattr(torch.mps, "compile_shader", None)
    if compiler is None:
        raise IncompatibleError(f"torch {torch.__version__} has no torch.mps.compile_shader", "Upgrade torch.")
    return compiler


def compile_library(op: str, source: str, verbose: bool = False) -> Any:
    """Compiles each text once in a process, whether or not that succeeds."""
    compiler = find_shader_compiler()
    with _lock:
        if (compiler, source) not in _libraries:
            start = time.perf_counter()
            try:
                _libraries[compiler, source] = compiler(source)
            except (SyntaxError, RuntimeError) as error:  # a mistake in the shader is a SyntaxError
                _libraries[compiler, source] = error.with_traceback(None)
            if verbose:
                logger.warning("opforge: the Metal compiler took %.2f s for %s", time.perf_counter() - start, op)
        library = _libraries[compiler, source]
    if isinstance(library, Exception):
        lines = str(library).strip().splitlines() or ["it printed nothing"]
        first = next((line for line in lines if re.search(r"\berror:", line)), lines[0])
        remedy = "Correct the shader, or update macOS and torch."
        raise CompileError(f"the Metal compiler failed: {first}", remedy, op=op) from library
    return library
