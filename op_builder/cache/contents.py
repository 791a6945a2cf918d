"""Lists and clears the cache. Whatever else shares its folder is left alone."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import entries as cache

_OURS = re.compile(r"([\w-]+-[0-9a-f]{24})(\.tmp-[0-9a-f]{12}|\.failed\.log)?", re.ASCII)


class Entry(NamedTuple):
    path: Path
    op: str
    target: str
    size: int


class Cleared(NamedTuple):
    entries: int
    size: int
    kept: list[str]
    """Why, for each thing that is still there."""


def entries(root: Path) -> Iterator[Entry]:
    for path, name in _ours(root):
        if path.name == name:
            try:
                manifest = json.loads((path / cache.MANIFEST).read_text())
                yield Entry(path, str(manifest["op"]), str(manifest["target"]), _size(path))
            except (OSError, ValueError, KeyError, TypeError):
                yield Entry(path, "(damaged)", "", _size(path))


def clear(root: Path) -> Cleared:
    """Running jobs keep what they have mapped. Lock files stay: removing one would let two builders in."""
    count, size, kept = 0, 0, []
    for path, name in _ours(root):
        try:
            with cache.locked(root / name, wait=False):
                freed = _size(path)
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            count, size = count + (path.name == name), size + freed
        except FileNotFoundError:
            continue
        except TimeoutError:
            kept.append(f"{name} is being built")
        except OSError as error:
            kept.append(f"{path.name} cannot be removed ({error.strerror})")
    return Cleared(count, size, list(dict.fromkeys(kept)))


def _ours(root: Path) -> Iterator[tuple[Path, str]]:
    """Each entry, abandoned build and failure log, with the name of its entry."""
    for path in sorted(root.iterdir()) if root.is_dir() else ():
        match = _OURS.fullmatch(path.name)
        if match is None or path.is_symlink():
            continue
        marks = (root / f"{match[1]}.lock", path / cache.LOG)
        if match[2] or any(map(Path.exists, marks)):
            yield path, match[1]


def _size(path: Path) -> int:
    try:
        return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    except OSError:
        return 0
