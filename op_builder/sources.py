"""Turns a source file and its headers into one text.

Metal has no include path, NVRTC needs none this way, and the text is exactly what the cache key digests.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .errors import IncompatibleError

CSRC = Path(__file__).parent.parent / "csrc"

_INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
_ANY_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\b[ \t]*(?:["<]([^">\n]+)[">])?', re.MULTILINE)
_COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_PRAGMA_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b.*$", re.MULTILINE)


class Scan(NamedTuple):
    texts: dict[Path, str]
    """Of the sources, and of every header that they reach beside them or on the include paths."""
    digest: str
    elsewhere: frozenset[str]
    """The names of the other headers that they include: the system's, torch's and Python's."""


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
            if not name:  # a macro names the header, so only the folders can tell two projects apart
                digest.update(repr(folders).encode())
            elif found := [folder / name for folder in folders if (folder / name).is_file()]:
                pending += found
            else:
                elsewhere.add(name)
    return Scan(texts, digest.hexdigest(), frozenset(elsewhere))


def without_comments(text: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", text)


def read_source(path: Path, errors: str = "replace") -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise IncompatibleError(
            f"its source {path} cannot be read ({error.strerror})",
            "Correct the path, or reinstall the package.",
        ) from error


def inline_includes(path: Path, include_paths: Sequence[Path] = (CSRC,), _open: tuple[Path, ...] = ()) -> str:
    """The file's text, with each header that is found beside it or on `include_paths` pasted in."""
    source = read_source(path)
    # Errors name the file, but the text holds no folder: the key must not depend on where we are installed.
    name = re.sub(r"[^\w.+-]", "_", path.name, flags=re.ASCII)
    body, has_pragma = _PRAGMA_ONCE.subn("", source)
    open_files = (*_open, path.resolve())
    lines = [f'#line 1 "{name}"']
    in_comment = False
    for number, line in enumerate(body.split("\n"), start=1):
        header = None if in_comment else _find_header(line, (path.parent, *include_paths))
        code = re.sub(r'"(?:\\.|[^"\\])*"|//.*', "", line) if not in_comment else line
        if "/*" in code or "*/" in code:
            in_comment = code.rfind("/*") > code.rfind("*/")
        if header is None:
            lines.append(line)
        elif header.resolve() in open_files:
            lines.append("")
        else:
            lines += [inline_includes(header, include_paths, open_files), f'#line {number + 1} "{name}"']
    if has_pragma:
        guard = "OPFORGE_ONCE_" + hashlib.sha256(source.encode()).hexdigest()[:16]
        lines = [f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"]
    return "\n".join(lines)


def _find_header(line: str, folders: Sequence[Path]) -> Path | None:
    match = _INCLUDE.match(line)
    if match is None:
        return None
    return next((folder / match[1] for folder in folders if (folder / match[1]).is_file()), None)
