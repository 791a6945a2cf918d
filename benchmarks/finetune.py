"""Tokens a second and memory of real fine-tunes on a 24 GiB card, offloaded by us and by the peers.

    pip install transformers peft deepspeed roundpipe liger-kernel
    python benchmarks/finetune.py [--only TEXT ...] [--without TEXT ...] [--json FILE]

Weights are random and bf16, blocks are checkpointed, and AdamW clips exactly, or by the running norm where it steps in
backward. A batch is 4 sequences of 4,096 tokens unless the row says otherwise, and a step of 65,536 tokens accumulates
4 batches. The allocator may use 23 GiB, since the context takes the rest of a card; "resident" has no such limit.
Each contender runs in a process of its own, whose peak resident size is its host memory. It needs an 80 GiB GPU and
125 GiB of host memory. With --json, rows that are not run stay in the file.
"""

import json
import os
import resource
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import offloaders
import torch
from isolation import Row, exit_if_ours_failed, rows_in_turn
from measuring import hardware, mean_ms, save
from offloaders import Step
from recipes import argument_parser, chosen
from workloads import LLAMA_8B

GIB = 2**30
CARD_BYTES = 23 * GIB
QWEN_32B = {"vocab_size": 151_936, "hidden_size": 5120, "intermediate_size": 25_600, "num_hidden_layers": 64}
QWEN_MOE = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
}
"""A quarter of the layers of Qwen3-30B-A3B have 8.1B parameters."""
MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "4.5B": ("llama", LLAMA_8B | {"num_hidden_layers": 16}),
    "8B": ("llama", LLAMA_8B),
    "14B": ("llama", LLAMA_8B | {"num_hidden_layers": 60}),
    "32B": ("qwen3", QWEN_32B | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}),
    "MoE": ("qwen3_moe", QWEN_MOE | {"num_hidden_layers": 12, "num_attention_heads": 32, "num_key_value_heads": 4}),
    "Gemma": (
        "gemma3_text",
        {"vocab_size": 262_208, "hidden_size": 2560, "intermediate_size": 10_240, "sliding_window": 1024},
    ),
}


class Load(NamedTuple):
    batches: int = 1
    rows: int = 4
    length: int = 4096

    @property
    def tokens(self) -> int:
        return self.batches * self.rows * self.length

    def __str__(self) -> str:
        return f"{self.tokens:,}" + (" in one sequence" if self.length > 4096 else "")


class Contender(NamedTuple):
    prepare: Callable[[Any], Step]
    loads: tuple[Load, ...] = (Load(), Load(batches=4))
    fits_a_card: bool = True


def ours(*loads: Load, **options: Any) -> Contender:
    return Contender(partial(offloaders.ours, **options), *[loads] * bool(loads))


def resident(*loads: Load, **options: Any) -> Contender:
    return ours(*loads, gpu_blocks=None, **options)._replace(fits_a_card=False)


CONTENDERS = {
    "resident 4.5B": resident(),
    "opforge 4.5B": ours(gpu_blocks=4, ends_stay=True),
    "FSDP2, our AdamW 4.5B": Contender(partial(offloaders.fsdp2, is_compact=True), (Load(),)),
    "FSDP2 4.5B": Contender(partial(offloaders.fsdp2, is_compact=False), (Load(),)),
    "RoundPipe 4.5B": Contender(offloaders.roundpipe),
    "ZeRO-3 4.5B": Contender(offloaders.zero3),
    "resident 8B": resident(),
    "opforge 8B": ours(gpu_blocks=3, ends_stay=True),
    "opforge, in backward 8B": ours(Load(), Load(rows=1), gpu_blocks=3, ends_stay=True, in_backward=True),
    "opforge, activations 8B": ours(Load(rows=1, length=65_536), activations=True),
    "opforge 14B": ours(Load(batches=4), ends_stay=True),
    "opforge, Adafactor in backward 32B": ours(
        Load(), optimizer="Adafactor", in_backward=True, activations=True, gpu_blocks=6
    ),
    "resident, LoRA 32B": resident(Load(rows=3), lora=True),
    "opforge, LoRA 32B": ours(Load(rows=3), lora=True, gpu_blocks=4),
    "opforge MoE": ours(Load(), Load(batches=2), gpu_blocks=1),
    "resident, in backward Gemma": resident(Load(rows=2), in_backward=True),
}
"""The last word of a name is its model."""


def settings_of(size: str) -> dict[str, Any]:
    """The model's config.json."""
    kind, sizes = MODELS[size]
    return sizes | {"model_type": kind, "tie_word_embeddings": False, "max_position_embeddings": 65_536}


def build_model(size: str, shrinks: bool) -> Any:
    """On the CPU, as from_pretrained gives it. The weights are slices of one random pool, which is quick to make."""
    from transformers import AutoConfig, AutoModelForCausalLM

    small = {
        "vocab_size": 1024,
        "hidden_size": 256,
        "intermediate_size": 512,
        "moe_intermediate_size": 16,
        "head_dim": 8,
    }
    config = AutoConfig.for_model(**settings_of(size) | (small if shrinks else {}), use_cache=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(2**24 + 2**20 + 1)).bfloat16()
    for param in model.to_empty(device="cpu").parameters():
        for piece in param.data.view(-1).split(2**24):
            piece.copy_(pool[int(torch.randint(2**20, ())) :][: len(piece)]) if param.dim() > 1 else piece.fill_(1)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for buffer in model.model.embed_tokens.buffers():
        buffer.fill_(config.hidden_size**0.5)  # Gemma scales its embeddings.
    return model.train()


def bus_rates() -> list[float]:
    """GB a second to the GPU alone, and each way while both ways are busy."""
    host = [torch.empty(2**28, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    own, lanes = [each.cuda() for each in host], [torch.cuda.Stream(), torch.cuda.Stream()]

    def copy(ways: int) -> None:
        for lane, target, source in [(lanes[0], own[0], host[0]), (lanes[1], host[1], own[1])][:ways]:
            with torch.cuda.stream(lane):
                target.copy_(source, non_blocking=True)

    return [round(2**28 / mean_ms(partial(copy, ways), 8, "cuda") / 1e6, 1) for ways in (1, 2)]


def busy_shares(run: Callable[[], None], trace: Path) -> dict[str, float]:
    """Saves a step's timeline, and returns the share of it in which kernels run, and copies in each direction."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mean_ms(run, 1, "cuda")
    profile.export_chrome_trace(str(trace))
    events = [it for it in json.loads(trace.read_text())["traceEvents"] if it.get("cat") in ("kernel", "gpu_memcpy")]
    length = max(it["ts"] + it["dur"] for it in events) - min(it["ts"] for it in events)
    busy, ends = Counter[str](), Counter[str]()
    for event in sorted(events, key=lambda each: each["ts"]):
        lane = "up" if "HtoD" in event["name"] else "down" if "DtoH" in event["name"] else "kernels"
        end = max(ends[lane], event["ts"] + event["dur"])
        busy[lane] += end - max(ends[lane], event["ts"])
        ends[lane] = end
    return {lane: round(busy[lane] / length, 3) for lane in ("kernels", "up", "down")}


def job(name: str, device: str, steps: int, shrinks: bool, timelines: Path | None) -> Iterator[Row]:
    contender, size = CONTENDERS[name], name.split()[-1]
    offloaders.load_libraries(name, device)
    yield {}
    if contender.fits_a_card and device == "cuda":
        torch.cuda.set_per_process_memory_fraction(CARD_BYTES / torch.cuda.mem_get_info()[1])
    model = build_model(size, shrinks)
    vocabulary, start = model.config.vocab_size, time.perf_counter()
    step = contender.prepare(model)
    ready_s, losses = time.perf_counter() - start, []
    for at, load in enumerate(contender.loads):
        shape = (load.batches, load.rows, load.length // (256 if shrinks else 1))
        tokens = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(at)).to(device)

        def run(tokens: torch.Tensor = tokens) -> None:
            losses.append(step(tokens))

        # A first step makes the state, and a second one is the first to know the order of the blocks in backward.
        first_ms = [mean_ms(run, 1, device) for _ in range(0 if at else 1 if load.tokens > 16_384 else 2)]
        times = [round(mean_ms(run, 1, device), 1) for _ in range(steps - (load.tokens > 16_384))]
        seen, losses[:] = [round(float(each), 4) for each in losses], []
        assert seen[-1] < seen[0] or len(seen) < 3, f"the loss did not fall: {seen}"
        row: Row = {"tokens": load.tokens, "ms": statistics.median(times), "ms_by_round": times, "losses": seen}
        row |= {"host_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1)}
        row |= {"ready_s": round(ready_s, 1), "first_step_s": round(first_ms[0] / 1e3, 1)} if first_ms else {}
        if device == "cuda":
            row["peak_gib"] = round(torch.cuda.max_memory_allocated() / GIB, 2)
            if timelines is not None and name.startswith("opforge") and load.batches == 1:
                row["busy"] = busy_shares(run, timelines / f"{name} {load.tokens}.json")
                losses.clear()
            torch.cuda.reset_peak_memory_stats()
        yield row


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed for each row, and one fewer above 16,384 tokens")
    parser.add_argument("--shrink", action="store_true", help="tiny sizes, to try the contenders out")
    parser.add_argument(
        "--timelines", type=Path, help="an existing folder for a trace of one more step of each of ours"
    )
    parser.set_defaults(limit=300)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    device, names = arguments.device, chosen(CONTENDERS, arguments)
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    bus = {"bus_gb_s": bus_rates()} if device == "cuda" else {}
    print(hardware(device), bus, flush=True)
    kept = json.loads(arguments.json.read_text())["rows"] if arguments.json and arguments.json.exists() else []
    rows, order = [each for each in kept if each["optimizer"] not in names], list(CONTENDERS)
    jobs = {name: partial(job, name, device, arguments.steps, arguments.shrink, arguments.timelines) for name in names}
    cases = {name: list(map(str, CONTENDERS[name].loads)) for name in names}
    for row in rows_in_turn(jobs, cases, arguments.limit):
        print(f"{1e3 * row['tokens'] / row['ms']:7,.0f} tokens/s" if "ms" in row else "", json.dumps(row), flush=True)
        rows.append(row | bus)
        save(arguments.json, device, sorted(rows, key=lambda each: order.index(each["optimizer"])))
    exit_if_ours_failed(rows)


if __name__ == "__main__":
    main()
