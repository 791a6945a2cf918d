"""Uses a step's buckets: at once, after their copies have reached the GPU, or after step() has ruled out a scaler."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ...accelerator.capture import is_capturing
from ...accelerator.streams import BucketStreams, current_stream
from ...signals import SignalsHeld
from ..engine.staging import Staging
from ..engine.step import Step
from ..tensors import sharding
from . import parking
from .parts import Part, Parts
from .progress import BuiltBucket, Progress

BUCKETS_ON_THE_BUS = 2
"""An offloaded bucket's copies get as long to arrive, and to return, as backward takes to fill this many more."""

Grads = dict[int, Tensor]
"""Gradients by their parameters' ids."""


def stream_for(tensor: Tensor) -> torch.cuda.Stream | None:
    shard = tensor if type(tensor) is Tensor else sharding.local(tensor)
    return current_stream(shard.get_device()) if shard.is_cuda else None


def _grads_of(params: Iterable[Tensor]) -> Grads:
    return {id(param): grad for param in params if (grad := param.grad) is not None}


class Buckets:
    def __init__(self, build: Callable[..., Step]) -> None:
        """`build` is the stepper's method. It is held weakly, so that deleting an optimizer frees both at once."""
        self._build, self._streams = weakref.WeakMethod(build), BucketStreams()
        self.are_known_unscaled = False
        """Whether step() has followed a backward pass without a GradScaler between them."""
        weakref.finalize(self, self._streams.join).atexit = False

    def take(self, step: Progress, parts: Parts, aside: bool) -> list[Tensor]:
        """Takes the gradients of the step's full bucket, and returns the parameters that had one."""
        grads = _grads_of(params := list(step.bucket.values()))
        reach = (step.taken_bytes + step.filled) / max(1, step.division.trained_bytes)
        if grads and not self._has_parked(step, parts, params, grads, reach):
            if parts.has_pinned_weights:
                self._stage(step, parts, params, grads, reach)
            else:
                self._update(step, parts, params, grads, reach, aside)
        step.fetched_weights.clear()
        step.bucket, step.filled, step.taken_bytes = {}, 0, step.taken_bytes + step.filled
        return [param for param in params if id(param) in grads]

    def update_the_rest(self, step: Progress, parts: Parts, left: list[Tensor]) -> None:
        """Updates what backward has left.

        Parked buckets run just as they would have in backward, so a resumed run has the same bits.
        """
        step.is_finishing = True
        self._run_staged(step)
        # The last bucket is parked too, so that the device never holds two.
        if not (step.parked and self._has_parked(step, parts, left, _grads_of(left), 1.0)):
            self._update(step, parts, left, _grads_of(left), 1.0)
        while step.parked:
            bucket = step.parked[0]
            params = [each for each in bucket.params if id(each) not in step.used and id(each) in parts.place_of]
            self._update(step, parts, params, {id(each): bucket.fetch(each) for each in params}, bucket.reach)
            del step.parked[0]

    def join(self, step: Progress | None) -> None:
        """Makes the current streams wait for every update that has been launched."""
        self._streams.join()
        if step is not None:
            step.await_returns()

    def _has_parked(self, step: Progress, parts: Parts, params: list[Tensor], grads: Grads, reach: float) -> bool:
        """Parks the gradients if they may be scaled. Once one bucket is parked, the later ones must wait behind it."""
        if self.are_known_unscaled or is_capturing():
            return False
        with self._on_streams(step, grads):
            if not (step.parked or parking.may_be_scaled(parts.params, grads.values())):
                return False
            present = [param for param in params if id(param) in grads]
            step.parked.append(parking.ParkedBucket(present, grads, reach))
            for param in present:
                step.take(param)
        return True

    def _update(
        self, step: Progress, parts: Parts, params: list[Tensor], grads: Grads, reach: float, aside: bool = False
    ) -> None:
        """Steps those of the parameters that have an entry in `grads`, and clears their `.grad`."""
        with self._on_streams(step, grads, aside):
            _run(step, self._built(step, parts.covering(params, step.division.bucket_bytes), grads, reach, None))

    def _stage(self, step: Progress, parts: Parts, params: list[Tensor], grads: Grads, reach: float) -> None:
        """Takes a bucket of an offloaded model, and updates an earlier one, whose copies have had time to arrive."""
        covering = parts.covering(params, step.division.bucket_bytes)
        # Two steps of one engine would share its launch tables.
        shares_engine = any(part is other for part in covering for each in step.staged for other in each.parts)
        self._run_staged(step, but_for=0 if shares_engine else BUCKETS_ON_THE_BUS - 1)
        with self._on_streams(step, grads):
            step.staged.append(self._built(step, covering, grads, reach, Staging(step.fetched_weights)))
            for param in (each for each in params if id(each) in grads):
                step.take(param)

    def _run_staged(self, step: Progress, but_for: int = 0) -> None:
        while len(step.staged) > but_for:
            step.await_returns(but_for=BUCKETS_ON_THE_BUS - 1)
            with self._on_streams(step, {}):
                _run(step, step.staged[0])

    def _built(
        self, step: Progress, parts: list[Part], grads: Grads, reach: float, staging: Staging | None
    ) -> BuiltBucket:
        build = self._build()
        assert build is not None
        steps = [
            build(engine, step.options.values, places, members, [grads.get(id(it)) for it in members], staging)
            for places, members, engine in parts
        ]
        return BuiltBucket(parts, steps, reach, staging)

    @contextlib.contextmanager
    def _on_streams(self, step: Progress, grads: Grads, aside: bool = False) -> Iterator[None]:
        makers = (step.arrived[key].stream if key in step.arrived else stream_for(grads[key]) for key in grads)
        streams = {id(stream): stream for stream in makers if stream is not None}
        with torch.no_grad(), self._streams.running(streams.values(), grads, aside):
            yield


def _run(step: Progress, bucket: BuiltBucket) -> None:
    controls = step.guard.controls(bucket.steps, bucket.reach)
    with SignalsHeld(), contextlib.ExitStack() as ending:
        if (staging := bucket.staging) is not None:
            step.staged.popleft()
            step.returning.append(staging)
            staging.await_copies()
            ending.callback(staging.send_back)
        for part, own in zip(bucket.parts, bucket.steps, strict=True):
            step.ratios += own.ratios()
            step.served |= own.backends
            # Parameters are marked first, so that after a failure a weight may miss its update, but never gets two.
            for param, grad in zip(part.params, own.tensors.grads, strict=True):
                if grad is not None:
                    step.take(param)
                    step.used[id(param)] = step.guard.bucket_count - 1
            part.engine.update(own, controls)
