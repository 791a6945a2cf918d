"""Follows one forward and backward pass on fake tensors, and notes its memory from stop to stop."""

import copy
import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..integrations.fused_loss import fuse_loss
from ..memory.blocks import divide
from .fakes import Counter

_MOST_OPERATORS_OF_A_STOP = 20_000


@dataclass
class Stretch:
    """A part of the pass, during which no stop is reached and no gradient arrives."""

    stop: int
    """The place of the last stop that was reached, in the order of the forward pass. It is -1 before the first."""
    is_backward: bool
    arrived: int
    """How many gradients have arrived."""
    peak: int = 0
    """The most bytes that it holds at once, without the weights and the gradients that have arrived."""


class Visit(NamedTuple):
    """A stop's place in the forward pass."""

    params: list[str]
    is_a_block: bool
    is_a_lookup: bool
    input_bytes: int
    """The bytes of a block's own inputs, which a checkpoint keeps."""


class Rehearsal(NamedTuple):
    stretches: list[Stretch]
    visits: list[Visit]
    arrivals: list[str]
    """The names of the parameters, in the order in which their gradients arrive."""
    is_checkpointed: bool
    has_fused_loss: bool


def rehearse(on_meta: Any, batch: int, tokens: int, checkpoints: bool) -> Rehearsal:
    division = divide(model := copy.deepcopy(on_meta), None, 0)
    counter = Counter()
    counter.make_fake(model)
    recorder = _Recorder(counter, model, division.blocks, division.others)
    with warnings.catch_warnings(record=True) as warned, counter.counting(), recorder.progress:
        warnings.simplefilter("always")
        if checkpoints := checkpoints and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        fuses = _has_taken_fuse_loss(model)
        ids = torch.ones(batch, tokens, dtype=torch.int64)
        loss = model(input_ids=ids, labels=ids).loss
        recorder.begin(recorder.stretches[-1].stop, is_backward=True)
        loss.backward()
        recorder.end()
    fuses = fuses and not any("fuse_loss" in str(each.message) for each in warned)
    return Rehearsal(recorder.stretches, recorder.visits, recorder.arrivals, checkpoints, fuses)


def _has_taken_fuse_loss(model: nn.Module) -> bool:
    try:
        fuse_loss(model)
    except TypeError:
        return False
    return True


class _Recorder:
    def __init__(self, counter: Counter, model: nn.Module, blocks: Sequence[nn.Module], others: Sequence[nn.Module]):
        self._counter, self._names = counter, {param: name for name, param in model.named_parameters()}
        self.progress = tqdm(
            desc="opforge: following a pass", total=2 * len(blocks), delay=5, leave=False, disable=None
        )
        self.stretches = [Stretch(-1, False, 0)]
        self.visits: list[Visit] = []
        self.arrivals: list[str] = []
        self._place_of: dict[Any, int] = {}
        """Where in the forward pass each stop, and each of its parameters, came first."""
        self._last_inputs: set[int] = set()
        for module in (*blocks, *others):
            module.register_forward_pre_hook(functools.partial(self._reach, module in blocks), with_kwargs=True)
        for block in blocks:
            for part in block.modules():  # A checkpoint may recompute a block without calling the block's own hooks.
                part.register_forward_pre_hook(functools.partial(self._reach_again, block))
        for param in filter(lambda each: each.requires_grad, self._names):
            param.register_post_accumulate_grad_hook(self._take_gradient)

    def begin(self, stop: int, is_backward: bool) -> None:
        self.end()
        self._counter.operators_left = math.inf if is_backward else _MOST_OPERATORS_OF_A_STOP
        self.stretches.append(Stretch(stop, is_backward, len(self.arrivals)))

    def end(self) -> None:
        self.stretches[-1].peak, self._counter.peak = self._counter.peak, self._counter.live

    def _reach(self, is_a_block: bool, module: nn.Module, arguments: Any, keywords: Any) -> None:
        if self.stretches[-1].is_backward:
            return
        params, input_bytes = list(module.parameters(recurse=is_a_block)), 0
        if is_a_block:
            inputs = [each for each in (*arguments, *keywords.values()) if isinstance(each, Tensor)]
            input_bytes = sum(
                each.nbytes for each in inputs if each.requires_grad and id(each) not in self._last_inputs
            )
            self._last_inputs = set(map(id, inputs))
            self.progress.update()
        for key in (module, *params):
            self._place_of.setdefault(key, len(self.visits))
        self.begin(len(self.visits), is_backward=False)
        is_a_lookup = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        self.visits.append(Visit([self._names[each] for each in params], is_a_block, is_a_lookup, input_bytes))

    def _reach_again(self, block: nn.Module, *_: Any) -> None:
        if self.stretches[-1].is_backward and self.stretches[-1].stop != self._place_of[block]:
            self.begin(self._place_of[block], is_backward=True)
            self.progress.update()

    def _take_gradient(self, param: nn.Parameter) -> None:
        param.grad = None
        self.arrivals.append(self._names[param])
        self.begin(self._place_of.get(param, self.stretches[-1].stop), is_backward=True)
