"""A signal ends every wait. test_resume.py has the grades, and the servers' tests their waits."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

import psutil
import pytest
from support.runs import command, saved_steps, set_trap, train, write_task

from glassloop import UserError, signals
from glassloop.metrics.sinks import wandb_sink
from glassloop.rollout.engines import transformers_engine
from glassloop.rollout.envs.calls import EnvRunner
from glassloop.rollout.envs.loops import DaemonThreads
from glassloop.trainer import validation
from glassloop.trainer.checkpoint.watchdog import watching_peers
from glassloop.trainer.model.policy import Policy

pytestmark = pytest.mark.slow

# Step n trains on the rows 2n - 2 and 2n - 1.
SETTINGS = [
    "rollout={engine: transformers, prompts_per_step: 2, samples_per_prompt: 2, max_turns: 1}",
    "data={shuffle: false, eval: null}",
    "metrics.report=false",
]
HANGING = """
import asyncio, os, signal, time

def hang(row):
    if row["answer"] == 2:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(30)
        open(__file__ + ".late", "w")

class Tool:
    def __init__(self, row): self.row = row
    def reset(self): pass
    def step(self, text): return hang(self.row) or ([], True, {})

class AsyncTool(Tool):
    async def step(self, text): return await asyncio.to_thread(super().step, text)

def agent(row, endpoint): hang(row)
"""


@pytest.fixture
def task(tmp_path, models):
    return [f"model.name={models()}", *write_task(tmp_path), *SETTINGS]


@pytest.mark.parametrize("hanging", ["env={}:Tool", "env={}:AsyncTool", "agent={}:agent"])
def test_a_tool_or_an_agent_is_not_awaited(task, tmp_path, monkeypatch, hanging):
    monkeypatch.setattr(EnvRunner.end_all, "__defaults__", (0.1,))
    (code := tmp_path / "hanging.py").write_text(HANGING)
    before = set(threading.enumerate())
    with pytest.raises(SystemExit, match="143"):
        train(task, tmp_path / "run", f"rollout.{hanging.format(code)}")
    assert saved_steps(tmp_path / "run") == [1] and not (tmp_path / "hanging.py.late").exists()
    assert all(thread.daemon for thread in set(threading.enumerate()) - before)


def test_a_run_that_has_used_up_its_threads_is_saved(task, tmp_path, monkeypatch):
    """From step 2 on, no thread starts while three episodes have one."""
    start = threading.Thread.start

    def start_or_refuse(thread):
        if sum(other.name.startswith("2-") for other in threading.enumerate()) == 3:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    with pytest.raises(UserError, match=r"(?s)max_concurrent_episodes.*Step 1 is saved"):
        train(task, tmp_path / "run", "rollout.env=calculator")


def test_calls_beyond_an_executors_threads_wait_for_one():
    executor, go = DaemonThreads(2), threading.Event()
    calls = [executor.submit(lambda: go.wait() and threading.current_thread()) for _ in range(9)]
    go.set()
    assert len({call.result() for call in calls}) <= 2
    assert isinstance(executor.submit(sys.exit).exception(), SystemExit)


def signal_at_first_call(monkeypatch, owner, name):
    """Return the list that counts the method's calls."""
    calls, usual = [], getattr(owner, name)

    def counted(*args, **options):
        if not calls and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            signal.raise_signal(signal.SIGTERM)
        calls.extend([name] * bool(signals.pending()))
        return usual(*args, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_transformers_does_not_finish_its_batch(task, tmp_path, monkeypatch):
    calls = signal_at_first_call(monkeypatch, transformers_engine._Chooser, "__call__")
    with pytest.raises(SystemExit, match="143"):
        train(task, tmp_path / "run")
    assert len(calls) == 1 and saved_steps(tmp_path / "run") == [0]


def test_a_local_teacher_does_not_finish_a_validation(task, models, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "PART", 0.001)
    calls = signal_at_first_call(monkeypatch, Policy, "forward")
    settings = f"teacher.model={models('teacher')}", f"data.eval={tmp_path}/held.jsonl"
    with pytest.raises(SystemExit, match="143"):
        train(task, tmp_path / "run", *settings)
    assert len(calls) == 1 and saved_steps(tmp_path / "run") == [0]


def test_a_wandb_that_hangs_is_not_awaited(monkeypatch, tmp_path):
    """Its service is ended, which ends the call. test_faults.py shows that with the real one."""
    monkeypatch.setattr(wandb_sink, "STOPPING_S", 0.1)
    monkeypatch.setattr(psutil.Process, "children", lambda _: [service])
    (tmp_path / "wandb-core").symlink_to(shutil.which("sleep"))
    service = psutil.Popen([tmp_path / "wandb-core", "20"])
    with signals.deferred(), wandb_sink._bounded(wandb_sink.ANSWER_S):
        signal.raise_signal(signal.SIGTERM)
        assert service.wait() == -signal.SIGKILL


def test_a_handler_that_outlasts_a_poll_does_not_make_it_wait_for_ever():
    runner, call = EnvRunner(None), Future()
    runner.start("episode", call)
    before = signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.2))
    (late := threading.Timer(5, call.set_result, [None])).start()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        assert runner.poll(0.1) == []
    finally:
        late.cancel()
        signal.signal(signal.SIGALRM, before)


def test_under_nohup_a_hang_up_is_still_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals.deferred():
            signal.raise_signal(signal.SIGHUP)
            assert not signals.pending()
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_signal_to_one_rank_reaches_all(cluster):
    with signals.deferred(), watching_peers(cluster):
        if cluster.rank == cluster.size - 1:
            signal.raise_signal(signal.SIGTERM)
        deadline = time.monotonic() + 30
        while not signals.pending() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert cluster.gather(signals.pending()) == [signal.SIGTERM] * cluster.size
    assert not signals.pending()


def test_a_run_whose_terminal_closes_is_saved(task, tmp_path):
    """The kernel sends the hang-up, and every later write to the terminal fails."""
    set_trap(task, "Row 4", "time.sleep(30)")
    ours, theirs = pty.openpty()
    launch = ["setsid", "--ctty", sys.executable, "-m", "glassloop"]
    process = subprocess.Popen(
        [*launch, *command(task, tmp_path / "run", "reward.timeout_s=60")],
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        env=os.environ | {"TERM": "xterm"},
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
    )
    while not (tmp_path / "reward.py.Row 4.sprung").exists():
        assert process.poll() is None, os.read(ours, 10_000)
        time.sleep(0.05)
    os.close(ours)
    os.close(theirs)
    assert process.wait(120) == 129 and saved_steps(tmp_path / "run") == [2]
