"""`opforge new`: writes a project that builds, passes its test and can be packaged."""

import argparse
import keyword
import os
import re
import string
import sys
import tempfile
from pathlib import Path

from .. import __version__
from ..op_builder.registry import own_builders
from ..system import HERE

_TEMPLATES = Path(__file__).with_name("templates")
_LONGEST_NAME = 60
_IN_USE = ("torch", "opforge", "numpy", "setuptools", "pytest", "setup", "tests", "build", "builders", "dist")


def run(options: argparse.Namespace) -> int:
    folder = Path(os.path.abspath(os.path.expanduser(options.name.strip())))
    name = _package_name(folder.name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} exists already. Choose another name, or an empty folder.")
    values = {
        "name": name,
        "Name": "".join(word.capitalize() for word in name.split("_")),
        "distribution": name.replace("_", "-"),
        "version": __version__,
    }
    if keyword.iskeyword(values["Name"]) or values["Name"] in ("Optimizer", "FusedOptimizer"):
        raise ValueError(f"{name!r} would give a class the name {values['Name']}, which is taken. Choose another.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The project is written to a draft folder first, so that a full disk leaves no half-written project.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".opforge-new-") as draft:
        for root in (_TEMPLATES / "common", _TEMPLATES / options.kind):
            for template in root.rglob("*.template"):
                parts = template.relative_to(root).with_suffix("").parts
                file = Path(draft, *(name if part == "package" else part for part in parts))
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(string.Template(template.read_text("utf-8")).substitute(values), "utf-8")
        folder.mkdir(exist_ok=True)
        for each in Path(draft).iterdir():
            each.rename(folder / each.name)
    print(f"Wrote the {options.kind} {name}. Try it:\n  cd {HERE.join_command([str(folder)])} && pytest")
    return 0


def _package_name(typed: str) -> str:
    """Turns MyOp, my-op and `my op` all into my_op."""
    name = re.sub(r"[-_. ]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", typed)).strip("_").lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or len(name) > _LONGEST_NAME:
        raise ValueError(
            f"{typed!r} cannot name a package. Use up to {_LONGEST_NAME} ASCII letters, digits and dashes, "
            "with a letter first."
        )
    taken = {*_IN_USE, *sys.stdlib_module_names, *keyword.kwlist, *(builder.NAME for builder in own_builders())}
    if name in taken:
        raise ValueError(
            f"the name {name!r} is taken by Python, a package or an op. Choose another, such as my_{name}."
        )
    return name
