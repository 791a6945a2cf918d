"""Says, before anything is pinned or copied, whether the host has room, and what would fit if it has not."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from ..system import HERE
from . import pinned

_GIB = 2**30


class Need(NamedTuple):
    """How much of the host's memory something needs, in bytes."""

    who: str
    total: int
    lacking: int
    """How much more of the host's memory it will take than it has now."""
    by_block: Sequence[tuple[int | None, int]] = ()
    """Pairs of a travelling block's number, or None, and of bytes that it would spare by staying on the GPU."""
    savings: Mapping[str, int] = {}
    """Other recipes, each with the bytes that it would spare."""

    def require(self) -> None:
        """Asks first, because Linux kills a process that takes too much, with no error."""
        available, limiter = HERE.available_memory() if self.lacking > 0 else (0, "")
        if self.lacking > available:
            cause = f"{limiter} can give only {(available + self.total - self.lacking) / _GIB:.2f} GiB"
            remedy = "Free some memory" if limiter == "the host" else "Raise its limit"
            raise self._refusal(self.lacking - available, cause, remedy)

    def refusal_to_pin(self, error: pinned.PinningError) -> MemoryError:
        cause = f"the system refused to pin more than {pinned.bytes_held() / _GIB:.2f} GiB ({error})"
        return self._refusal(self.total - pinned.bytes_held(), cause, HERE.how_to_pin_more())

    @contextlib.contextmanager
    def being_met(self) -> Iterator[None]:
        """Checks the room, shows the progress of what is pinned inside it, and explains a refusal to pin."""
        self.require()
        try:
            with pinned.showing_progress(self.total):
                yield
        except pinned.PinningError as error:
            raise self.refusal_to_pin(error) from error

    def _refusal(self, shortfall: int, cause: str, remedy: str) -> MemoryError:
        fitting = [*self._more_blocks(shortfall), *(name for name, own in self.savings.items() if own >= shortfall)]
        advice = f"It would fit with {', or with '.join(fitting)}. " if fitting else ""
        return MemoryError(
            f"{self.who} needs {self.total / _GIB:.2f} GiB of the host's memory ({self.total:,} bytes), but {cause}. "
            f"{advice}{remedy}, or keep less there: `opforge memory` lists what each recipe needs."
        )

    def _more_blocks(self, shortfall: int) -> Iterator[str]:
        sizes: Counter[int | None] = Counter()
        for block, size in self.by_block:
            sizes[block] += size
        del sizes[None]
        totals = enumerate(accumulate(sorted(sizes.values())), start=1)
        count, size = next((each for each in totals if each[1] >= shortfall), (0, 0))
        if count and (not torch.cuda.is_initialized() or size < torch.cuda.mem_get_info()[1]):
            yield f"{count} more gpu_blocks in offload(), which take {size / _GIB:.2f} GiB of the GPU"
