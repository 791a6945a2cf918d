"""`opforge run`: starts a program whose optimizers become ours."""

import argparse
import importlib
import os
import shutil
import sys
from collections.abc import Sequence

from ..launcher import log, startup
from ..launcher.settings import Settings
from ..system import HERE

_TAKING_A_VALUE = ("--optimizer", "--set")


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Divides the command's own flags from the program, whose flags may have the same names."""
    end = 0
    while end < len(arguments) and arguments[end].startswith("-") and arguments[end] not in ("-m", "--"):
        end += 2 if arguments[end] in _TAKING_A_VALUE else 1
    program = list(arguments[end:])
    return list(arguments[:end]), program[1:] if program[:1] == ["--"] else program


def run(options: argparse.Namespace) -> int:
    if options.offload is not None and options.offload < 0:
        raise ValueError(f"--offload={options.offload}: the number of blocks on the GPU cannot be negative")
    settings = Settings(options.optimizer, dict(map(_read_option, options.set)), options.offload, options.fuse_loss)
    command = _command_for(options.program)
    if settings.optimizer or settings.texts:
        importlib.import_module("..launcher.counterparts", __package__).check(settings)
    folders = [os.path.dirname(startup.__file__), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | settings.as_environment() | {"PYTHONPATH": os.pathsep.join(folders)}
    log.forget_outer_run(environment)
    return HERE.become(command, environment)


def _read_option(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise ValueError(f"--set {text}: write it as NAME=VALUE, such as state_dtype=int8")
    return name.strip().lower().replace("-", "_"), value.strip()


def _command_for(program: list[str]) -> list[str]:
    if program in ([], ["-m"]):
        raise ValueError("name the program to run: a script, a command, or -m and a module")
    name, *arguments = program
    if os.path.isfile(name) and name.lower().endswith((".sh", ".bash")):
        return [os.path.abspath(name), *arguments] if os.access(name, os.X_OK) else _command_for(["bash", *program])
    if name == "-m" or (os.path.isfile(name) and (name.lower().endswith(".py") or not shutil.which(name))):
        return [sys.executable, *program]
    # A virtual environment that is not activated has its commands beside its Python.
    if found := shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable)):
        return [found, *arguments]
    hint = f" A number of blocks is written --offload={name}." if name.isdigit() else ""
    raise ValueError(f"{name} is neither a file nor a command. For a module, write -m {name}.{hint}")
