"""The on-disk cache of built binaries: safe against races, killed builds and damaged entries."""

import contextlib
import errno
import hashlib
import json
import logging
import platform
import re
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ..errors import BuildError, CompileError, LoadError
from . import folder as cache_folder

FORMAT = 1
MANIFEST = "manifest.json"
LOG = "build.log"
_QUIET_WAIT_SECONDS = 3

Loaded = TypeVar("Loaded")

logger = logging.getLogger("opforge")


@dataclass(frozen=True)
class Built:
    binary: Path
    command: str
    headers: Sequence[Path] = ()
    """Files that the compiler read and the key does not cover."""


class Recipe(ABC):
    """Everything that decides one binary, and how to make it."""

    def __init__(self, op: str, target: str) -> None:
        self.op = op
        self.target = target

    @abstractmethod
    def inputs(self) -> Sequence[str]:
        """The sources' contents and the flags. No paths and no times."""

    @abstractmethod
    def compiler_fingerprint(self) -> str | None:
        """Identifies the compiler without starting it; None if there is none."""

    @abstractmethod
    def check(self) -> None:
        """Raises IncompatibleError if a tool is missing."""

    @abstractmethod
    def build(self, folder: Path) -> Built:
        """Compiles in the empty `folder`, writing the compiler's output to `folder / LOG`."""

    def entry_name(self, prebuilt: bool = False) -> str:
        # A wheel serves many versions of the C library; the loader refuses one that is too old.
        libc = "" if prebuilt else " ".join(platform.libc_ver()) if sys.platform == "linux" else ""
        key = json.dumps([FORMAT, sys.platform, libc, self.target, *self.inputs()])
        label = re.sub(r"[^\w-]", "_", f"{self.op}-{self.target}", flags=re.ASCII)[:80]
        return f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:24]}"


def find_prebuilt(recipe: Recipe) -> Path | None:
    return _verified_binary(cache_folder.PREBUILT / recipe.entry_name(prebuilt=True), None)


def find_cached(recipe: Recipe) -> Path | None:
    """Takes no lock, starts no process and writes nothing."""
    return _find_in(cache_folder.cache_root(), recipe)


def build_cached(recipe: Recipe, verbose: bool = False) -> Path:
    """Builds into the cache, unless another process does so first."""
    recipe.check()
    root = cache_folder.cache_root()
    reason = cache_folder.why_unusable(root)
    try:
        if reason:
            logger.warning("opforge: %s, so this build is not kept. Set OPFORGE_CACHE_DIR to keep it.", reason)
            root = cache_folder.private_root()
        cache_folder.make_folder(root)
        entry = root / recipe.entry_name()
        with locked(entry):
            return _find_in(root, recipe) or build_entry(recipe, entry, verbose)
    except CompileError as error:
        if reason and error.log:  # the private folder goes when this process ends, and the reader comes later
            with contextlib.suppress(OSError):
                error.log = error.log.rename(Path(tempfile.mkdtemp(prefix="opforge-log-"), LOG))
        raise
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            raise _deleted(root) from error
        first_aid = "Free some space there" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Make it writable"
        raise BuildError(
            f"writing to the cache {root} failed ({error.strerror or error})",
            f"{first_aid}, or set OPFORGE_CACHE_DIR to another folder.",
        ) from error


def _deleted(root: Path) -> BuildError:
    return BuildError(
        f"the cache {root} was deleted during the build",
        "Run the program again. Beside running jobs, empty the cache with `opforge cache clear`.",
    )


def build_and_load(recipe: Recipe, load: Callable[[Path], Loaded], verbose: bool = False) -> Loaded:
    binary = build_cached(recipe, verbose)
    try:
        return load(binary)
    except LoadError as error:
        if binary.exists():
            error.log = error.log or binary.with_name(LOG)
            raise
    return load(build_cached(recipe, verbose))  # the cache was cleared in between


@contextlib.contextmanager
def locked(entry: Path, wait: bool = True) -> Iterator[None]:
    """An OS lock on one entry. It dies with its holder, so it is never stale.

    Raises TimeoutError if it is taken and `wait` is False.
    """
    import filelock

    lock = filelock.FileLock(f"{entry}.lock", mode=0o664)
    try:
        lock.acquire(timeout=_QUIET_WAIT_SECONDS if wait else 0)
    except filelock.Timeout:
        if not wait:
            raise
        logger.warning("opforge: waiting for another process that is building %s", entry)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def build_entry(recipe: Recipe, entry: Path, verbose: bool = False) -> Path:
    """Builds beside `entry` and renames the result into place. The caller holds the entry's lock."""
    # A killed build's compiler may still be writing, so each build has a folder of its own.
    for abandoned in entry.parent.glob(f"{entry.name}.tmp-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    work = entry.with_name(f"{entry.name}.tmp-{_unique()}")
    cache_folder.make_folder(work)
    failure_log = entry.with_name(f"{entry.name}.failed.log")
    if verbose:
        print(f"opforge: building {recipe.op} for {recipe.target}", file=sys.stderr)
    try:
        binary_name = _fill(work, recipe)
        if entry.is_symlink() or entry.is_file():
            entry.unlink()
        elif entry.exists():
            stale = entry.rename(entry.with_name(f"{entry.name}.tmp-{_unique()}"))
            shutil.rmtree(stale, ignore_errors=True)
        work.rename(entry)
    except BuildError as error:
        if not work.exists():
            raise _deleted(entry.parent) from error
        if isinstance(error, CompileError):
            with contextlib.suppress(OSError):
                error.log = (work / LOG).replace(failure_log)
        raise
    finally:
        shutil.rmtree(work, ignore_errors=True)
    failure_log.unlink(missing_ok=True)
    return entry / binary_name


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def headers_unchanged(digests: dict[str, str]) -> bool:
    try:
        return all(file_digest(Path(header)) == digest for header, digest in digests.items())
    except OSError:
        return False


def _unique() -> str:
    import uuid

    return uuid.uuid4().hex[:12]


def _fill(work: Path, recipe: Recipe) -> str:
    built = recipe.build(work)
    checksum = file_digest(built.binary)
    # dlopen knows libraries by path, so a rebuilt binary needs a new one.
    binary = built.binary.rename(work / f"{checksum[:12]}{built.binary.suffix}")
    manifest = {
        "format": FORMAT,
        "entry": work.name.partition(".tmp-")[0],
        "op": recipe.op,
        "target": recipe.target,
        "binary": binary.name,
        "checksum": checksum,
        "compiler": recipe.compiler_fingerprint(),
        "command": built.command,
        "headers": {str(header): file_digest(header) for header in built.headers},
    }
    (work / MANIFEST).write_text(json.dumps(manifest, indent=1))
    for file in (binary, work / MANIFEST):
        file.chmod(file.stat().st_mode & ~0o002)
    return binary.name


def _find_in(root: Path, recipe: Recipe) -> Path | None:
    entry = root / recipe.entry_name()
    try:
        if cache_folder.distrust(root) or cache_folder.distrust(entry):
            return None
        binary = _verified_binary(entry, recipe.compiler_fingerprint())
        return None if binary is None or cache_folder.distrust(binary) else binary
    except OSError:
        return None


def _verified_binary(entry: Path, compiler: str | None) -> Path | None:
    try:
        manifest = json.loads((entry / MANIFEST).read_text())
        binary: Path = entry / manifest["binary"]
        sound = (
            manifest["entry"] == entry.name
            and binary.parent == entry
            and compiler in (None, manifest["compiler"])
            and file_digest(binary) == manifest["checksum"]
            and headers_unchanged(manifest["headers"])
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return binary if sound else None
