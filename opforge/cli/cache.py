"""`opforge cache list` and `opforge cache clear`."""

import argparse

from ..op_builder.cache import contents
from ..op_builder.cache.folder import cache_root


def run(options: argparse.Namespace) -> int:
    root = cache_root()
    if options.action == "clear":
        cleared = contents.clear(root)
        print(f"removed {_summary(cleared.entries, cleared.size)} from {root}")
        for reason in cleared.kept:
            print(f"kept: {reason}")
        return 0
    entries = list(contents.entries(root))
    for entry in entries:
        print(f"{entry.op:<18} {entry.target:<16} {entry.size / 1e6:>7.2f} MB  {entry.path.name}")
    print(f"{_summary(len(entries), sum(entry.size for entry in entries))} in {root}")
    return 0


def _summary(count: int, size: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'} ({size / 1e6:.2f} MB)"
