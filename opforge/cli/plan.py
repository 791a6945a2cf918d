"""`opforge memory` for a job: prints each recipe's peaks, whether it fits, and the program of the best one."""

import argparse
import json
import logging
import math
import sys
import warnings

import torch
import transformers

from .. import torch_private
from ..planner import models
from ..planner.peaks import Peaks
from ..planner.plan import CONTEXT_BYTES, SLACK, Job, Outcome, Planner
from ..system import HERE
from .amounts import read_size, read_whole

_GIB = 2**30
_USUAL_CARD = 24 * _GIB
_USUAL_TOKENS = 4096
_MOST_TOKENS, _MOST_BATCHES, _LARGEST_RANK = 1 << 22, 1 << 20, 4096


def run(options: argparse.Namespace, name_or_count: str | int) -> int:
    numbers = {"tokens": _MOST_TOKENS, "batch": _MOST_TOKENS, "accumulate": _MOST_BATCHES, "lora": _LARGEST_RANK}
    texts = {name: text for name in numbers if (text := getattr(options, name)) is not None}
    given = {name: read_whole(f"--{name}", text, numbers[name]) for name, text in texts.items()}
    (card, of_card), (host, of_host) = _card(options.gpu), _host(options.host)
    limits, lora = Peaks(card, host), given.pop("lora", None)
    # A model warns of much that matters only to a real run.
    transformers.logging.set_verbosity_error()
    logging.getLogger(torch_private.FakeTensor.__module__).setLevel(logging.CRITICAL)
    with warnings.catch_warnings(action="ignore"):
        is_named = isinstance(name_or_count, str)
        model = models.named(str(name_or_count), lora) if is_named else models.like_llama(int(name_or_count), lora)
        job = Job(**{"tokens": min(_USUAL_TOKENS, model.longest_sequence)} | given)
        if job.tokens * job.batch > _MOST_TOKENS:
            raise ValueError(f"--tokens times --batch is over {_MOST_TOKENS:,}. Use --accumulate for a larger step.")
        if job.tokens > model.longest_sequence:
            print(f"opforge: this model was made for {model.longest_sequence:,} tokens at most", file=sys.stderr)
        planner = Planner(model)
        outcomes = planner.outcomes(job, limits)
        best = next((each for each in outcomes if each.fits(limits)), None)
        program = best and planner.program(best.recipe, job)
        if options.json:
            recipes = [_as_json(each, limits) for each in outcomes]
            print(json.dumps({"recipes": recipes, "best": best and best.recipe.name, "program": program}, indent=2))
            return 0
        print(model.description + (f", under LoRA of rank {lora}" if lora else ""))
        print(f"A step is {_described(job)}.")
        print(f"The card has {card / _GIB:,.1f} GiB{of_card}, and the host {host / _GIB:,.1f} GiB{of_host}.\n")
        _print_table(outcomes, limits)
        if best is None:
            _print_what_would_fit(planner, outcomes, job, limits)
        else:
            print(f'The best that fits is "{best.recipe.name}":\n\n{program}')
    return 0


def _card(text: str | None) -> tuple[int, str]:
    if text is not None:
        return read_size("--gpu", text), ""
    if not torch.cuda.is_available():
        return _USUAL_CARD, " (assumed, since there is none here; see --gpu)"
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return properties.total_memory, f" ({properties.name})"


def _host(text: str | None) -> tuple[int, str]:
    if text is not None:
        return read_size("--host", text), ""
    available, limiter = HERE.available_memory()
    return available, f" (what {limiter} has free now; see --host)"


def _as_json(outcome: Outcome, limits: Peaks) -> dict[str, object]:
    recipe, (gpu, host) = outcome
    found = {"name": recipe.name, "gpu_bytes": gpu, "host_bytes": host, "fits": outcome.fits(limits)}
    return found | ({} if recipe.offloading is None else recipe.offloading._asdict())


def _described(job: Job) -> str:
    batches = "one batch" if job.accumulate == 1 else f"{job.accumulate:,} batches"
    return f"{batches} of {job.batch:,} x {job.tokens:,} tokens"


def _print_table(outcomes: list[Outcome], limits: Peaks) -> None:
    print(f"{'recipe':<30}{'GPU, GiB':>10}{'host, GiB':>11}  fits")
    for outcome in outcomes:
        recipe, (gpu, host) = outcome
        settings = []
        if (own := recipe.offloading) is not None:
            settings = [f"gpu_blocks={own.gpu_blocks}", *["embeddings and head on the GPU"] * own.keeps_ends]
            settings += ["activations=True"] * own.activations
        verdict = "yes" if outcome.fits(limits) else "no"
        print(f"{recipe.name:<30}{gpu / _GIB:>10,.1f}{host / _GIB:>11,.1f}  {verdict:<6}{', '.join(settings)}".rstrip())
    room = max(0, limits.gpu - CONTEXT_BYTES) / SLACK
    print(f"\nCUDA's context and the allocator's slack leave {room / _GIB:,.1f} GiB of the card for tensors.")


def _print_what_would_fit(planner: Planner, outcomes: list[Outcome], job: Job, limits: Peaks) -> None:
    print("Nothing fits. Any one of these would:", flush=True)
    for outcome in planner.on_larger_machines(outcomes, job, limits):
        (card, host), sizes = outcome.needs, []
        if card > limits.gpu:
            sizes.append(f"a card of {math.ceil(card / _GIB):,} GiB")
        if host > limits.host:
            sizes.append(f"a host with {math.ceil(host / _GIB):,} GiB free")
        print(f'  {" and ".join(sizes)}, for "{outcome.recipe.name}"', flush=True)
    if (smaller := planner.smaller_job(job, limits)) is not None:
        own, outcome = smaller
        print(f'  --tokens {own.tokens} --batch {own.batch} --accumulate {own.accumulate}, for "{outcome.recipe.name}"')
