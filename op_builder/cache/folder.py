"""Where the cache lives, and which folders code may be loaded from."""

import atexit
import functools
import os
import shutil
import stat
import tempfile
from pathlib import Path

from .. import switches

PREBUILT = Path(__file__).parents[1] / "prebuilt"


def cache_root() -> Path:
    if named := switches.text("OPFORGE_CACHE_DIR"):
        return Path(named).expanduser().absolute()
    if extensions := switches.text("TORCH_EXTENSIONS_DIR"):
        return Path(extensions).expanduser().absolute() / "opforge"
    import platformdirs

    return platformdirs.user_cache_path("opforge")


def distrust(folder: Path) -> str | None:
    """Why code must not be loaded from `folder`, or None if it may be."""
    status = folder.stat()
    if status.st_mode & stat.S_IWOTH:
        return f"{folder} is writable by every user"
    named = switches.text("OPFORGE_CACHE_DIR") is not None and folder.is_relative_to(cache_root())
    if status.st_uid not in (0, os.getuid()) and not named:
        return f"{folder} belongs to another user"
    return None


def make_folder(folder: Path) -> None:
    # The mode keeps a umask of 0 from making a folder that we would then distrust.
    folder.mkdir(mode=0o775, parents=True, exist_ok=True)


def why_unusable(root: Path) -> str | None:
    """Why builds cannot be kept in `root`, or None if they can. Writes nothing."""
    try:
        existing = next(folder for folder in (root, *root.parents) if folder.exists())
        if not existing.is_dir():
            return f"{existing} is not a folder"
        if not os.access(existing, os.W_OK | os.X_OK):
            return f"{existing} is not writable"
        return distrust(root) if existing == root else None
    except OSError as error:
        return f"{root} cannot be reached ({error.strerror})"


@functools.cache
def private_root() -> Path:
    """A folder for this process alone, for when the cache cannot be used."""
    folder = Path(tempfile.mkdtemp(prefix="opforge-"))
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # forked children inherit exit handlers
            shutil.rmtree(folder, ignore_errors=True)

    return folder
