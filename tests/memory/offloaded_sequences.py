"""An offloaded model and its resident twin live through one random sequence, and must hold the same bits throughout.

Each event draws its choices once, and returns what each twin is then to do.
"""

import copy
import math
import random
import warnings

import pytest
import torch
from support.checking import assert_same_bits, everything
from support.offloading import Stack, assert_at_home, snapshot
from support.storage import STORAGES, through_a_file

DEPTH = 4
LONGEST = 60


class Twin:
    def __init__(self, model, make_optimizer):
        self.model, self.make_optimizer = model, make_optimizer
        self.optimizer, self.checkpoint = make_optimizer(model), None

    def backward(self, batch, factor=1.0):
        (loss := self.model(*batch) * factor).backward()
        return loss.detach()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def saved(self):
        return through_a_file([self.model.state_dict(), self.optimizer.state_dict()])

    def load(self, checkpoint, model_is_first=True):
        loads = list(zip((self.model, self.optimizer), copy.deepcopy(checkpoint), strict=True))
        for target, saved in loads if model_is_first else reversed(loads):
            target.load_state_dict(saved)

    def all(self):
        return {"model": snapshot(self.model), "optimizer": everything(self.optimizer)}


class OffloadedSequence:
    def __init__(self, place, followed, storage, in_backward, seed):
        torch.manual_seed(seed)
        self.place, self.seed, self.in_backward, self.log = place, seed, in_backward, []
        self.random = random.Random(f"{followed.id} {storage} {in_backward} {seed}")
        choice = self.random.choice
        dtype, options = STORAGES[storage]
        options = options | {"max_grad_norm": choice([0.05, math.inf])}
        if in_backward:
            options |= {"step_in_backward": True, "clipping": "running", "bucket_bytes": choice([1, 3000, 10**9])}
        reentrant, is_tied = choice([None, False, True]), choice([False, True])
        placement = {"gpu_blocks": choice([0, 0, 1]), "activations": choice([False, True])}
        self.setting = {"reentrant": reentrant, "is_tied": is_tied, "dtype": dtype} | placement | options

        model = Stack(DEPTH, reentrant).to(dtype)
        if is_tied:
            model.head.weight = model.embedding.weight
        models = place.twins(model, **placement)
        self.twins = [Twin(each, lambda own: followed.make(own.parameters(), **options)) for each in models]

    def run(self, events):
        weights = {self.step: 6, self.accumulate: 2, self.skip: 1, self.evaluate: 2, self.abandon_forward: 1}
        weights |= {self.fail_in_forward: 1, self.fail_in_backward: 2, self.freeze_or_thaw: 1}
        weights |= {self.save: 2, self.load: 2}
        for event in [*self.random.choices(list(weights), weights.values(), k=events), self.step]:
            self.log.append(event.__name__)
            try:
                action = event()
                resident, offloaded = ([action(twin) or [], twin.all()] for twin in self.twins)
                assert_same_bits(offloaded, resident)
            except (Exception, pytest.fail.Exception) as error:
                error.add_note(f"with seed {self.seed} and {self.setting}, after {self.log}")
                raise

    def step(self):
        batch = self._new_batch()

        def action(twin):
            loss = twin.backward(batch)
            twin.step()
            assert self.place.device.type in twin.optimizer.backends
            assert_at_home(twin.model)
            return [loss, twin.optimizer.grad_norm]

        return action

    def accumulate(self):
        *early, last = (self._new_batch() for _ in range(self.random.choice([2, 3])))

        def action(twin):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*step_in_backward")  # It says that accumulation saves no memory.
                with twin.optimizer.accumulating():
                    losses = [twin.backward(batch) for batch in early]
                assert_at_home(twin.model)
                seen = [snapshot(twin.model), *losses, twin.backward(last)]
                twin.step()
            return seen

        return action

    def skip(self):
        batch = self._new_batch()

        def action(twin):
            count, before = twin.optimizer.skipped_steps, snapshot(twin.model)
            twin.backward(batch, math.nan)
            twin.step()
            assert twin.optimizer.skipped_steps == count + 1
            assert_same_bits(snapshot(twin.model), before)

        return action

    def evaluate(self):
        batch, mode = self._new_batch(), self.random.choice([torch.no_grad, torch.inference_mode])

        def action(twin):
            getattr(twin.optimizer, "eval", int)()
            with mode():
                loss = twin.model(*batch)
            getattr(twin.optimizer, "train", int)()
            return [loss]

        return action

    def abandon_forward(self):
        """It leaves copies for a backward pass that never comes."""
        batch = self._new_batch()
        return lambda twin: [twin.model(*batch).detach()]

    def fail_in_forward(self):
        batch, at, error = self._new_failure()

        def action(twin):
            with twin.model.blocks[at].down.register_forward_hook(_raising(error)), pytest.raises(error):
                twin.model(*batch)

        return action

    def fail_in_backward(self):
        """The gradients that were made by then are dropped, or else used.

        In backward, dropping them also drops the updates whose copies were still on the bus, which the resident twin
        has made by then. So both go back to a checkpoint.
        """
        (batch, at, error), steps = self._new_failure(), self.random.random() < 0.5
        self.log.append("steps" if steps else "drops")

        def hook_the_output(module, given, output):
            if output.requires_grad:
                output.register_hook(_raising(error))

        def action(twin):
            before = twin.saved() if self.in_backward and not steps else None
            with twin.model.blocks[at].down.register_forward_hook(hook_the_output), pytest.raises(error):
                twin.backward(batch)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*raised halfway")
                twin.step() if steps else twin.optimizer.zero_grad()
            if before is not None:
                twin.load(before)

        return action

    def freeze_or_thaw(self):
        at, is_trained = self.random.randrange(DEPTH), self.random.random() < 0.5
        self.log.append((at, is_trained))

        def action(twin):
            twin.model.blocks[at].requires_grad_(is_trained)

        return action

    def save(self):
        def action(twin):
            twin.checkpoint = twin.saved()

        return action

    def load(self):
        """Both go back to the last checkpoint of one of them, with the same optimizer or a new one."""
        source, is_new, model_is_first = self.random.choice(self.twins), *self.random.choices([False, True], k=2)
        self.log.append((self.twins.index(source), is_new, model_is_first))

        def action(twin):
            if source.checkpoint is not None:
                twin.optimizer = twin.make_optimizer(twin.model) if is_new else twin.optimizer
                twin.load(source.checkpoint, model_is_first)

        return action

    def _new_batch(self):
        """The tokens' seed, the order of the blocks, and the length. In backward a block may run only once."""
        draw = self.random.sample if self.in_backward else self.random.choices
        order = draw(range(DEPTH), k=self.random.randint(1, DEPTH)) if self.random.random() < 0.4 else range(DEPTH)
        self.log.append(batch := (self.random.randrange(1000), list(order), self.random.randint(1, LONGEST)))
        return batch

    def _new_failure(self):
        batch = self._new_batch()
        at, error = self.random.choice(batch[1]), self.random.choice([ZeroDivisionError, KeyboardInterrupt])
        self.log.append((at, error.__name__))
        return batch, at, error


def _raising(error):
    def hook(*_):
        raise error

    return hook
