"""What the launch scripts do with signals. `python -m benchmarks.slurm` tries the real programs."""

import os
import runpy
import signal
import subprocess

import pytest
from support import ROOT

from glassloop.errors import UserError

PYTHON = """#!/bin/bash
case "$*" in
    *_launch*) printf 'model\nfloat32\ntrust\n\n' ;;
    *serve*) trap 'echo server ends >>events; exit' TERM HUP
        touch serving; while ((SECONDS < 60)); do sleep 0.05; done ;;
    *) [[ -e serving ]] ;;
esac
"""
TORCHRUN = """#!/bin/bash
trap 'echo told >>events; told=1' TERM HUP
sleep 0.2; echo "$*"
until [[ $told ]] || ((SECONDS > 60)); do sleep 0.05; done
echo saving
until [[ -e saved ]] || ((SECONDS > 60)); do sleep 0.05; done
sleep 0.1; echo saved >>events; exit 1
"""


def launch(folder, *before, servers):
    """With stand-ins that note the order of events. The save lasts until `saved` exists."""
    for name, text in (("python", PYTHON), ("torchrun", TORCHRUN)):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    own = {"PATH": f"{folder}:{os.defpath}", "SERVERS": servers, "SERVER_LOGS": str(folder)}
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    command = ["env", "--default-signal", *before, ROOT / "launch/node.sh", "grpo"]
    return subprocess.Popen(command, env=own, cwd=folder, **options)


def read_until(process, word):
    return next(line for line in process.stdout if word in line)


def test_servers_outlast_the_save_after_a_hang_up(tmp_path):
    with launch(tmp_path, servers="1") as process:
        arguments = read_until(process, "glassloop train")
        os.killpg(process.pid, signal.SIGHUP)
        read_until(process, "saving")
        os.killpg(process.pid, signal.SIGHUP)  # The shell sends one, and then the kernel.
        (tmp_path / "saved").touch()
    assert (tmp_path / "events").read_text().splitlines() == ["told", "saved", "server ends"]
    assert process.returncode == 1 and "--signals-to-handle" not in arguments


def test_under_nohup_torchrun_leaves_the_hang_up_ignored(tmp_path):
    with launch(tmp_path, "nohup", servers="0") as process:
        arguments = read_until(process, "glassloop train")
        process.kill()
    assert "--signals-to-handle SIGTERM,SIGINT,SIGQUIT " in arguments


def test_a_slurm_job_starts_from_a_named_checkpoint_until_it_has_its_own(tmp_path, monkeypatch):
    plan = runpy.run_path(ROOT / "launch/slurm_plan.py")["plan"]
    named = ["quickstart", f"run.dir={tmp_path}", "run.resume=other/step_000010"]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert plan(named) == (tmp_path, "other/step_000010")
    (tmp_path / "checkpoints/step_000012").mkdir(parents=True)
    assert plan(named) == plan(named[:2]) == (tmp_path, True)
    monkeypatch.delenv("SLURM_RESTART_COUNT")
    assert plan(named) == (tmp_path, True)
    own = f"{tmp_path}/checkpoints/step_000010"
    assert plan([*named, f"run.resume={own}"]) == (tmp_path, own)
    with pytest.raises(UserError, match=r"set run\.dir"):
        plan(["quickstart"])
