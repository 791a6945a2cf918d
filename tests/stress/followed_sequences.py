"""Twins of an optimizer that follows another package live through one random sequence, and must keep the same bits.

The plain one only takes steps, in which parameters may lack a gradient, and gains groups and new rates. In fp32 the
package's own class does the same in float64. All else happens to the eventful one alone, and must leave no trace.
"""

import copy
import math
import random

import pytest
import torch
from support.checking import assert_same_bits, clone_params, everything, exact
from support.peers import assert_moved_alike
from support.storage import STORAGES, through_a_file

from opforge import ops

WHOLE_BLOCKS = (5, 128)
SHAPES = [WHOLE_BLOCKS, (300,), (40, 33), (2, 3, 5), (7, 9), (1,), (36, 8, 1, 1)]
COUNTED_BY_GROUP = (ops.Adan, ops.ProdigyPlusScheduleFree, ops.RAdamScheduleFree, ops.StableAdamW)
"""Their packages count steps for each group. Ours count for each parameter, so a missing gradient sets them apart."""
ESTIMATE = ("d", "d_max", "d_numerator")


class FollowedSequence:
    def __init__(self, followed, storage, backend, seed):
        torch.manual_seed(seed)
        self.followed, self.storage, self.backend, self.seed, self.log = followed, storage, backend, seed, []
        self.random = random.Random(f"{followed.id} {storage} {seed}")
        self.dtype, self.options = STORAGES[storage]
        backend.require(self.dtype)
        # Under a limit, however high, a step with a gradient that is not finite is skipped.
        self.options = self.options | {"max_grad_norm": math.inf}
        self.mode = {"offload": self.random.random() < 0.5}
        if self.random.random() < 0.5 and self._has_the_same_bits_in_backward():
            size = self.random.choice([1, 700, 10**9])
            self.mode |= {"step_in_backward": True, "clipping": "running", "bucket_bytes": size}

        self.starts, self.targets = [], []
        groups = [self._new_group(), self._new_group()]
        self.plain = followed.make(_copies_of(groups), **self.options)
        self.eventful = followed.make(_copies_of(groups), **self.options, **self.mode)
        # A GPU makes Muon's iterations in fp16, which no reference can follow for long.
        has_peer = storage == "fp32" and not (issubclass(followed.ours, ops.Muon) and backend.device != "cpu")
        self.peer = followed.make(_in_float64(groups), followed.theirs) if has_peer else None

    def run(self, events):
        weights = {self.step: 10, self.step_without_some: 3, self.add_group: 1, self.set_rate: 1, self.evaluate: 1}
        weights |= {self.skip: 2, self.fail: 3, self.resume: 2, self.roll_back: 1, self.copy: 1, self.replace_memory: 1}
        for event in [*self.random.choices(list(weights), weights.values(), k=events), self.step]:
            self.log.append(event.__name__)
            try:
                event()
                assert_same_bits(_all_of(self.eventful), _all_of(self.plain))
                if self.peer is not None:
                    assert_moved_alike(*(map(exact, _params_of(it)) for it in (self.plain, self.peer)), self.starts)
            except (Exception, pytest.fail.Exception) as error:
                error.add_note(f"with seed {self.seed}, {self.storage} and {self.mode}, after {self.log}")
                raise

    def step(self, missing=()):
        grads = [None if at in missing else grad for at, grad in enumerate(self._new_grads())]
        for optimizer in filter(None, (self.plain, self.peer)):
            for param, grad in zip(_params_of(optimizer), grads, strict=True):
                param.grad = None if grad is None else grad.to(param, copy=True)
            optimizer.step()
        self._step_the_eventful(grads)
        assert self.eventful.backends == self.plain.backends
        # A rule with rows takes the fallback for an 8-bit matrix whose rows are no whole blocks.
        if "state_dtype" not in self.options or self.followed.ours not in (ops.CAME, ops.NorMuon):
            self.backend.assert_ran(self.plain)
        elif 0 not in missing:
            assert self.backend.name in self.plain.backends

    def step_without_some(self):
        count = len(self.starts)
        is_comparable = self.peer is None or self.followed.ours not in COUNTED_BY_GROUP
        self.log.append(missing := self.random.sample(range(count), self.random.choice([1, 2, count - 1])))
        self.step(missing if is_comparable else ())

    def add_group(self):
        if len(self.plain.param_groups) < 5:
            # Prodigy's package takes only one rate for all groups.
            rate = {"lr": self.plain.param_groups[0]["lr"]} if self.followed.ours is ops.Prodigy else {}
            groups = [self._new_group() | rate]
            for optimizer in (self.plain, self.eventful):
                optimizer.add_param_group(*_copies_of(groups))
            if self.peer is not None:
                # Some packages complete a group only in their constructor, and one treats a lone group otherwise.
                pair = self.followed.make(_in_float64(groups * 2), self.followed.theirs)
                self.peer.add_param_group(pair.param_groups[0])

    def set_rate(self):
        factor = self.random.choice([0.5, 0.8, 1.25])
        for optimizer in filter(None, (self.plain, self.eventful, self.peer)):
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] and group["lr"] * factor

    def evaluate(self):
        """Going to the average and back rounds the weights, so all go. The eventful one is resumed meanwhile."""
        for mode in ("eval", "train") if hasattr(self.plain, "eval") else ():
            for optimizer in filter(None, (self.plain, self.eventful, self.peer)):
                getattr(optimizer, mode)()
            if mode == "eval":
                self.resume()

    def skip(self):
        """It spoils every gradient in backward, where each bucket is skipped by itself."""
        self.step()  # A skipped step would make the state of a parameter that has none.
        grads, count = self._new_grads(), self.eventful.skipped_steps
        for grad in grads if "step_in_backward" in self.mode else self.random.sample(grads, 1):
            grad.view(-1)[self.random.randrange(grad.numel())] = self.random.choice([math.inf, math.nan])
        self._step_the_eventful(grads)
        assert self.eventful.skipped_steps == count + 1

    def fail(self):
        optimizer, group = self.eventful, self.random.choice(self.eventful.param_groups)

        def closure_raises():
            with pytest.raises(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)

        def rate_is_refused():
            rate, group["lr"] = group["lr"], -1.0
            for param, grad in zip(_params_of(optimizer), self._new_grads(), strict=True):
                param.grad = grad
            with pytest.raises(ValueError, match="lr must be"):
                optimizer.step()
            group["lr"] = rate

        def group_is_refused():
            with pytest.raises(ValueError, match="weight_decay must be"):
                optimizer.add_param_group({"params": clone_params(group["params"]), "weight_decay": -1.0})

        def checkpoint_is_refused():
            saved = through_a_file(optimizer.state_dict())
            if entries := [entry for entry in saved["state"].values() if entry]:
                for key, value in entries[-1].items():
                    entries[-1][key] = value.new_zeros(11, 13) if torch.is_tensor(value) and value.dim() else value
                with pytest.raises(ValueError, match="shape"):
                    optimizer.load_state_dict(saved)

        failure = self.random.choice([closure_raises, rate_is_refused, group_is_refused, checkpoint_is_refused])
        self.log.append(failure.__name__)
        failure()

    def resume(self):
        saved = through_a_file(self.eventful.state_dict())
        groups = [{"params": clone_params(group["params"])} for group in self.eventful.param_groups]
        self.eventful = self.followed.make(groups, **self.options, **self.mode)
        self.eventful.load_state_dict(saved)

    def roll_back(self):
        """Takes a step, and goes back to the checkpoint before it."""
        params = _params_of(self.eventful)
        saved, weights = through_a_file(self.eventful.state_dict()), clone_params(params)
        self._step_the_eventful(self._new_grads())
        loads = [
            lambda: self.eventful.load_state_dict(saved),
            lambda: [param.data.copy_(weight) for param, weight in zip(params, weights, strict=True)],
        ]
        for load in self.random.sample(loads, 2):
            load()

    def copy(self):
        self.eventful = copy.deepcopy(self.eventful)

    def replace_memory(self):
        """As moving a model, or a library that offloads state, does."""
        param = self.random.choice(_params_of(self.eventful))
        state = self.eventful.state.get(param) or {}
        if (key := self.random.choice([None, *state])) is None:
            param.data = param.data.clone()
        else:
            state[key] = state[key].clone()

    def _has_the_same_bits_in_backward(self):
        """Prodigy refuses to step there. Muon's matrices are batched otherwise, which changes their last bits."""
        if self.followed.ours is ops.ProdigyPlusScheduleFree and self.backend.name == "mps":
            return False  # Metal's kernels find d in float, and after backward torch finds it from the buckets' sums.
        return not issubclass(self.followed.ours, ops.Prodigy | ops.Muon)

    def _new_group(self):
        shapes = self.random.sample(SHAPES, 2) if self.starts else [WHOLE_BLOCKS, self.random.choice(SHAPES)]
        starts = [torch.randn(shape).bfloat16().float() for shape in shapes]
        self.starts += starts
        self.targets += map(torch.randn_like, starts)
        params = [start.to(self.backend.device, self.dtype) for start in starts]
        return {"params": params, "weight_decay": self.random.choice([0.0, 0.05])}

    def _new_grads(self):
        """Those of a noisy bowl, so that an estimate of the distance has something to find."""
        pulls = (target + 0.3 * torch.randn_like(target) for target in self.targets)
        return [param.detach() - pull.to(param) for param, pull in zip(_params_of(self.plain), pulls, strict=True)]

    def _step_the_eventful(self, grads):
        self.eventful.zero_grad()
        pairs = [pair for pair in zip(_params_of(self.eventful), grads, strict=True) if pair[1] is not None]
        self.random.shuffle(pairs)
        torch.autograd.backward([param for param, _ in pairs], [grad.clone() for _, grad in pairs])
        self.eventful.step()


def _params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def _copies_of(groups):
    return [group | {"params": clone_params(group["params"])} for group in groups]


def _in_float64(groups):
    return [group | {"params": [torch.nn.Parameter(exact(each)) for each in group["params"]]} for group in groups]


def _all_of(optimizer):
    groups = enumerate(optimizer.param_groups)
    numbers = {f"group {at}.{key}": float(group[key]) for at, group in groups for key in ESTIMATE if key in group}
    tensors = everything(optimizer)
    if isinstance(optimizer, ops.Muon):  # As in torch, it saves no count that nothing reads.
        tensors = {name: each for name, each in tensors.items() if not name.endswith(".step")}
    return tensors | numbers
