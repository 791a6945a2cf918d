"""The `opforge` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..op_builder import BuildError
from .amounts import SIZE_UNITS


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else list(arguments))
    try:
        code: int = importlib.import_module(f"{__name__}.{options.command}").run(options)
        sys.stdout.flush()
    except (BuildError, ValueError, OSError) as error:
        # A reader such as `head` has left. This keeps Python's own last flush from complaining too.
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        else:
            print(f"opforge: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("opforge: interrupted", file=sys.stderr)
        return 130
    return code


def _parse(arguments: list[str]) -> argparse.Namespace:
    if arguments[:1] != ["run"]:
        return _parser().parse_args(_with_units_joined(arguments) if arguments[:1] == ["memory"] else arguments)
    own, program = importlib.import_module(f"{__name__}.run").split(arguments[1:])
    options = _parser().parse_args(["run", *own])
    options.program = program
    return options


def _with_units_joined(arguments: list[str]) -> list[str]:
    """A shell makes two arguments of an unquoted 24 GiB."""
    joined: list[str] = []
    for argument in arguments:
        if argument.lower() in SIZE_UNITS and joined[-1][-1:].isdigit():
            joined[-1] += f" {argument}"
        else:
            joined.append(argument)
    return joined


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opforge", description="Inspect, build and cache ops.")
    parser.add_argument("--version", action="version", version=f"opforge {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    report = commands.add_parser("report", help="say how each op would load here, and describe this machine")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("--check", action="store_true", help="build each op and compare it with its fallback")

    build = commands.add_parser("build", help="fill the cache ahead of time")
    build.add_argument("--every-cpu", action="store_true", help="build for each CPU level, not only this CPU's")

    for command in (report, build):
        command.add_argument(
            "ops", nargs="*", metavar="OP", help="such as fused_adam or my_ops.py:MyBuilder; all by default"
        )

    inspect = commands.add_parser("inspect", help="say what each CUDA kernel of an op uses, with no GPU")
    inspect.add_argument("op", metavar="OP", help="such as fused_adam or my_ops.py:MyBuilder")
    inspect.add_argument("--arch", help="such as 9.0, sm_90 or '8.0;12.0'; with --assembly also cpu or a CPU level")
    inspect.add_argument(
        "--dtype", help="of scalar_t, by default each; or of an optimizer's parameters, by default float32"
    )
    inspect.add_argument("--set", action="append", default=[], metavar="NAME=NUMBER", help="as in specialized()")
    inspect.add_argument("--assembly", action="store_true", help="print the PTX, or the CPU's assembly")

    new = commands.add_parser("new", help="write a project of your own, with its test and packaging")
    new.add_argument("name", metavar="NAME", help="of the folder and of the package in it")
    kinds = ("rule", "kernel", "extension")
    new.add_argument("--kind", choices=kinds, type=str.lower, default="rule", help="by default an optimizer's rule")

    cache = commands.add_parser("cache", help="list or clear the cache")
    cache.add_argument("action", choices=("list", "clear"))

    memory = commands.add_parser("memory", help="say which recipe fits a model on a card, and print its code")
    memory.add_argument(
        "model", nargs="+", metavar="MODEL", help="a Hugging Face name, folder or config.json, or a count such as 8B"
    )
    memory.add_argument("--tokens", help="in a sequence; by default 4096, or the model's limit if that is lower")
    memory.add_argument("--batch", help="sequences in a batch; by default 1")
    memory.add_argument("--accumulate", help="batches in a step; by default 1")
    memory.add_argument("--gpu", metavar="SIZE", help="of the card, such as 24GiB; by default this machine's")
    memory.add_argument("--host", metavar="SIZE", help="of the host's free memory; by default this machine's")
    memory.add_argument("--lora", metavar="RANK", help="train only adapters of this rank, on every linear layer")
    memory.add_argument("--json", action="store_true", default=None, help="print JSON")

    run = commands.add_parser(
        "run",
        help="run a training program with its optimizers replaced by ours",
        usage="%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [ARGS ...]",
        allow_abbrev=False,
    )
    run.add_argument("--optimizer", metavar="NAME", help="a class of opforge.ops, in place of the program's algorithm")
    run.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an option of the optimizer")
    run.add_argument(
        "--offload", nargs="?", type=int, const=0, metavar="=GPU_BLOCKS", help="offload each Trainer's model"
    )
    run.add_argument("--fuse-loss", action="store_true", help="call fuse_loss on each Trainer's model")
    return parser
