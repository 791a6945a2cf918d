"""The manual's code runs, its links lead somewhere, and the examples train."""

import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def run_python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)


@pytest.fixture(autouse=True)
def natively_on_one_thread(monkeypatch):
    monkeypatch.setenv("OPFORGE_FALLBACK", "never")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (script := tmp_path / "page.py").write_text(code_of(page))
    run_python(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[^)]*\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_demo_follows_torch_and_shows_the_memory_saved():
    output = run_python("examples/demo.py", "--steps", "20")
    rows = re.findall(r"^(?:loss, steps \S+|bytes a parameter) (.*)", output, re.MULTILINE)
    *curve, sizes = ([float(cell) for cell in row.split()] for row in rows)
    assert len(curve) == 10
    for theirs, ours, compact in curve:
        assert ours == pytest.approx(theirs, abs=2e-3) and compact == pytest.approx(theirs, abs=0.05)
    assert curve[-1][1] < 0.7 * curve[0][1]
    assert sizes[:2] == [16, 16] and 7 < sizes[2] < 8


def test_the_mixed_precision_example_plots_four_recipes(tmp_path):
    output = run_python("examples/mixed_precision.py", "--steps", "2", "--plot", tmp_path / "plot.png")
    assert re.findall(r"(\d+) bytes a parameter", output) == ["16", "8", "16", "8"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough
def test_muon_gets_further_than_adamw_in_as_many_steps(tmp_path):
    output = run_python("examples/muon.py", "--steps", "30", "--rates", "0.01", "--plot", tmp_path / "plot.png")
    muon, adamw = map(float, re.findall(r"ends at ([\d.]+)", output))
    assert muon < adamw and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.thorough
def test_lars_learns_the_digits():
    assert float(run_python("examples/lars_digits.py").split()[-1]) > 0.9


def test_row_wise_adam_learns_embeddings():
    first, last = re.search(
        r"loss ([\d.]+) -> ([\d.]+)", run_python("examples/word_embeddings.py", "--steps", "60")
    ).groups()
    assert float(last) < 0.7 * float(first)


def exported_by(module):
    """A module without `__all__` exports the public classes and functions that it defines."""
    if hasattr(module, "__all__"):
        return set(module.__all__)
    own = {name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__}
    return {name for name in own if not name.startswith("_")}


def test_the_api_page_lists_exactly_what_is_exported():
    rows = re.findall(r"^\| `(opforge[\w.]+)` \|(.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert len(rows) == 13
    for name, cell in rows:
        module, listed = importlib.import_module(name), set(re.findall(r"`(\w+)`", cell))
        assert listed == exported_by(module), name
        assert all(hasattr(module, each) for each in listed)


def test_the_reference_follows_the_docstrings():
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["pages"]()
    assert pages == {path: path.read_text(encoding="utf-8") for path in (ROOT / "docs/reference").iterdir()}


def test_the_benchmark_page_shows_the_saved_results():
    page = (ROOT / "docs/benchmarks.md").read_text()
    assert "<!-- results: " in page
    assert runpy.run_path(str(ROOT / "benchmarks/publish.py"))["with_tables"](page) == page
