"""Describes the public API as data. Run as a program, it records that of a release:

PYTHONPATH=RELEASE python tests/released/api_surface.py RELEASE/docs tests/released/api.json
"""

import contextlib
import enum
import importlib
import inspect
import io
import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

COMMANDS = ("", "report", "build", "cache")


def resolve(path):
    """Finds "module:Name.member", where a builder's "load()" stands for what it returns."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = found().load() if name == "load()" else getattr(found, name)
    return found


def parameters_of(function):
    """Each as "name", "name=default", "*" or "**", after a mark if it is only positional or only a keyword."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        kind, name = parameter.kind.name, parameter.name
        if kind.startswith("VAR_"):
            described.append("*" if kind == "VAR_POSITIONAL" else "**")
        else:
            mark = {"POSITIONAL_ONLY": "/", "KEYWORD_ONLY": ":"}.get(kind, "")
            described.append(mark + name + ("" if parameter.default is parameter.empty else f"={parameter.default!r}"))
    return described


def command_words(command):
    """The flags and choices in a command's help."""
    output = io.StringIO()
    arguments = mock.patch.object(sys, "argv", ["opforge", *command.split(), "--help"])
    with arguments, contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        runpy.run_module("opforge", run_name="__main__")
    choices = ",".join(re.findall(r"\{([\w,-]+)\}", output.getvalue()))
    return sorted({*re.findall(r"--\w[\w-]*", output.getvalue()), *re.findall(r"[\w-]+", choices)})


def _members(cls, documented):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("opforge")]
    names = {name for base in ours for name in vars(base) if name in documented and not name.startswith("_")}
    return {name: getattr(cls, name) for name in sorted(names)}


def _describe_class(path, cls, classes, documented, api):
    bases = [base for base in cls.__mro__[1:] if base in classes or not base.__module__.startswith("opforge")]
    api["bases"][path] = classes.get(bases[0], f"{bases[0].__module__}:{bases[0].__name__}")
    if issubclass(cls, enum.Enum):
        api["values"] |= {f"{path}.{member.name}.value": member.value for member in cls}
        return
    if not issubclass(cls, Warning):
        api["signatures"][path] = parameters_of(cls)
    inherited = _members(bases[0], documented)
    for name, member in _members(cls, documented).items():
        if name == "NAME":
            api["values"][f"{path}.NAME"] = member
        elif name == "RULE":
            api["values"][f"{path}.RULE.hyperparameters"] = member.hyperparameters
            functions = _members(type(resolve(f"{path}.load()")), documented)
            api["signatures"] |= {
                f"{path}.load().{each}": parameters_of(function)[1:] for each, function in functions.items()
            }
        elif name not in inherited:
            api["members"].setdefault(path, {})[name] = parameters_of(member) if inspect.isroutine(member) else None


def describe(docs):
    """The names in docs/api.md, with those of their members that some page mentions in code."""
    pages = "\n".join(page.read_text() for page in sorted(docs.glob("*.md")))
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`\n]+`", pages, re.DOTALL))))
    documented -= {"adam", "source"}  # the pages mean other things by these words
    rows = re.findall(r"^\| `(opforge[\w.]+)` \|(.*)", (docs / "api.md").read_text(), re.MULTILINE)
    api = {kind: {} for kind in ("aliases", "signatures", "bases", "members", "values")}
    homes = {}
    for path in (f"{module}:{name}" for module, cell in rows for name in re.findall(r"`(\w+)`", cell)):
        if (home := homes.setdefault(resolve(path), path)) != path:
            api["aliases"][path] = home
    classes = {found: path for found, path in homes.items() if inspect.isclass(found)}
    for found, path in homes.items():
        if found in classes:
            _describe_class(path, found, classes, documented, api)
        elif callable(found):
            api["signatures"][path] = parameters_of(found)
    return api | {"commands": {command: command_words(command) for command in COMMANDS}}


if __name__ == "__main__":
    sections = [
        f'"{kind}": {{\n' + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        for kind, entries in describe(Path(sys.argv[1])).items()
    ]
    Path(sys.argv[2]).write_text("{\n" + "\n},\n".join(sections) + "\n}\n}\n")
