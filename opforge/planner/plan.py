"""Weighs each recipe against a machine's limits."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from .models import Architecture
from .peaks import Peaks, bytes_by_name, peaks_of
from .recipes import RECIPES, Offloading, Recipe, program
from .rehearsal import Rehearsal, rehearse

CONTEXT_BYTES = 1 << 30
"""CUDA's context and the driver take this much of a card."""
SLACK = 1.05
"""The allocator holds this much more than its tensors."""
_SHORTEST_ADVISED = 128


class Job(NamedTuple):
    tokens: int
    batch: int = 1
    accumulate: int = 1


class Outcome(NamedTuple):
    recipe: Recipe
    peaks: Peaks

    @property
    def needs(self) -> Peaks:
        """The sizes of the smallest card and host on which it runs."""
        return Peaks(math.ceil(self.peaks.gpu * SLACK) + CONTEXT_BYTES, self.peaks.host)

    def fits(self, limits: Peaks) -> bool:
        return self.needs.gpu <= limits.gpu and self.needs.host <= limits.host


class Planner:
    def __init__(self, model: Architecture) -> None:
        self._model = model
        self._rehearsal = functools.cache(self._rehearse)
        self._sizes = {each.name: functools.cache(functools.partial(bytes_by_name, model, each)) for each in RECIPES}

    def outcomes(self, job: Job, limits: Peaks) -> list[Outcome]:
        """From the best down. Training without checkpoints is followed only if there is room with them."""
        outcomes = self._checkpointed(job, limits)
        has_room = outcomes[0].fits(limits) and outcomes[0].recipe.checkpoints
        return [self.outcome(it, job) for it in RECIPES if has_room and not it.checkpoints] + outcomes

    def outcome(self, recipe: Recipe, job: Job) -> Outcome:
        rehearsal = self._rehearsal(job.batch, job.tokens, recipe.checkpoints)
        peaks = peaks_of(self._model, recipe, self._sizes[recipe.name](), rehearsal, job.accumulate > 1)
        return Outcome(recipe._replace(checkpoints=rehearsal.is_checkpointed), peaks)

    def program(self, recipe: Recipe, job: Job) -> str:
        return program(recipe, self._model, self._rehearsal(job.batch, job.tokens, True).has_fused_loss)

    def on_larger_machines(self, outcomes: list[Outcome], job: Job, limits: Peaks) -> list[Outcome]:
        """The best recipe for which only the card falls short, and each for which only the host does."""
        fitting_the_card = [each for each in outcomes if each.needs.gpu <= limits.gpu]
        larger_cards = (
            self._sparing_the_host(each.recipe, job, limits.host, parks) for each in outcomes for parks in (False, True)
        )
        fitting_the_host = [each for each in larger_cards if each.needs.host <= limits.host]
        found = fitting_the_card + sorted(fitting_the_host, key=lambda each: each.needs.gpu)[:1]
        return found or [min(outcomes, key=lambda each: each.needs.gpu + each.needs.host)]

    def smaller_job(self, job: Job, limits: Peaks) -> tuple[Job, Outcome] | None:
        """The nearest job that fits: in smaller batches, with no accumulation, or with shorter sequences."""
        nearest = [Job(job.tokens, 1, job.batch * job.accumulate), job._replace(accumulate=1), Job(job.tokens)]
        lengths = (job.tokens >> halvings for halvings in range(1, (job.tokens // _SHORTEST_ADVISED).bit_length()))
        jobs = [each for each in dict.fromkeys([*nearest, *map(Job, lengths)]) if each != job]
        # Each length takes a rehearsal, so the smallest job first shows whether any can fit.
        if not jobs or not any(each.fits(limits) for each in self._checkpointed(jobs[-1], limits)):
            return None
        return next((own, it) for own in jobs for it in self._checkpointed(own, limits) if it.fits(limits))

    def _checkpointed(self, job: Job, limits: Peaks) -> list[Outcome]:
        return [self._best_setting(it, job, limits) for it in RECIPES if it.checkpoints and self._suits(it, job)]

    def _sparing_the_host(self, recipe: Recipe, job: Job, host: int, activations: bool) -> Outcome:
        """The recipe with the fewest blocks on the GPU that leave the host enough room, or else with all."""
        if recipe.offloading is None:
            return self.outcome(recipe, job)
        counts = range(len(self._model.blocks) + 1)
        settings = [recipe._replace(offloading=Offloading(count, activations=activations)) for count in counts]
        count = bisect_left(settings[:-1], True, key=lambda each: self.outcome(each, job).needs.host <= host)
        return self.outcome(settings[count], job)

    def _suits(self, recipe: Recipe, job: Job) -> bool:
        """Stepping in backward saves nothing where all gradients accumulate, or are only those of adapters."""
        return not recipe.steps_in_backward or (job.accumulate == 1 and self._model.lora is None)

    def _best_setting(self, recipe: Recipe, job: Job, limits: Peaks) -> Outcome:
        """An offloaded model keeps as much on the GPU as there is room for, which spares the bus and the host."""
        if recipe.offloading is None:
            return self.outcome(recipe, job)

        def outcome(offloading: Offloading) -> Outcome:
            return self.outcome(recipe._replace(offloading=offloading), job)

        for activations in (False, True):
            ends = (False, True) if self._model.blocks_in_code else (False,)
            settings = (self._fullest(outcome, Offloading(0, keeps, activations), limits.gpu) for keeps in ends)
            if fitting := [each for each in settings if each is not None]:
                return min(fitting, key=lambda each: each.peaks.host)
        return min(map(outcome, (Offloading(), Offloading(activations=True))), key=lambda each: each.peaks.gpu)

    def _fullest(self, outcome: Callable[[Offloading], Outcome], least: Offloading, card: int) -> Outcome | None:
        settings = [least._replace(gpu_blocks=count) for count in range(len(self._model.blocks) + 1)]
        count = bisect_left(settings, True, key=lambda each: outcome(each).needs.gpu > card)
        return outcome(settings[count - 1]) if count else None

    def _rehearse(self, batch: int, tokens: int, checkpoints: bool) -> Rehearsal:
        try:
            return rehearse(self._model.on_meta, batch, tokens, checkpoints)
        except Exception as error:
            model = "this model" if self._model.lora is None else "this model with --lora on every linear layer"
            raise ValueError(
                f"the planner could not follow a pass of {tokens:,} tokens through {model} ({type(error).__name__}: "
                f"{error}). If this job does run on the model, give the number of its parameters instead, such as 8B."
            ) from error
