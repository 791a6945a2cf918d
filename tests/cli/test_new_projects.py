"""`opforge new`, and `builder()` for kernels and rules."""

import json
import sys
import tomllib
import zipfile

import pytest
from support.build_harness import HIDE_ZIG, builder_of, command, write

from opforge.cli import main
from opforge.op_builder import FusedAdamBuilder, registry

PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
TRAIN = """
import torch, my_op
optimizer = my_op.MyOp([param := torch.zeros(3, dtype=torch.bfloat16, requires_grad=True)], lr=0.5, master_weights=True)
param.grad = torch.ones_like(param)
optimizer.step()
print(my_op.MyOpBuilder().status().state, optimizer.backends, param.tolist())
"""


@pytest.fixture(autouse=True)
def few_plugins(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


@pytest.mark.parametrize("kind", ["rule", "kernel", "extension"])
@pytest.mark.thorough_if(lambda kind: kind == "extension")
def test_a_new_project_passes_its_own_tests(tmp_path, kind):
    project = tmp_path / "a folder" / "my-op"
    assert main(["new", str(project), "--kind", kind]) == 0
    assert (project / ".gitignore").exists()
    assert tomllib.loads((project / "pyproject.toml").read_text())["project"]["name"] == "my-op"
    tested = command(*PYTEST, cwd=project, OPFORGE_FALLBACK="never")
    assert tested.returncode == 0 and " passed" in tested.stdout, tested.stdout + tested.stderr


@pytest.mark.parametrize("is_right", [True, False])
def test_the_report_checks_a_new_kernel(tmp_path, monkeypatch, capsys, is_right):
    name = "right_op" if is_right else "wrong_op"
    project = tmp_path / name
    assert main(["new", str(project), "--kind", "kernel"]) == 0
    for source in () if is_right else project.glob("*/kernels.c*"):
        source.write_text(source.read_text().replace("= 2 *", "= 3 *"))
    points = tomllib.loads((project / "pyproject.toml").read_text())["project"]["entry-points"]["opforge.builders"]
    installed = project / f"{name}-0.dist-info"
    write(installed / "METADATA", f"Name: {name}\n")
    write(installed / "entry_points.txt", "[opforge.builders]\n" + "\n".join(map(" = ".join, points.items())))
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(registry, "own_builders", list)
    capsys.readouterr()
    assert main(["report", "--check", "--json"]) == (0 if is_right else 1)
    checks = {op["name"]: op["check"] for op in json.loads(capsys.readouterr().out)["ops"]}
    assert checks[name]["detail"].startswith("equals its fallback" if is_right else "on cpu: Tensor-likes are not")
    assert list(checks) == [name]


@pytest.mark.thorough
def test_a_rules_wheel_runs_without_a_compiler(tmp_path, cache):
    project = tmp_path / "MyOp"
    assert main(["new", str(project)]) == 0
    words = (sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "-w", tmp_path, project)
    built = command(*words, OPFORGE_CACHE_DIR=tmp_path / "other")
    assert built.returncode == 0, built.stdout + built.stderr
    zipfile.ZipFile(*tmp_path.glob("*.whl")).extractall(tmp_path / "site")
    used = command(sys.executable, "-c", HIDE_ZIG + TRAIN, cwd=tmp_path / "site", PATH="", CUDA_VISIBLE_DEVICES="")
    assert used.stdout == "prebuilt {'cpu'} [-0.5, -0.5, -0.5]\n", used.stderr
    assert not cache.exists()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("9lives", "a letter first"),
        ("$(reboot)", "cannot name a package"),
        ("json", "is taken"),
        ("Fused-Adam", "is taken"),
        ("none", "is taken"),
        ("occupied", "exists already"),
    ],
)
def test_a_bad_name_writes_nothing(tmp_path, capsys, name, reason):
    (tmp_path / "occupied" / "mine").mkdir(parents=True)
    assert main(["new", str(tmp_path / name)]) != 0 and reason in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "occupied"]


def test_builder_says_why_it_cannot_package_an_op(source):
    with pytest.raises(TypeError, match="DS_BUILD_FUSED_ADAM=1"):
        FusedAdamBuilder().builder()
    with pytest.raises(TypeError, match="a module of your package"):
        builder_of(source, __module__="__main__").builder()
    with pytest.raises(ValueError, match="Move it into the package"):
        builder_of(source, __module__=__name__).builder()
