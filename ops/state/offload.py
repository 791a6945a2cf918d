"""What offloaded state asks of the host."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...accelerator import pinned
from ...accelerator.room import Need
from .parameter import Parameter
from .residence import Residence

_COMPACT, _IN_BACKWARD = "state_dtype='int8' and master_bits=24", "step_in_backward=True and no accumulation"
_COMPACT_BYTES = 3


def need_of(parameters: Iterable[Parameter], state: Mapping[Any, Any], with_gradients: bool = False) -> Need:
    """The pinned memory of the parameters' state, and how much of it `state` still lacks.

    `with_gradients` adds the gradients that an offloaded model has yet to make.
    """
    total = lacking = of_gradients = beyond_compact = 0
    by_block = []
    for parameter in parameters:
        if (tensor := parameter.tensor).requires_grad and parameter.is_offloaded:
            held = state.get(tensor) or {}
            sizes = {key: it.nbytes for key, it in parameter.expected.items() if it.residence is Residence.PINNED}
            gradient = tensor.nbytes if with_gradients and pinned.holds(tensor) and tensor.grad is None else 0
            total += (own := sum(sizes.values()))
            lacking += sum(size for key, size in sizes.items() if Residence.of(held.get(key)) is not Residence.PINNED)
            of_gradients += gradient
            beyond_compact += max(0, own - _COMPACT_BYTES * tensor.numel())
            if pinned.holds(tensor):
                by_block.append((pinned.block_of(tensor), tensor.nbytes + gradient + own))
    savings = {_COMPACT: beyond_compact, _IN_BACKWARD: of_gradients}
    if max(savings.values()) < beyond_compact + of_gradients:
        savings[f"{_COMPACT}, and also {_IN_BACKWARD}"] = beyond_compact + of_gradients
    who = "keeping the gradients and the optimizer's state" if of_gradients else "the optimizer's state"
    return Need(who, total + of_gradients, lacking + of_gradients, by_block, savings)


@contextlib.contextmanager
def naming_the_need(parameters: Iterable[Parameter]) -> Iterator[None]:
    """Turns the system's refusal to pin one tensor into an error that says how much all of them need."""
    try:
        yield
    except pinned.PinningError as error:
        raise need_of(parameters, {}).refusal_to_pin(error) from error
