"""Says what was replaced, and warns at exit of what was asked for and never happened in any process."""

import atexit
import functools
import os
import sys
import tempfile
import uuid
from pathlib import Path

from .settings import Settings

OPTIMIZER, MODEL = "optimizer", "model"
_VARIABLE = "OPFORGE_RUN_RECORD"


def start(settings: Settings) -> None:
    """The first process chooses the file in which all of them note what they have replaced."""
    if _VARIABLE not in os.environ:
        os.environ[_VARIABLE] = os.path.join(tempfile.gettempdir(), f"opforge-run-{uuid.uuid4().hex}")
        atexit.register(_warn_of_the_missing, settings, Path(os.environ[_VARIABLE]), os.getpid())


def forget_outer_run(environment: dict[str, str]) -> None:
    environment.pop(_VARIABLE, None)


@functools.cache
def say(message: str) -> None:
    print(f"opforge: {message}", file=sys.stderr, flush=True)


@functools.cache
def replaced(what: str, message: str) -> None:
    say(message)
    if path := os.environ.get(_VARIABLE):
        with open(path, "a", encoding="ascii") as record:
            print(what, file=record)


def _warn_of_the_missing(settings: Settings, record: Path, owner: int) -> None:
    if os.getpid() != owner:  # A forked process inherits this handler.
        return
    done = record.read_text("ascii").split() if record.exists() else []
    record.unlink(missing_ok=True)
    if OPTIMIZER not in done:
        say(f"warning: no optimizer was replaced in {sys.argv[0]}. docs/launcher.md lists those that can be.")
    if MODEL not in done and (settings.fuse_loss or settings.gpu_blocks is not None):
        say("warning: --offload and --fuse-loss had no effect, since the program made no Hugging Face Trainer.")
