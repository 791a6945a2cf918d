"""Rewrites the tables of docs/benchmarks.md and the charts from benchmarks/results/."""

import json
import re
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
LEARNING_CASES = ("fine-tune", "from scratch")
CHARTED = [
    "AdamW fp32 gpt2-1.5b",
    "AdamW bf16 gpt2-1.5b",
    "clip + AdamW fp32 gpt2-1.5b",
    "AdamW + master bf16 gpt2-1.5b",
    "AdamW fp32 resnet50",
    "AdamW fp32 lora-448",
    "AdamW fp32 tiny-2000",
]


def read(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())


def figure(value: float | str | None) -> str:
    if not isinstance(value, float):
        return f"{value or 'missing'}"
    return f"{value:#.3g}".rstrip(".") if value < 999 else f"{value:,.0f}"


def step_cells(row: dict[str, Any]) -> dict[str, str]:
    ours = row["ms"]["opforge"]
    peers = (
        f"{name} {figure(ms)}" + (f" ({ms / ours:.2f}x)" if ms else "")
        for name, ms in row["ms"].items()
        if name != "opforge"
    )
    return {
        "case": row["case"],
        "opforge, ms": figure(ours),
        "over the floor": f"{ours / row['floor']:.2f}x",
        "peers, ms (their time over ours)": ", ".join(peers),
    }


def load_cells(row: dict[str, Any]) -> dict[str, str]:
    return {"cache": row["case"]} | {f"{name}, s": figure(seconds) for name, seconds in row["seconds"].items()}


def call_cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"first build, s": "build_s", "a later build, s": "rebuild_s", "call, us": "us"}
    shown = {heading: figure(row[key]) if key in row else row.get("failure", "") for heading, key in cells.items()}
    return {"kernel": row["case"], "route": row["route"]} | shown


def compiler_cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {"case": row["case"]} | {f"{name}, ms": figure(ms) for name, ms in row["ms"].items()}
    cells["ziglang over GCC"] = f"{row['ms']['ziglang'] / row['ms']['GCC']:.2f}x"
    return cells | {f"first step, {name}, s": figure(seconds) for name, seconds in row["first_step_s"].items()}


def scaling_cells(row: dict[str, Any]) -> dict[str, str]:
    few, many = row["ms"].values()
    times = {f"{int(count):,} tensors, ms": figure(ms) for count, ms in row["ms"].items()}
    return {"call": row["case"]} | times | {"growth": f"{many / few:.1f}x"}


def training_cells(row: dict[str, Any]) -> dict[str, str]:
    rounds = row["step_ms_by_round"]
    return {
        "model, batch x length": row["workload"],
        "optimizer": row["optimizer"],
        "whole step, ms (range)": f"{row['step_ms']:.1f} ({min(rounds):.1f} to {max(rounds):.1f})",
        "clip and update, ms": figure(row["update_ms"]),
        "peak, MiB": f"{row['peak_mib']:,.0f}",
    }


def compact_cells(row: dict[str, Any]) -> dict[str, str]:
    headings = ["ms", "floor, ms", "over its floor", "bytes a parameter", "first step, s"]
    if "failure" in row:
        cells = [row["failure"], "", "", "", ""]
    else:
        cells = [figure(row["ms"]), figure(row["floor"]), f"{row['ms'] / row['floor']:.2f}x", f"{row['bytes']:.2f}"]
        cells.append(figure(row["first_step_s"]) if "first_step_s" in row else "")
    return {"workload": row["case"], "optimizer": row["optimizer"]} | dict(zip(headings, cells, strict=True))


def quality_cells(row: dict[str, Any]) -> dict[str, str]:
    return {"gradients": row["case"]} | {name: figure(error) for name, error in row["error"].items()}


def llama_cells(row: dict[str, Any]) -> dict[str, str]:
    headings = ["whole step, ms (range)", "tokens a second", "GPU peak, GiB", "host, GiB"]
    if "failure" in row:
        cells = [row["failure"], "", "", ""]
    else:
        rounds, rate = row["ms_by_round"], 1e3 * int(row["case"].replace(",", "")) / row["ms"]
        cells = [f"{row['ms']:.1f} ({min(rounds):.1f} to {max(rounds):.1f})", f"{rate:,.0f}"]
        cells += [f"{row['peak_gib']:.2f}", f"{row['host_gib']:.1f}"]
    return {"tokens": row["case"], "optimizer": row["optimizer"]} | dict(zip(headings, cells, strict=True))


def finetune_cells(row: dict[str, Any]) -> dict[str, str]:
    name, _, model = row["optimizer"].rpartition(" ")
    headings = ["tokens a second", "GPU peak, GiB", "host, GiB", "bus, GB/s"]
    if "failure" in row:
        cells = [row["failure"], "", "", ""]
    else:
        cells = [f"{1e3 * row['tokens'] / row['ms']:,.0f}", f"{row['peak_gib']:.1f}", f"{row['host_gib']:.1f}"]
        cells.append("" if name.startswith("resident") else " and ".join(f"{each:.0f}" for each in row["bus_gb_s"]))
    return {"model": model, "tokens a step": row["case"], "trained by": name} | dict(zip(headings, cells, strict=True))


def planner_cells(row: dict[str, Any]) -> dict[str, str]:
    name, _, model = row["optimizer"].rpartition(" ")
    return {"model": model, "tokens a step": row["case"], "trained by": name} | {
        "planned GPU peak, GiB": f"{row['planned_gib']:.1f} ({row['planned_gib'] / row['peak_gib'] - 1:+.1%})",
        "planned host, GiB": f"{row['planned_host_gib']:.1f} ({row['planned_host_gib'] / row['host_gib'] - 1:+.1%})",
    }


def family_rows(rows: list[dict[str, Any]]) -> list[dict[str, str]]:
    """One line for each case, with its contenders side by side."""
    cases: dict[str, dict[str, Any]] = {}
    for row in rows:
        cases.setdefault(row["case"], {})[row["optimizer"]] = row

    def cell(row: dict[str, Any], key: str, ours: dict[str, Any]) -> str:
        return f"{figure(row[key])} ({row[key] / ours[key]:.1f}x)" if key in row else row.get("failure", "")

    # An optimizer's later cases find its kernels built.
    cold = {case.split()[0]: case for case in reversed(cases)}.values()
    lines = [
        {
            "case": case,
            "opforge, ms": figure((ours := by["opforge"])["ms"]),
            "over the floor": f"{ours['ms'] / ours['floor']:.2f}x" if "floor" in ours else "",
            "peer, ms": cell(by.get("peer", {}), "ms", ours),
            "compiled, ms": cell(by.get("compiled", {}), "ms", ours),
            "bytes of state": f"{ours['state_bytes']:.2f}" if "state_bytes" in ours else "",
            "first step, s": figure(ours["first_step_s"]) if case in cold else "",
            "compiled, s": cell(by.get("compiled", {}), "first_step_s", ours) if case in cold else "",
        }
        for case, by in cases.items()
    ]
    return [{key: text for key, text in line.items() if any(each[key] for each in lines)} for line in lines]


def gain_shares(row: dict[str, Any], reference: dict[str, Any]) -> list[float]:
    """For each seed, the fall of the held-out loss over that of the reference."""
    pairs = zip(row["losses"], reference["losses"], strict=True)
    return [(own[0] - own[-1]) / (theirs[0] - theirs[-1]) for own, theirs in pairs]


def learning_rows(rows: list[dict[str, Any]]) -> list[dict[str, str]]:
    """One line for each optimizer, with both cases side by side."""
    tuned, scratch = ({row["optimizer"]: row for row in rows if row["case"] == case} for case in LEARNING_CASES)

    def cell(row: dict[str, Any], values: Callable[[], list[float]], form: str) -> str:
        if "failure" in row:
            return str(row["failure"])
        return f"{statistics.mean(values()):{form}} ({min(values()):{form}} to {max(values()):{form}})"

    return [
        {
            "optimizer": name,
            "fine-tune: share of fp32's gain (range)": cell(row, partial(gain_shares, row, rows[0]), ".0%"),
            "from scratch: held-out loss (range)": cell(
                scratch[name], lambda name=name: [each[-1] for each in scratch[name]["losses"]], ".3f"
            ),
        }
        for name, row in tuned.items()
    ]


def loss_rows(rows: list[dict[str, Any]]) -> list[dict[str, str]]:
    """One line for each case, with its routes side by side."""
    cases: dict[str, dict[str, Any]] = {}
    for row in rows:
        cases.setdefault(row["case"], {})[row["route"]] = row
    routes = dict.fromkeys(row["route"] for row in rows if row["route"] != "floor")

    def cell(row: dict[str, Any], floor: float) -> str:
        if "ms" not in row:
            return str(row.get("failure", ""))
        memory = f", {row['gib']:.2f} GiB" if "gib" in row else ""
        return f"{row['ms'] / floor:.2f}x{memory}, {max(row['errors']):.1e}"

    return [
        {"tokens x width x vocabulary": case, "floor, ms": figure(floor := by["floor"]["ms"])}
        | {route: cell(by.get(route, {}), floor) for route in routes}
        for case, by in cases.items()
    ]


JOINED_ROWS = {"family": family_rows, "learning": learning_rows, "loss": loss_rows}
CELLS = {
    "steps": step_cells,
    "loading": load_cells,
    "calls": call_cells,
    "compilers": compiler_cells,
    "scaling": scaling_cells,
    "training": training_cells,
    "compact": compact_cells,
    "quality": quality_cells,
    "llama": llama_cells,
    "finetune": finetune_cells,
    "planner": planner_cells,
}
"""By the first word of a file's name in results/."""


def table(name: str) -> str:
    results = read(name)
    kind = name.partition("-")[0]
    rows = JOINED_ROWS[kind](results["rows"]) if kind in JOINED_ROWS else list(map(CELLS[kind], results["rows"]))
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return f"{results['hardware']}:\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def with_tables(page: str) -> str:
    marked = r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda match: match[1] + table(match[2]) + match[3], page, flags=re.DOTALL)


def draw_step_times() -> None:
    results = read("steps-h100")
    rows = {row["case"]: row for row in results["rows"]}
    chart = Figure(figsize=(8, 3.8), layout="constrained")
    axes = chart.subplots()
    for offset, (name, colour) in enumerate(
        {"opforge": "#d9480f", "torch fused": "#868e96", "DeepSpeed": "#ced4da"}.items()
    ):
        bars = [(at, rows[case]["ms"]) for at, case in enumerate(CHARTED) if rows[case]["ms"].get(name)]
        drawn = axes.barh(
            [at + (offset - 1) * 0.28 for at, _ in bars],
            [ms[name] / ms["torch fused"] for _, ms in bars],
            height=0.28,
            color=colour,
            label=name,
        )
        axes.bar_label(drawn, [f"{figure(ms[name])} ms" for _, ms in bars], padding=3, fontsize=7)
    axes.set_yticks(range(len(CHARTED)), CHARTED)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(xlabel="time of optimizer.step(), torch fused = 1 (shorter is better)", title=results["hardware"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    chart.savefig(DOCS / "step-times.png", dpi=120)


def draw_bars(axes: Any, names: list[str], values: list[float], colours: list[str], title: str, form: str) -> None:
    axes.bar_label(axes.barh(names, values, color=colours), fmt=form, padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(x=0.2)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_finetune() -> None:
    results = read("finetune-h100")
    rows = [row for row in results["rows"] if "ms" in row and row["case"] in ("16,384", "65,536")]
    rows = [row for row in rows if row["optimizer"].endswith((" 4.5B", " 8B", " 14B"))]
    rows.sort(key=lambda row: (float(row["optimizer"].split()[-1].rstrip("B")), -row["tokens"]))
    chart = Figure(figsize=(10, 1.3 + 0.32 * len(rows)), layout="constrained")
    names = ["{2}, {case} tokens: {0}".format(*row["optimizer"].rpartition(" "), **row) for row in rows]
    colours = ["#d9480f" if row["optimizer"].startswith("opforge") else "#868e96" for row in rows]
    columns = {
        "tokens a second": [1e3 * row["tokens"] / row["ms"] for row in rows],
        "GPU peak, GiB": [row["peak_gib"] for row in rows],
        "host memory, GiB": [row["host_gib"] for row in rows],
    }
    for axes, (title, values) in zip(chart.subplots(1, 3, sharey=True), columns.items(), strict=True):
        draw_bars(axes, names, values, colours, title, "{:,.0f}")
    chart.axes[0].invert_yaxis()
    job = "Full fine-tuning in bf16 with AdamW, on batches of 4 x 4,096 tokens, with activation checkpointing"
    chart.suptitle(f"{job}\n{results['hardware']}, held to 23 GiB unless resident", fontsize=10)
    chart.savefig(DOCS / "finetune.png", dpi=110)


def draw_learning() -> None:
    rows = [row for row in read("learning-h100")["rows"] if row["case"] == LEARNING_CASES[0] and "losses" in row]
    chart = Figure(figsize=(10, 4), layout="constrained")
    curves, bars = chart.subplots(1, 2)
    names = [row["optimizer"] for row in rows]
    colours = ["#d9480f" if name.startswith("opforge ") else "#868e96" for name in names]
    styles = {names[0]: "k-", "opforge default": "C1-", "opforge compact": "C3--", "FlashOptim": "C0-."}
    styles |= {"bitsandbytes": "C2-.", "torch fused": "C7:"}
    for row in (row for row in rows if row["optimizer"] in styles):
        means = list(map(statistics.mean, zip(*row["losses"], strict=True)))
        steps = [at * row["steps"] / (len(means) - 1) for at in range(len(means))]
        curves.plot(steps, means, styles[row["optimizer"]], label=row["optimizer"], linewidth=2)
    curves.set(xlabel="step", ylabel="held-out loss, mean of the seeds")
    curves.legend(fontsize=8)
    shares = [100 * statistics.mean(gain_shares(row, rows[0])) for row in rows]
    draw_bars(bars, names, shares, colours, "share of fp32's gain in held-out loss", "{:.0f}%")
    bars.invert_yaxis()
    chart.suptitle("AdamW at lr 1e-5 on SmolLM2-135M-Instruct. The weights are bf16, but for the first", fontsize=10)
    chart.savefig(DOCS / "learning.png", dpi=110)


if __name__ == "__main__":
    page = DOCS / "benchmarks.md"
    page.write_text(with_tables(page.read_text()))
    draw_step_times()
    draw_finetune()
    draw_learning()
