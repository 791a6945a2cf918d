"""Finds the `extern "C"` functions of a source, and learns their types from the compiler.

The text alone cannot tell which branch of an #if is compiled, or what a macro or a typedef stands for. So it gives
only names: a line put into each function's body makes the compiler describe it in the binary (see prototypes.h).
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

_LOOSE_CONTINUATION = re.compile(r"\\([ \t\r]+)\n")
# As for a compiler, what is never closed runs to the end of its line or of the file, so no text is searched twice.
_COMMENT_OR_LITERAL = re.compile(
    r"""
    //(?:\\\n|[^\n])* | /\*.*?(?:\*/|\Z)
    | \b(?:u8|[uUL])?R"(?P<delimiter>[^\s()\\]{0,16})\(.*?(?:\)(?P=delimiter)"|\Z)
    | (?P<number>\b\d(?:'?\w|\.)*)  # An apostrophe between digits begins no character.
    | "(?:\\.|[^"\\\n])*"? | '(?:\\.|[^'\\\n])*'?
    """,
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)(?:\\\n|[^\n])*", re.MULTILINE)
_BOUNDARY = re.compile(rf"{_DIRECTIVE.pattern}|[{{}};]", re.MULTILINE)
_DEAD_BRANCH = re.compile(r"\s*#\s*if\s+0\s*")
_DEEPEST_PARENTHESES = 8
_PARENTHESIZED = r"\((?:[^()]|" * (_DEEPEST_PARENTHESES - 1) + r"\([^()]*\)" + r")*\)" * (_DEEPEST_PARENTHESES - 1)
_ANGLED = r"<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>"
_ATTRIBUTE = re.compile(
    rf"\b(?:alignas|__declspec|__(?:align|attribute|launch_bounds|cluster_dims|maxnreg)__)\s*{_PARENTHESIZED}"
    r"|\[\[(?:[^\[\]]|\[[^\[\]]*\])*\]\]"
)
_MACRO = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?![\w(])((?:\\\n|[^\n])*)", re.MULTILINE)
_LONGEST_SPECIFIERS = 2000
"""No real macro of specifiers is longer. Without a limit, macros that name each other twice would double it."""
_SIGNATURE = re.compile(
    rf"\b(\w+)\s*({_PARENTHESIZED})\s*((?:noexcept|throw)\s*(?:{_PARENTHESIZED}\s*)?)?"
    rf"(?:->((?:[^()]|(?<=decltype){_PARENTHESIZED})*))?$"
)
_EXTERN_C = re.compile(r'\bextern\s*"C"')
_NOT_EXPORTED = re.compile(r"\b(static|constexpr|consteval|template|operator|else)\b|=|::\s*$|\"C\+\+\"")
_DESCRIPTION = re.compile(rb"opforge\(([a-p]{4})((?:[vpctkr][fgiubvo][a-p]{4})+)\)")
_DEFINES_SCALAR = re.compile(
    r"\b(using|struct|class|enum|union)\s+scalar_t\b|^[^=]*\bscalar_t\s*;"
    r"|\btypedef(?:(?!\btypedef\b)[^;(<])*\bscalar_t\s*,"
)
_DTYPES = {"f": "float", "g": "bfloat", "i": "int", "u": "uint"}
_PASSING = {"v": "value", "p": "pointer", "c": "const pointer", "t": "tensor", "k": "const tensor", "r": "reference"}
_HEXADECIMAL = str.maketrans("abcdefghijklmnop", "0123456789abcdef")


class CType(NamedTuple):
    """A parameter or a result, as it was compiled."""

    text: str
    """The type as the source spells it. It is empty if a macro or an #if makes that uncertain."""
    passing: str
    """The way in which it is passed: "value", "pointer", "const pointer", "tensor", "const tensor" or "reference"."""
    dtype: str | None
    """torch's name for the number or for the one pointed to. It is "void" for void, and None for any other type."""
    size: int
    is_scalar: bool
    """Whether the text names the scalar_t that each call chooses."""
    code: str
    """The letter by which the call shim knows the type (csrc/host/call_shim.cpp)."""
    rank: int | None = None
    """The number of dimensions of an opforge::Tensor. It is None for any other type."""

    @property
    def is_pointer(self) -> bool:
        return "pointer" in self.passing

    @property
    def takes_tensor(self) -> bool:
        return self.is_pointer or self.rank is not None

    @property
    def is_written(self) -> bool:
        return self.passing in ("pointer", "tensor")


class Prototype(NamedTuple):
    name: str
    result: CType
    parameters: list[CType]
    definition: int
    """The function's place among the source's exported definitions."""


class _Head(NamedTuple):
    text: str
    ending: str
    end: int
    linkage: str
    """The linkage is "C" or "C++", and is empty inside a class or a function."""
    namespace: str


class _Scope(NamedTuple):
    linkage: str
    namespace: str
    outer: "_Scope | None"


class _Function(NamedTuple):
    """A function's declaration or definition."""

    name: str
    namespace: str
    result: str
    parameters: list[str] | None
    """The parameters' texts, or None if an #if chooses among them."""
    end: int
    """The offset just after the declaration's semicolon, or after the brace that opens the definition's body."""
    is_exportable: bool
    says_extern_c: bool
    is_kernel: bool
    exceptions: str
    """The noexcept or throw() after the parameters, as it is written."""

    @property
    def full_name(self) -> str:
        return f"{self.namespace}::{self.name}"


class DescribedSource:
    """A source whose `text` makes the compiler describe its exported functions, or only its kernels."""

    def __init__(self, source: str, only_kernels: bool, flags: Sequence[str]) -> None:
        self.code = _COMMENT_OR_LITERAL.sub(_blank, _LOOSE_CONTINUATION.sub(r"\1\\\n", source))
        """The source without its comments and literals."""
        heads = list(_heads(self.code))
        macros = _specifier_macros(self.code, flags)
        definitions = list(_functions(heads, "{", macros))
        declarations = [each for each in _functions(heads, ";", macros) if each.says_extern_c]
        declared = {each.full_name for each in declarations}
        overloaded = {each.name for each in definitions if not each.says_extern_c}
        self._exported = [
            each
            for each in definitions
            if each.says_extern_c or (each.is_exportable and each.full_name in declared)
            if each.is_kernel or not only_kernels
        ]
        """The definitions that may be exported. The compiler describes those that are."""
        self.definition_count = len(self._exported)
        self.exported_names = [each.name for each in self._exported]
        """These names are known before a build. An #if may leave some of them out of it."""
        is_macro = re.search(r"#\s*define\s+scalar_t\b", self.code) or any("scalar_t=" in flag for flag in flags)
        self.leaves_scalar_open = not is_macro and _leaves_scalar_open(heads)
        insertions = _insertions(self._exported, declarations, overloaded)
        parts, start = [], 0
        for end in sorted(insertions):
            parts += [source[start:end], insertions[end]]
            start = end
        self.text = "".join([*parts, source[start:]])

    def prototypes_in(self, binary: Path) -> list[Prototype]:
        """The prototypes of the functions in a library, a cubin or PTX. Raises OSError if the file is gone."""
        image = binary.read_bytes()
        if binary.suffix == ".ptx":  # PTX lists bytes in decimal.
            arrays = re.findall(rb"\.b8 \w*opforge_description\S* = \{([\d, ]+)\}", image)
            image = bytes(int(byte) for array in arrays for byte in array.split(b","))
        prototypes, decode = [], functools.partial(_decode, has_open_scalar=self.leaves_scalar_open)
        for index, codes in sorted(set(_DESCRIPTION.findall(image))):
            definition = self._exported[_number(index.decode())]
            result, *parameters = re.findall(".{6}", codes.decode())
            texts = definition.parameters or []
            texts = texts if len(texts) == len(parameters) else [""] * len(parameters)
            types = decode(result, definition.result), [*map(decode, parameters, texts)]
            prototypes.append(Prototype(definition.name, *types, _number(index.decode())))
        return prototypes


def _insertions(definitions: list[_Function], declarations: list[_Function], overloaded: set[str]) -> dict[int, str]:
    """The text to put at each offset of the source."""
    insertions: dict[int, str] = {}
    name_indices: dict[str, int] = {}
    by_name: dict[str, list[_Function]] = {}
    for each in declarations:
        by_name.setdefault(each.full_name, []).append(each)
    for index, definition in enumerate(definitions):
        is_c = "true"
        earlier = by_name.get(definition.full_name, [])
        name_index = name_indices.setdefault(definition.full_name, index)
        if not definition.says_extern_c and all(each.parameters is not None for each in (definition, *earlier)):
            insertions |= {each.end: f" OPFORGE_DECLARE({name_index}, {_listed(each)})" for each in earlier}
            is_c = f"OPFORGE_IS_DECLARED({name_index}, {_listed(definition)})"
        insertions[definition.end] = _description(index, definition, is_c, definition.name in overloaded)
    return insertions


def _listed(function: _Function) -> str:
    return ", ".join(function.parameters or ["void"])


def _description(index: int, definition: _Function, is_c: str, is_overloaded: bool) -> str:
    name, listed = definition.name, _listed(definition)
    if definition.parameters is None or not (is_overloaded or name in re.findall(r"\w+", listed)):
        return f"OPFORGE_DESCRIBE({index}, {name}, {is_c}, decltype({name}))"
    # Here the function's name may also be an overload's or a parameter's, so its type is spelt out as we read it.
    # A C function that is declared again with another type is an error, which makes the compiler confirm that reading.
    again = f"{'__global__ ' * definition.is_kernel}{definition.result} {name}({listed})"
    confirmation = f"{{ {again}{definition.exceptions and ' '}{definition.exceptions}; }}"
    return f"OPFORGE_DESCRIBE({index}, {name}, {is_c}, {definition.result}({listed})) {confirmation}"


def _leaves_scalar_open(heads: list[_Head]) -> bool:
    """Whether the source uses the name scalar_t without giving it a meaning of its own."""
    outermost = [head.text + head.ending for head in heads if head.linkage and re.search(r"\bscalar_t\b", head.text)]
    uses = (text for text in outermost if not re.search(r"\b(typename|class)\s+scalar_t\b", text))
    defines = [bool(_DEFINES_SCALAR.search(text)) for text in uses]
    return bool(defines) and not any(defines)


def _blank(match: re.Match[str]) -> str:
    return match[0] if match["number"] or match[0] in ('"C"', '"C++"') else " " * len(match[0])


def _heads(code: str) -> Iterator[_Head]:
    """Yields the text that precedes each `;` and each body, in every branch of every #if."""
    start = 0
    scope = _Scope("C++", "", None)  # The file has a scope, and so has each open brace.
    open_ifs: list[tuple[_Scope, bool]] = []  # Each has its scope, and says whether this branch is never compiled.
    for boundary in _BOUNDARY.finditer(code):
        if (directive := boundary[1]) is not None:
            if directive.startswith("if"):
                open_ifs.append((scope, bool(_DEAD_BRANCH.fullmatch(boundary[0]))))
            elif directive.startswith("el") and open_ifs:  # Each branch may open the same brace.
                scope = open_ifs[-1][0]
                open_ifs[-1] = scope, False
            elif directive == "endif" and open_ifs:
                at_if, is_dead = open_ifs.pop()
                scope = at_if if is_dead else scope
            continue
        head, start = code[start : boundary.start()], boundary.end()
        if boundary[0] == "}":
            scope = scope.outer or scope
        elif boundary[0] == "{":
            plain = _DIRECTIVE.sub("", head)
            if block := re.search(r'\bextern\s*"(C|C\+\+)"\s*$', plain):
                scope = _Scope(block[1], scope.namespace, scope)
            elif named := re.search(r"\bnamespace\b\s*([\w:]*)", plain):
                scope = _Scope(scope.linkage, f"{scope.namespace}::{named[1]}", scope)
            else:
                yield _Head(head, boundary[0], start, scope.linkage, scope.namespace)
                scope = _Scope("", scope.namespace, scope)
        else:
            yield _Head(head, boundary[0], start, scope.linkage, scope.namespace)


def _specifier_macros(code: str, flags: Sequence[str]) -> dict[str, str]:
    """The expansions of the macros that hide `extern "C"`, `__global__` or an attribute, as `API` often does."""
    by_flags = [flag[2:].partition("=")[::2] for flag in flags if flag.startswith("-D")]
    macros: dict[str, str] = {}
    for name, text in (*by_flags, *_MACRO.findall(code)):
        body = _expanded(text.replace("\\\n", " "), macros)
        if len(body) > _LONGEST_SPECIFIERS:
            continue
        if (_EXTERN_C.search(body) or "__global__" in body) and "{" not in body:
            macros[name] = body
        elif body.strip() and not _ATTRIBUTE.sub("", body).strip():
            macros.setdefault(name, body)
    return macros


def _expanded(text: str, macros: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: macros.get(word[0], word[0]), text) if macros else text


def _functions(heads: list[_Head], ending: str, macros: Mapping[str, str]) -> Iterator[_Function]:
    """The functions outside any class or function: their definitions for "{", and their declarations for ";"."""
    for head in heads:
        is_outside = head.ending == ending and (head.linkage or '"C"' in head.text)
        if is_outside and (function := _function(head, _expanded(head.text, macros))):
            yield function


def _function(head: _Head, text: str) -> _Function | None:
    # An #if leaves a form feed behind, so that one among the parameters is noticed.
    marked = _ATTRIBUTE.sub(" ", _DIRECTIVE.sub(lambda match: "\f" if match[1].startswith(("if", "el")) else "", text))
    if (signature := _SIGNATURE.search(marked)) is None:
        return None
    name, listed, exceptions, trailing_result = signature.groups()
    before = marked[: signature.start()]
    specifiers = re.split(rf"{_EXTERN_C.pattern}|\)", before)[-1]
    result = trailing_result or re.sub(r"\b(inline|extern|__global__)\b", "", specifiers)
    is_exportable = not _NOT_EXPORTED.search(specifiers) and result.strip() not in ("", "auto")
    is_uncertain = "\f" in listed or re.search(rf"\b{name}\s*\(", before)
    texts = re.findall(rf"(?:{_PARENTHESIZED}|{_ANGLED}|[^,()])+", listed[1:-1])
    parameters = [" ".join(each.partition("=")[0].split()) for each in texts if each.strip() not in ("", "void")]
    return _Function(
        name,
        head.namespace,
        " ".join(result.split()),
        None if is_uncertain else parameters,
        head.end,
        is_exportable=is_exportable,
        says_extern_c=is_exportable and (head.linkage == "C" or bool(_EXTERN_C.search(before))),
        is_kernel="__global__" in before,
        exceptions=" ".join((exceptions or "").split()),
    )


def _number(digits: str) -> int:
    return int(digits.translate(_HEXADECIMAL), 16)


def _decode(code: str, text: str, has_open_scalar: bool) -> CType:
    passing = _PASSING[code[0]]
    rank, size = divmod(_number(code[2:]), 256) if "tensor" in passing else (None, _number(code[2:]))
    dtype = f"{_DTYPES[code[1]]}{8 * size}" if code[1] in _DTYPES else {"b": "bool", "v": "void"}.get(code[1])
    # The lookahead leaves out opmath<scalar_t>.
    is_scalar = has_open_scalar and bool(re.search(r"\bscalar_t\b(?!\s*>)", text))
    return CType(text, passing, dtype, size, is_scalar, code[1] if passing == "value" else code[0], rank)
