"""Follows a model's passes from stop to stop, and fetches ahead what the next stops will need.

It only guesses what comes next, from the last forward pass. A wrong guess costs time: whatever a call needs and lacks
is fetched then, and whatever reads a parameter unannounced reads pinned memory. No copy that was fetched ahead
outlasts the user's call, but for those that a forward pass leaves to its backward pass.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..accelerator import pinned
from ..accelerator.bus import Bus
from ..signals import SignalsHeld
from .gradients import Gradients
from .parking import Parking
from .saved import SavedTensor, SavedWeight
from .stops import Loan, Stop

AHEAD_IN_FORWARD = 2
"""A block's forward pass may be shorter than the head's copy. Backward takes three times as long, and fetches one."""
_FARTHEST_LOOK = 8


def _is_in_backward() -> bool:
    return torch_private.current_backward() >= 0


class Schedule:
    def __init__(self, bus: Bus, stops: Sequence[Stop], parks: bool) -> None:
        self._stops, self._parking = stops, Parking(bus) if parks else None
        for first, second in pairwise(stops):
            first.after, second.before = second, first
        self._owners = {id(param): (param, stop) for stop in stops for param in stop.params()}
        sizes = (sum(each.nbytes for each in stop.params()) for stop in stops if stop.is_a_block)
        self._gradients = Gradients(bus, [param for param, _ in self._owners.values()], max(sizes, default=0))
        self._holding: set[Stop] = set()
        """The stops that may have copies."""
        self._lent: dict[int, tuple[Loan, Stop]] = {}
        """The loans in force, by the address of their copies."""
        self._current: Stop | None = None
        self._will_go_backward = self._has_checked_room = False
        self._backward: weakref.ref[Callable[[], None]] | None = None
        """The callback that will end the backward pass. torch drops it if the pass raises."""
        self._read_in_backward: set[Stop] = set()
        weakref.finalize(self, _remove_all, self._hook_gradients()).atexit = False

    def begin_forward(self) -> None:
        self._recover()
        self._hold([])
        self._current, self._will_go_backward = None, torch.is_grad_enabled()
        if self._will_go_backward and not self._has_checked_room:
            self._gradients.need().require()
            self._has_checked_room = True

    @torch_private.disable_dynamo
    def end_forward(self) -> None:
        last, self._current = self._current, None
        if last is not None:
            last.after = None
        with torch_private.unobserved():
            self._hold(self._first_of_backward(last, AHEAD_IN_FORWARD))
            if self._parking is not None:
                self._parking.after_forward()

    def saving(self, is_lending: bool) -> contextlib.AbstractContextManager[None]:
        """Takes over what autograd saves, unless a checkpoint or the user has done so."""
        hooks = torch_private.saved_tensor_hooks()
        if not (torch.is_grad_enabled() and (is_lending or self._parking is not None)) or hooks is False:
            return contextlib.nullcontext()
        if hooks is None:
            return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
        if not (is_lending and _is_in_backward()) or hooks[0] == self._pack:
            return contextlib.nullcontext()
        # A checkpoint's recomputation would keep a frozen parameter itself, which is about to get its own memory again.
        pack, unpack = hooks
        return torch.autograd.graph.saved_tensors_hooks(
            torch_private.disable_dynamo(lambda it: pack(it.detach())), unpack
        )

    def visit(self, stop: Stop, part: nn.Module, arguments: Iterable[Any], ending: contextlib.ExitStack) -> None:
        """Lends the stop's module, or a part of it, its weights until `ending` is closed."""
        loans: list[Loan] = []
        ending.callback(self._leave, stop, loans)
        with torch_private.unobserved():
            if _is_in_backward():
                self._reach_in_backward(stop)
            else:
                self._reach_in_forward(stop)
                if self._parking is not None and stop.is_a_block:
                    self._parking.before_block(arguments)
            stop.is_lent = True
            stop.lend(part, loans)
            self._lent |= {loan.transfer.copy.data_ptr(): (loan, stop) for loan in loans}
        if loans:
            ending.enter_context(self.saving(is_lending=True))

    @torch_private.disable_dynamo
    def _leave(self, stop: Stop, loans: list[Loan]) -> None:
        with torch_private.unobserved(), SignalsHeld():
            stop.is_lent = False
            for loan in loans:
                self._lent.pop(loan.transfer.copy.data_ptr(), None)
            stop.take_back(loans)
        if any(loan.param.requires_grad and _is_cast(loan.param) for loan in loans):
            torch.clear_autocast_cache()  # Autocast would keep a 16-bit copy of the whole model on the GPU.

    def _reach_in_forward(self, stop: Stop) -> None:
        if stop is self._current:
            return
        if self._current is not None:
            self._current.after = stop
        stop.before, self._current = self._current, stop
        coming = list(_onward(stop.after, attrgetter("after")))
        ahead = list(islice((each for each in coming if each.weights()), AHEAD_IN_FORWARD))
        if len(coming) < _FARTHEST_LOOK:
            ahead += self._first_of_backward([stop, *coming][-1], AHEAD_IN_FORWARD - len(ahead))
        self._hold([stop, *ahead])
        for each in (stop, *ahead):
            each.fetch()

    def _first_of_backward(self, last: Stop | None, count: int) -> list[Stop]:
        earlier = _onward(last if self._will_go_backward else None, attrgetter("before"))
        return list(islice((each for each in earlier if each.is_read_in_backward and each.weights()), count))

    def _reach_in_backward(self, stop: Stop, reads_weights: bool = True) -> None:
        if self._backward is None or self._backward() is None:
            self._begin_backward()
        if reads_weights:
            self._read_in_backward.add(stop)
        if stop is self._current and not (reads_weights and stop not in self._holding):
            return
        self._current = stop
        following = list(islice((it for it in _onward(stop.before, attrgetter("before")) if it.params()), 1))
        ahead = [each for each in following if each.is_read_in_backward]
        self._hold([stop, *ahead] if reads_weights or stop in self._holding else ahead)
        # The bus takes these in the order in which they are asked for, which is that of need.
        if reads_weights:
            stop.fetch()
        self._gradients.fetch_only([param for each in (stop, *following) for param in reversed(each.params())])
        for each in ahead:
            each.fetch()

    def _hold(self, wanted: list[Stop]) -> None:
        """Drops the copies of all other stops."""
        for each in self._holding.difference(wanted):
            each.drop_copies()
        self._holding = set(wanted)

    def _begin_backward(self) -> None:
        self._recover()

        def end() -> None:
            with torch_private.unobserved():
                self._gradients.finish()
                self._hold([])
            for stop in self._stops:
                stop.is_read_in_backward = stop in self._read_in_backward
            self._backward = self._current = None

        self._read_in_backward, self._current = set(), None
        # A compiled backward pass calls no callback. Each of its events then cleans up after the one before.
        torch_private.call_after_backward(end)
        self._backward = weakref.ref(end)

    def _recover(self) -> None:
        if self._backward is not None and self._backward() is None:
            with torch_private.unobserved():
                self._hold([])
                self._gradients.recover()
            self._backward = None

    @torch_private.disable_dynamo
    def _pack(self, tensor: Tensor) -> SavedWeight | SavedTensor:
        found = self._lent.get(pinned.storage_address(tensor)) if self._lent else None
        if found is not None and not (tensor.is_conj() or tensor.is_neg()):
            return SavedWeight(tensor, *found, self._reach_in_backward)
        return SavedTensor(tensor) if self._parking is None or _is_in_backward() else self._parking.save(tensor)

    def _hook_gradients(self) -> list[Any]:
        """The hooks do not keep the schedule alive, and know a parameter only by its id."""
        alive, handles = weakref.ref(self), []

        def before(key: int) -> Callable[[Tensor], None]:
            return torch_private.disable_dynamo(lambda _: _call(alive, Schedule.before_gradient, key))

        after = torch_private.disable_dynamo(lambda param: _call(alive, Schedule.after_gradient, id(param)))
        for key, (param, _) in self._owners.items():
            if param.is_floating_point() or param.is_complex():
                # torch refuses a hook on a frozen tensor, but keeps one. So it is there when the tensor is unfrozen.
                was_trained = param.requires_grad
                handles += [param.requires_grad_().register_hook(before(key))]
                handles += [param.register_post_accumulate_grad_hook(after)]
                param.requires_grad_(was_trained)
        return handles

    def before_gradient(self, key: int) -> None:
        param, stop = self._owners[key]
        self._reach_in_backward(stop, reads_weights=False)
        self._gradients.before_adding(param)

    def after_gradient(self, key: int) -> None:
        param, stop = self._owners[key]
        if stop.is_lent or pinned.holds(param):
            self._gradients.after_adding(param)


def _call(alive: "weakref.ref[Schedule]", method: Callable[[Schedule, int], None], key: int) -> None:
    if (schedule := alive()) is not None and _is_in_backward():
        with torch_private.unobserved():
            method(schedule, key)


def _remove_all(handles: list[Any]) -> None:
    for handle in handles:
        handle.remove()


def _onward(stop: Stop | None, link: Callable[[Stop], Stop | None]) -> Iterator[Stop]:
    for _ in range(_FARTHEST_LOOK):
        if stop is None:
            return
        yield stop
        stop = link(stop)


def _is_cast(param: Tensor) -> bool:
    kind = param.device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != param.dtype


@torch_private.disable_dynamo
def _unpack(saved: SavedWeight | SavedTensor) -> Tensor:
    with torch_private.unobserved():
        return saved.unpack()
