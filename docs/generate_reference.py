"""Writes docs/reference/ from the docstrings, with griffe2md."""

import re
import subprocess
import sys
from pathlib import Path

import griffe
import griffe2md

DOCS = Path(__file__).parent
PAGES = {
    "optimizers": ["ops", "ops.caffe2"],
    "memory": ["memory"],
    "rules": ["rules"],
    "builders": ["op_builder"],
    "accelerator": ["accelerator"],
    "integrations": ["integrations.deepspeed", "integrations.distributed_checkpoint", "integrations.transformers"],
}
WITH_INTERNAL_METHODS = {"OptimizerBuilder", "Slot", "TracedRule"}
NOT_FOR_USERS = {"profile_hook_step", "units_to_prebuild", "helper_units_to_prebuild"}
STYLE = {
    "heading_level": 3,
    "inherited_members": True,
    "members_order": "source",
    "show_object_full_path": False,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "summary": False,
}


def methods_to_show(owner: griffe.Alias | griffe.Object, public: set[str]) -> list[str]:
    """Each method appears once: under the first public class that has it, even if a private base defines it."""
    if not owner.is_class or owner.name in WITH_INTERNAL_METHODS:
        return []
    hidden = NOT_FOR_USERS | {name for base in owner.mro() if base.name in public for name in base.all_members}
    return [
        name
        for name, member in owner.all_members.items()
        if not name.startswith("_") and name not in hidden and (member.is_function or "property" in member.labels)
    ]


def describe(module: griffe.Module) -> str:
    exported = [module[name] for name in sorted(map(str, module.exports), key=str.lower)]
    own = [
        each
        for each in exported
        if (not each.is_alias or each.target_path.startswith("opforge.")) and not each.is_module
    ]
    public = {each.name for each in own}
    entries = []
    for each in own:
        methods = methods_to_show(each, public)
        has_public_base = each.is_class and not any(str(base).startswith("_") for base in each.bases)
        style = STYLE | {"members": methods or False, "inherited_members": methods, "show_bases": has_public_base}
        entries.append(griffe2md.render_object_docs(each, style, format_md=True))
    return "\n".join([f"## `{module.path}`\n\n{module.docstring.value}\n", *entries])


def formatted(path: Path, text: str) -> str:
    """ruff wraps the signatures, as it does all code in the docs."""
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(path)]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def pages() -> dict[Path, str]:
    package = griffe.load(
        "opforge", search_paths=[DOCS.parent], docstring_parser="google", docstring_options={"warnings": False}
    )
    texts = {}
    for name, modules in PAGES.items():
        text = "\n".join(describe(package[module]) for module in modules)
        text = re.sub(r"\[([\w\\.]+)\]\(#[\w.]+\)", r"\1", text)  # these links need a documentation site
        heading = f"<!-- Written by docs/{Path(__file__).name}. Edit the docstrings. -->\n\n# Reference: {name}\n\n"
        path = DOCS / "reference" / f"{name}.md"
        texts[path] = formatted(path, heading + text.replace("::\n", ":\n").replace("```python", "```py"))
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
