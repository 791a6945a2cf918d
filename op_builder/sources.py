"""Turns a source file and its headers into one text.

Metal has no include path, NVRTC needs none this way, and the text is exactly what the cache key digests.
"""

import functools
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .errors import IncompatibleError

CSRC = Path(__file__).parent.parent / "csrc"

_INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
_ANY_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\b[ \t]*(?:["<]([^">\n]+)[">])?', re.MULTILINE)
_COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_STRING_OR_LINE_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"|//.*')
_PRAGMA_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b.*$", re.MULTILINE)


class Scan(NamedTuple):
    texts: dict[Path, str]
    """The texts of the sources, and of every header that they reach beside them or on the include paths."""
    digest: str
    elsewhere: frozenset[str]
    """The names of the other headers that they include: the system's, torch's and Python's."""


class SourceText(NamedTuple):
    """A source that is given as text. The compiler's messages call it by `name`."""

    name: str
    text: str


def scan_includes(sources: Sequence[Path], include_paths: Sequence[Path]) -> Scan:
    """Follows every #include, whatever #if surrounds it, without starting a compiler."""
    texts: dict[Path, str] = {}
    digest, elsewhere = hashlib.sha256(), set()
    pending = list(sources)
    for path in pending:
        if (real := path.resolve()) in texts:
            continue
        texts[real] = text = read_source(path, errors="surrogateescape")
        digest.update(f"{path.suffix} {len(text)} {text}".encode(errors="surrogateescape"))
        folders = (path.parent, *include_paths)
        for name in _ANY_INCLUDE.findall(text):
            if not name:  # A macro names the header, so only the folders can tell two projects apart.
                digest.update(repr(folders).encode())
            elif found := [folder / name for folder in folders if (folder / name).is_file()]:
                pending += found
            else:
                elsewhere.add(name)
    return Scan(texts, digest.hexdigest(), frozenset(elsewhere))


def included_names(text: str) -> list[str]:
    """The names of the headers that the text includes, whatever #if surrounds them."""
    return [name for name in _ANY_INCLUDE.findall(text) if name]


def without_comments(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", text)


def read_source(path: str | Path, errors: str = "replace") -> str:
    try:
        with open(path, encoding="utf-8", errors=errors) as file:
            return file.read().removeprefix("\ufeff")
    except OSError as error:
        raise IncompatibleError(
            f"its source {path} cannot be read ({error.strerror})",
            "Correct the path, or reinstall the package.",
        ) from error


def inline_includes(source: Path | SourceText, include_paths: Sequence[Path] = (CSRC,)) -> str:
    """The source's text, with each header that is found beside it or on `include_paths` pasted in."""
    folders = [*map(os.fspath, include_paths)]

    # A header is met many times. It is read once in each call, so that the next call sees an edit.
    @functools.cache
    def read(file: str) -> tuple[tuple[int, int], _Outline]:
        outline, status = _outline(read_source(file), os.path.basename(file)), os.stat(file)
        return (status.st_dev, status.st_ino), outline

    @functools.cache
    def find(name: str, *beside: str) -> str | None:
        return next(filter(os.path.isfile, (os.path.join(folder, name) for folder in (*beside, *folders))), None)

    def expand(file: str, being_pasted: tuple[tuple[int, int], ...]) -> str:
        identity, outline = read(file)
        return "" if identity in being_pasted else paste(outline, (*being_pasted, identity), os.path.dirname(file))

    def paste(outline: _Outline, being_pasted: tuple[tuple[int, int], ...], *beside: str) -> str:
        parts = []
        for part in outline:
            if isinstance(part, str):
                parts.append(part)
            elif (header := find(part.header, *beside)) is None:
                parts.append(part.line)
            else:
                pasted = expand(header, being_pasted)
                parts.append(pasted and f"{pasted}\n{part.resume}")
        return "\n".join(parts)

    if isinstance(source, SourceText):  # The text is cleaned as `read_source` cleans a file's.
        return paste(_outline(re.sub(r"\r\n?", "\n", source.text.removeprefix("\ufeff")), source.name), ())
    return expand(os.fspath(source), ())


class _Include(NamedTuple):
    header: str
    line: str
    resume: str
    """The #line directive that follows the pasted header."""


_Outline = tuple[str | _Include, ...]


@functools.lru_cache(maxsize=256)
def _outline(source: str, file_name: str) -> _Outline:
    """Splits a file into its #include lines and the runs of lines between them."""
    # Errors name the file, but the text holds no folder: the key must not depend on where we are installed.
    name = re.sub(r"[^\w.+-]", "_", file_name, flags=re.ASCII)
    body, has_pragma = _PRAGMA_ONCE.subn("", source)
    guard = "OPFORGE_ONCE_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    parts: list[str | _Include] = [f"#ifndef {guard}\n#define {guard}"] if has_pragma else []
    parts.append(f'#line 1 "{name}"')
    lines, start, in_comment = body.split("\n"), 0, False
    for index, line in enumerate(lines):
        if "include" in line and not in_comment and (match := _INCLUDE.match(line)):
            parts += ["\n".join(lines[start:index])] if start < index else []
            parts.append(_Include(match[1], line, f'#line {index + 2} "{name}"'))
            start = index + 1
        if "*" in line and "/" in line:
            code = line if in_comment else _STRING_OR_LINE_COMMENT.sub("", line)
            if "/*" in code or "*/" in code:
                in_comment = code.rfind("/*") > code.rfind("*/")
    parts += ["\n".join(lines[start:])] if start < len(lines) else []
    return (*parts, "#endif") if has_pragma else tuple(parts)
