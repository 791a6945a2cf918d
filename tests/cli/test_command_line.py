"""`opforge report`, `opforge build` and `opforge cache`, and builders that other packages register."""

import json
import os
import re
import sys

import pytest
import torch
from support.build_harness import (
    HIDE_ZIG,
    PRINT_ANSWER,
    REPO,
    TRAIN_INSTALLED,
    answer_source,
    builder_of,
    command,
    entries,
    finish,
    opforge,
    run,
    start,
    wait_until,
    write,
)

from opforge import ops as optimizers
from opforge.accelerator import get_accelerator
from opforge.cli import main
from opforge.op_builder import registry
from opforge.op_builder.kernels import backends
from opforge.op_builder.toolchains import cpu_isa

pytestmark = pytest.mark.usefixtures("cache")

PLUGIN = """
    from types import SimpleNamespace
    import torch
    from opforge.op_builder import CPUKernelBuilder

    print("a package that prints at import")

    class RightBuilder(CPUKernelBuilder):
        NAME = "right"
        def sources(self):
            return ["answer.cpp"]
        def fallback(self):
            return SimpleNamespace(answer=lambda: 42)
        def sample(self, ops):
            return torch.tensor(ops.answer())

    class WrongBuilder(RightBuilder):
        NAME = "wrong"
        def fallback(self):
            return SimpleNamespace(answer=lambda: 41)

    class ImpostorBuilder(RightBuilder):
        NAME = "fused_adam"
"""


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Installs a package with the given entry points."""
    site = tmp_path / "site"
    write(site / "some_plugin.py", PLUGIN)
    write(site / "answer.cpp", answer_source(42))

    def install(**points):
        write(site / "some_plugin-1.dist-info" / "METADATA", "Name: some-plugin\nVersion: 1\n")
        lines = ["[opforge.builders]", *(f"{name} = {value}" for name, value in points.items())]
        write(site / "some_plugin-1.dist-info" / "entry_points.txt", "\n".join(lines))
        monkeypatch.syspath_prepend(site)
        return site

    yield install
    for name in ("some_plugin", "spoilt_belief"):
        sys.modules.pop(name, None)


@pytest.fixture
def report(capsys, monkeypatch):
    monkeypatch.setattr("cpuinfo.get_cpu_info", dict)  # it takes a second

    def run_report(*words):
        capsys.readouterr()
        code = main(["report", "--json", *words])
        return code, {op["name"]: op for op in json.loads(capsys.readouterr().out)["ops"]}

    return run_report


def test_the_report_names_what_is_missing_and_builds_nothing(cache, tmp_path):
    result = opforge("report", CUDA_HOME=tmp_path / "$(touch hit)", cwd=tmp_path, DS_ACCELERATOR="cpu")
    assert (result.returncode, result.stderr) == (0, "") and "\033" not in result.stdout
    lines = {line.split()[0]: line for line in result.stdout.splitlines() if line}
    assert all(lines[builder.NAME].endswith("buildable") for builder in registry.own_builders())
    assert "$(touch hit)' holds no bin/nvcc" in lines["nvcc"] and str(cache) in lines["cache"]
    assert {"torch", "c++", "ninja", "cpu", "gpu"} <= lines.keys()
    assert list(tmp_path.iterdir()) == []


def test_the_report_survives_a_broken_torch_and_bad_switches(tmp_path):
    write(tmp_path / "torch.py", "raise OSError('libtorch.so is damaged')")
    broken = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{REPO}", "CXX": "'", "OPFORGE_CPU_ISA": "sse9"}
    result = opforge("report", "--json", **broken)
    document = json.loads(result.stdout)
    assert result.returncode == 0 and "libtorch.so is damaged" in document["machine"]["torch"]
    assert "sse9" in document["machine"]["cpu"] and "is not a program" in document["machine"]["c++"]
    assert all(op["state"] == "unavailable" and "damaged" in op["reason"] for op in document["ops"])
    assert opforge("report", "--check", "fused_adam", **broken).returncode == 1


def test_colour_appears_only_on_a_terminal(report, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for no_color in ("", "1"):
        monkeypatch.setenv("NO_COLOR", no_color)
        main(["report", "cpu_adam"])
        assert ("\033[" in capsys.readouterr().out) == (not no_color)


def test_check_passes_native_ops_and_fails_the_fallback(report, monkeypatch):
    code, ops = report("--check", "cpu_adam", "sparse_adam")
    assert code == 0 and all(op["check"]["detail"].startswith("equals its fallback") for op in ops.values())
    monkeypatch.setenv("CXX", "no-such-compiler")
    code, ops = report("--check", "cpu_lion")
    assert code == 1 and ops["cpu_lion"]["state"] == "fallback" and "Set CXX" in ops["cpu_lion"]["remedy"]


SMALLER_STEPS_ON_THE_FALLBACK = """
import os
from opforge.op_builder import OptimizerBuilder
from opforge.ops import FusedOptimizer
from opforge.rules import rule

class UnevenBuilder(OptimizerBuilder):
    NAME = "uneven"
    RULE = rule(lambda p, g, s, *, lr=0.1, scale=1.0: p - lr * scale * g)

class Uneven(FusedOptimizer):
    BUILDER = UnevenBuilder
    RULE = UnevenBuilder.RULE

    def hyperparameters(self, group):
        return {"scale": 0.9 if os.environ["OPFORGE_FALLBACK"] == "always" else 1.0}
"""


def test_check_catches_an_optimizer_that_differs_from_its_fallback(report, register):
    write(register(uneven="uneven:UnevenBuilder") / "uneven.py", SMALLER_STEPS_ON_THE_FALLBACK)
    code, ops = report("--check", "uneven")
    assert code == 1 and "not close" in ops["uneven"]["check"]["detail"]


def test_registered_builders_appear_everywhere_and_broken_ones_hide_nothing(report, register, capsys):
    register(
        right="some_plugin:RightBuilder",
        wrong="some_plugin:WrongBuilder",
        impostor="some_plugin:ImpostorBuilder",
        absent="no_such_module:Builder",
        odd="os:getcwd",
    )
    code, ops = report()
    assert code == 0 and ops["right"]["state"] == ops["cpu_adam"]["state"] == "buildable"
    for name, reason in (("absent", "no_such_module"), ("odd", "not an OpBuilder"), ("impostor", "takes the name")):
        assert ops[name]["state"] == "unavailable" and reason in ops[name]["reason"]
    assert main(["build", "right"]) == 0 and report("right")[1]["right"]["state"] == "cached"
    assert get_accelerator().create_op_builder("RightBuilder").load().answer() == 42
    assert (report("--check", "right")[0], report("--check", "wrong")[0]) == (0, 1)
    assert main(["build", "absent"]) == 1 and "no_such_module" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["some_plugin", "some_plugin.py", "{site}/some_plugin.py", "../site/some_plugin.py"])
def test_a_builder_in_the_users_own_file(place, report, register, tmp_path, monkeypatch, capsys):
    site = tmp_path / "site"
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.chdir("/" if "{" in place else site)
    place = place.format(site=site)
    code, ops = report("--check", f"{place}:RightBuilder", f"{place}:WrongBuilder")
    assert code == 1 and [op["check"]["passed"] for op in ops.values()] == [True, False]
    assert main(["build", f"{place}:RightBuilder"]) == 0
    for name, advice in ((f"{place}:Right", "Use RightBuilder or"), ("absent.py:B", "no file"), ("absent:B", "absent")):
        assert main(["report", name]) == 1 and advice in capsys.readouterr().err


def test_ops_are_found_by_the_names_that_people_type(report):
    classes = [getattr(optimizers, name) for name in optimizers.__all__]
    for optimizer in (cls for cls in classes if hasattr(cls, "BUILDER")):
        assert registry.find_builder(optimizer.__name__) is optimizer.BUILDER
    assert list(report("FusedAdam", "FUSED_ADAM", "adamw", "cpu-lion", "LAMB")[1]) == [
        "fused_adam",
        "cpu_lion",
        "fused_lamb",
    ]
    with pytest.raises(ValueError, match=r"Did you mean fused_adagrad\?"):
        registry.find_builder("Adagard")


@pytest.mark.parametrize("name", ["report", "build"])
def test_a_misspelt_build_switch_gets_its_near_match(name, report, register, capsys, monkeypatch):
    register(right="some_plugin:RightBuilder")
    monkeypatch.setenv("DS_BUILD_ADAM", "1")
    monkeypatch.setenv("DS_BUILD_RIGHT", "1")
    assert main([name, "right"]) == 0
    (notice,) = re.findall("DS_BUILD.*", capsys.readouterr().err)
    assert notice.startswith("DS_BUILD_ADAM ") and notice.endswith("Did you mean DS_BUILD_FUSED_ADAM?")


def test_the_report_says_cached_after_an_optimizer_ran_with_other_options(report, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    param = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizers.FusedLion([param], master_weights=True).step()
    assert [op["state"] for op in report("fused_lion", "cpu_lion", "fused_sgd")[1].values()] == [
        "cached",
        "cached",
        "buildable",
    ]
    monkeypatch.setenv("CXX", "env c++")
    assert report("fused_lion")[1]["fused_lion"]["state"] == "buildable"


def test_subpackages_are_imported_when_first_used():
    code = """
        import sys, opforge
        print(opforge.op_builder.OpBuilder.__name__, hasattr(opforge, "absent"), "torch" in sys.modules)
        print(opforge.ops.AdamW.__name__, opforge.accelerator.CPUAccelerator.NAME)
    """
    assert run(code).split() == ["OpBuilder", "False", "False", "AdamW", "cpu"]


def test_build_needs_no_torch_and_fills_a_cache_that_needs_no_compiler(tmp_path, cache):
    write(tmp_path / "hidden" / "torch.py", "raise ImportError")
    hidden = f"{tmp_path / 'hidden'}{os.pathsep}{REPO}"
    for outcome in ("built", "cached"):
        result = opforge("build", "cpu_lion", PYTHONPATH=hidden)
        assert result.returncode == 0 and re.findall(r"\[./2\] .*: (.*)", result.stdout) == [outcome] * 2
    trained = command(sys.executable, "-c", HIDE_ZIG + TRAIN_INSTALLED, "cpu", REPO, cwd=tmp_path, PATH="")
    assert trained.stdout == "cached cpu\n", trained.stderr


def test_build_for_every_cpu(register, cache):
    register(right="some_plugin:RightBuilder")
    assert main(["build", "--every-cpu", "right"]) == 0
    assert {entry.name.split("-")[2] for entry in cache.glob("right-*/")} >= set(cpu_isa.platform_isas())


def test_build_fails_with_the_reason(capsys, monkeypatch, cache):
    assert main(["build", "fused_adamm"]) == 1 and "no op builder 'fused_adamm'" in capsys.readouterr().err
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["build", "cpu_lion"]) == 1 and "is not a program" in capsys.readouterr().out
    cache.touch()
    assert main(["build", "cpu_lion"]) == 1 and "nothing would be kept" in capsys.readouterr().err


def test_clear_removes_only_our_entries_and_is_safe_beside_running_jobs(cache, source, compiler, tmp_path):
    loaded = builder_of(source).load()
    (finished,) = entries(cache)
    lookalike = f"theirs-{'0' * 24}"
    foreign = [write(cache / name, "mine") for name in ("notes.txt", f"{lookalike}/manifest.json", "data/build.log")]
    foreign.append(write(tmp_path / "outside" / "build.log", "mine"))
    (cache / f"link-{'0' * 24}").symlink_to(tmp_path / "outside")
    listing = opforge("cache", "list").stdout
    assert finished.name in listing and "1 entry" in listing

    source.write_text(answer_source(7))
    compiler.stall()
    job = start(PRINT_ANSWER)
    wait_until(lambda: len(compiler.pids) == 2)
    cleared = opforge("cache", "clear").stdout
    compiler.resume()
    assert "removed 1 entry" in cleared and "is being built" in cleared
    assert finish(job) == "7" and loaded.answer() == 42
    assert not finished.exists() and all(path.read_text() == "mine" for path in foreign)


def test_a_load_survives_a_clear_between_its_build_and_its_use(source, compiler, monkeypatch):
    real = backends.open_library

    def clear_first(binary):
        if len(compiler.pids) == 1:
            main(["cache", "clear"])
        return real(binary)

    monkeypatch.setattr(backends, "open_library", clear_first)
    assert builder_of(source).load().answer() == 42 and len(compiler.pids) == 2


def test_cache_commands_do_not_create_the_cache(cache, capsys):
    assert main(["cache", "list"]) == main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.count("0 entries") == 2 and not cache.exists()
