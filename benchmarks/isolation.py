"""Gives each contender a process, so that its memory, its compilers and its failures are its own."""

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

Row = dict[str, Any]
Job = Callable[[], Iterator[Row]]
"""Yields an empty row once it has made its imports, and then a row for each case."""

PREPARATION_SECONDS = 120


def failure(error: Exception) -> str:
    """Prints the whole error, and returns a few words for a table."""
    if isinstance(error, ModuleNotFoundError):
        return f"missing {error.name}"
    traceback.print_exception(error)
    return f"failed: {type(error).__name__}"


def _serve(job: Job, pipe: Connection) -> None:
    rows = job()
    while pipe.recv():
        try:
            pipe.send(next(rows))
        except Exception as error:
            pipe.send({"failure": failure(error)})


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs))
        self.process.start()
        theirs.close()
        self.failed: Row = {}

    def ask(self) -> None:
        if not self.failed:
            with contextlib.suppress(OSError):  # answer() reports the crash
                self.pipe.send(True)

    def answer(self, limit: float) -> Row:
        if self.failed:
            return self.failed
        try:
            row = self.pipe.recv() if self.pipe.poll(limit) else {"failure": f"over {limit:g} s"}
        except (EOFError, OSError):
            row = {"failure": "crashed"}
        if "failure" in row:
            self.failed = row
            self.close()
        return row

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def rows_in_turn(
    jobs: Mapping[str, Job],
    cases: Sequence[str] | Mapping[str, Sequence[str]],
    limit: float,
    preparation: float = PREPARATION_SECONDS,
) -> Iterator[Row]:
    """All prepare at once, and then one measures at a time. A failure stands for the rest of that job's cases."""
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(contextlib.closing(_Worker(job))) for name, job in jobs.items()}
        for worker in workers.values():
            worker.ask()
        for worker in workers.values():
            worker.answer(preparation)
        for name, worker in workers.items():
            for case in cases[name] if isinstance(cases, Mapping) else cases:
                worker.ask()
                yield {"case": case, "optimizer": name} | worker.answer(limit)
            worker.close()


def exit_if_ours_failed(rows: Sequence[Row]) -> None:
    if failed := {row["optimizer"] for row in rows if "failure" in row and row["optimizer"].startswith("opforge")}:
        raise SystemExit(f"no result for {', '.join(sorted(failed))}")
