"""The launcher's flags, which reach every process of the program through the environment."""

import ast
import json
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

VARIABLE = "OPFORGE_RUN"
_WORDS = {"true": True, "false": False, "none": None}


class Settings(NamedTuple):
    optimizer: str | None = None
    texts: Mapping[str, str] = {}
    """The values of `--set`, as they were typed."""
    gpu_blocks: int | None = None
    """None unless the model is to be offloaded."""
    fuse_loss: bool = False

    @classmethod
    def inherited(cls) -> "Settings":
        return cls(**json.loads(os.environ[VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self._asdict())}

    @property
    def options(self) -> dict[str, Any]:
        return {name: value_of(text) for name, text in self.texts.items() if text}

    @property
    def dropped(self) -> set[str]:
        """The program's keywords that `--set NAME=` takes away."""
        return {name for name, text in self.texts.items() if not text}


def value_of(text: str) -> Any:
    """The Python literal that was typed, or else the text itself."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python would warn of the text as if it were a program's.
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return _WORDS.get(text.lower(), text)
