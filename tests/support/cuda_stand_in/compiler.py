"""Compiles the text that NVRTC would get into a library for the host."""

import re
from pathlib import Path

from support import fibres

SHIM = Path(__file__).with_name("shim.h")
SOURCES = (Path(__file__), SHIM)

_INSTRUCTION = re.compile(
    r'\basm\("([\w.]+) %0, %1(?:, %2)?;"\s*:\s*"=\w"\((\w+)\)\s*:\s*"\w"\((\w+)\)(?:, "\w"\((\w+)\))?\)'
)
_PREFETCH = re.compile(r'\basm volatile\("prefetch[^"]*" ::"l"\(\w+\)\)')
_DYNAMIC_SHARED = re.compile(r"\bextern\s+__shared__\s+([\w:<> ]+?)\s+(\w+)\[\];")
_ALIGNMENT = ["-fsanitize=alignment", "-fno-sanitize-recover=alignment", "-fsanitize-minimal-runtime"]


def as_cxx(source):
    """The only rewrites: PTX becomes a call to the shim, dynamic shared memory a pointer, and a prefetch is dropped."""

    def call(found):
        name, result, *inputs = filter(None, found.groups())
        return f"{result} = ptx_{name.replace('.', '_')}({', '.join(inputs)})"

    source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)stand_in_shared;", source)
    return _PREFETCH.sub("", _INSTRUCTION.sub(call, source))


def _kernels(text, flags):
    """For each `extern "C" __global__` function, as the compiler sees it: symbol, C++ name, and bytes of arguments."""
    from clang.cindex import CursorKind, Index, TranslationUnit

    def walk(scope, prefix):
        for cursor in scope.get_children():
            if cursor.kind == CursorKind.NAMESPACE:
                yield from walk(cursor, f"{prefix}{cursor.spelling}::" if cursor.spelling else prefix)
            elif cursor.kind in (CursorKind.LINKAGE_SPEC, CursorKind.UNEXPOSED_DECL):
                yield from walk(cursor, prefix)
            elif cursor.kind == CursorKind.FUNCTION_DECL and any(
                child.kind == CursorKind.ANNOTATE_ATTR for child in cursor.get_children()
            ):
                size = 0
                for argument in cursor.get_arguments():
                    size += -size % argument.type.get_align() + argument.type.get_size()
                yield cursor.mangled_name, prefix + cursor.spelling, size

    options = TranslationUnit.PARSE_SKIP_FUNCTION_BODIES
    return list(walk(Index.create().parse("unit.cpp", flags, [("unit.cpp", text)], options).cursor, "::"))


def _entry(symbol, name, size):
    return f"""
extern "C" __attribute__((no_sanitize("coverage"))) void run_{symbol}(void** arguments, const unsigned*) {{
    stand_in_call({name}, arguments);
}}
extern "C" const long bytes_of_{symbol} = {size};"""


def compile_cuda(source, binary, capability=90, macros=()):
    flags = ["-x", "c++", "-std=c++17", "-nostdinc", "-include", str(SHIM), f"-D__CUDA_ARCH__={10 * capability}"]
    flags += macros
    text = as_cxx(source)
    entries = [_entry(*kernel) for kernel in _kernels(text, flags)]
    flags += ["-O1", "-nostdlib", "-fno-exceptions", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off"]
    fibres.build(binary, "\n".join([text, fibres.IMAGE, *entries]), [*flags, *fibres.HOOKS, *_ALIGNMENT])
