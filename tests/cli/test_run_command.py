"""`opforge run`: what passes through to the program, and what is refused before it starts."""

import json
import os
import signal
import subprocess
import sys

import pytest

from opforge.cli import main
from opforge.launcher.settings import VARIABLE, Settings
from opforge.system import HERE

SHOW = "import json, sys; print(json.dumps([__name__, sys.argv, sys.path, 'torch' in sys.modules])); sys.exit(7)"
NOTHING = "no optimizer was replaced"


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def launch(*arguments, **options):
    return python("-m", "opforge", "run", *arguments, **options)


@pytest.mark.parametrize("program", [["my script.py"], ["-m", "my_module"]], ids=["script", "module"])
def test_a_program_sees_what_python_would_give_it(tmp_path, program):
    for name in ("my script.py", "my_module.py"):
        (tmp_path / name).write_text(SHOW)
    arguments = [*program, "--set", "a=b", "--offload", "-h", "--", "$HOME; 'é'", ""]
    plain, launched = python(*arguments, cwd=tmp_path), launch("--offload", *arguments, cwd=tmp_path)
    assert (launched.returncode, launched.stdout) == (7, plain.stdout)
    assert json.loads(launched.stdout)[0] == "__main__"
    assert launched.stderr.count(NOTHING) == 1 and "made no Hugging Face Trainer" in launched.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
@pytest.mark.parametrize("mode", [0o755, 0o644], ids=["executable", "plain"])
def test_a_shell_script_runs_with_the_usual_signals(tmp_path, mode):
    (script := tmp_path / "job.sh").write_text('#!/bin/sh\nyes "$1" | head -1\n')
    script.chmod(mode)
    launched = launch("job.sh", "a b", cwd=tmp_path)
    assert (launched.returncode, launched.stdout, launched.stderr) == (0, "a b\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
def test_a_signal_reaches_the_program(tmp_path):
    (tmp_path / "wait.py").write_text("import os, time; print(os.getpid(), flush=True); time.sleep(60)")
    command = [sys.executable, "-m", "opforge", "run", tmp_path / "wait.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_the_systems_sitecustomize_still_runs_and_nothing_is_left_behind(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    (tmp_path / "job.py").write_text(
        "import subprocess, sys, sitecustomize; print(sitecustomize.MARK)\n"
        "subprocess.run([sys.executable, '-c', 'from opforge.launcher import log; log.replaced(log.OPTIMIZER, 1)'])"
    )
    (temporary := tmp_path / "temporary").mkdir()
    folders = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    done = launch(tmp_path / "job.py", env=os.environ | {"PYTHONPATH": folders, "TMPDIR": str(temporary)})
    assert (done.stdout, done.stderr) == ("theirs\n", "opforge: 1\n")
    assert not list(temporary.iterdir())


@pytest.fixture
def started(monkeypatch):
    """Holds the command and the settings with which the program would have started."""
    found = []

    def become(command, environment):
        found[:] = command, Settings(**json.loads(environment[VARIABLE]))
        return 0

    monkeypatch.setattr(HERE, "become", become)
    return found


def test_options_as_people_type_them(started):
    texts = ["State-Dtype=INT8", " master_bits = 24 ", "betas=0.9,0.95", "amsgrad=true", "offload=NONE", "eps="]
    flags = [f"--set={text}" for text in texts]
    assert main(["run", "--optimizer", "adamw", *flags, "--offload=3", "--fuse-loss", "--", "-m", "x"]) == 0
    command, settings = started
    assert command == [sys.executable, "-m", "x"]
    assert (settings.gpu_blocks, settings.fuse_loss, settings.dropped) == (3, True, {"eps"})
    expected = {"state_dtype": "INT8", "master_bits": 24, "betas": (0.9, 0.95), "amsgrad": True, "offload": None}
    assert settings.options == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name the program"),
        (["-m"], "name the program"),
        (["no_such_thing"], "write -m no_such_thing"),
        (["--offload", "3", "job.py"], "--offload=3"),
        (["--offload=-1", "-m", "x"], "negative"),
        (["--set", "int8", "-m", "x"], "NAME=VALUE"),
        (["--set", "state_type=int8", "-m", "x"], "state_dtype"),
        (["--set", "master_bits=many", "-m", "x"], "master_bits must be an integer"),
        (["--set", "state_dtype=int7", "-m", "x"], "int7"),
        (["--set", "seed={[1]}", "-m", "x"], "seed must be"),
        (["--set", f"seed={'-' * 5000}1", "-m", "x"], "seed must be"),
        (["--set", f"grad_multiplier={'9' * 400}", "-m", "x"], "grad_multiplier must be a finite number"),
        (["--optimizer", "Shampoo", "-m", "x"], "AdamW"),
        (["--optimizer", "lion", "--set", "eps=1e-8", "-m", "x"], "--set eps"),
    ],
)
def test_a_mistake_is_refused_before_the_program_starts(started, capsys, arguments, message):
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err and not started
