"""Python imports this at startup. It takes the place of the system's own sitecustomize, and so runs that one too."""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    if importlib.util.find_spec("opforge") is None:
        print(f"opforge: {sys.executable} has no opforge, so its optimizers stay. Install it there.", file=sys.stderr)
    else:
        importlib.import_module("opforge.launcher.patches").install()
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
