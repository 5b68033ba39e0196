import json
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.sandboxes import isolated

from glassloop.configs.schema import SandboxConfig
from glassloop.errors import UserError
from glassloop.rollout.sandbox import Sandbox, runner
from glassloop.rollout.sandbox.bubblewrap import SCRATCH_BYTES, Jail
from glassloop.rollout.sandbox.guard import GuardedProcess
from glassloop.rollout.sandbox.runner import SandboxError, share_of_cores


@pytest.fixture(params=["isolated", "unisolated"])
def make(request, monkeypatch):
    if request.param == "isolated":
        return isolated
    monkeypatch.setenv("PATH", "")
    return lambda **given: Sandbox(
        SandboxConfig(allow_unisolated=True, **{"timeout_s": 60} | given)
    )


def eventually(condition):
    for _ in range(1500):
        if condition():
            return True
        time.sleep(0.02)
    return False


def running(name):
    found = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stat = path.read_text()
            found += f"({name})" in stat and ") Z " not in stat
    return found


def sleepers(name):
    """Two processes of this name, which end by themselves should the sandbox fail to end them."""
    rename = f"ctypes.CDLL(None).prctl(15, b'{name}')"
    return f"import ctypes, os, time\n{rename}\nif not os.fork(): time.sleep(60); os._exit(0)\n"


@pytest.fixture(scope="module")
def sandbox():
    return isolated()


@given(text=st.text())
def test_any_input_arrives_whole(sandbox, text):
    run = sandbox.run("import sys; print(sys.stdin.buffer.read().hex())", text)
    assert (run.stdout, run.stderr, run.failure) == (text.encode().hex() + "\n", "", None)


def test_the_standard_library_is_there_and_nothing_else(sandbox):
    source = "import decimal, hashlib, zlib; print(hashlib.sha1(b'').hexdigest()[:8]); import numpy"
    run = sandbox.run(source)
    assert run.stdout == "da39a3ee\n"
    assert "No module named 'numpy'" in run.stderr


def test_a_listener_on_loopback_is_out_of_reach(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket; socket.create_connection({server.getsockname()}, 5)"
        assert "ConnectionRefusedError" in sandbox.run(source).stderr
        exec(source + ".close()")


def test_files_are_hidden_and_the_scratch_folder_is_new_each_time(sandbox, tmp_path):
    (secret := tmp_path / "secret").write_text("x")
    assert "FileNotFoundError" in sandbox.run(f"open({str(secret)!r})").stderr
    source = "import os; print(os.path.exists('note')); open('note', 'w').write('x')"
    assert [sandbox.run(source).stdout for _ in range(2)] == ["False\n"] * 2
    assert "Bad file descriptor" in sandbox.run("import os; os.write(0, b'x')").stderr
    flags = (
        "import os; print([os.statvfs(p).f_flag & os.ST_RDONLY for p in ('/', os.__file__, '.')])"
    )
    assert sandbox.run(flags).stdout == "[1, 1, 0]\n"


def test_the_scratch_folder_fills_up(sandbox):
    if "--size" not in sandbox.jail.command:
        pytest.skip("this bubblewrap cannot limit a folder's size")
    run = sandbox.run(f"for n in 'abc': open(n, 'wb').write(bytes({SCRATCH_BYTES // 2}))")
    assert "No space left" in run.stderr


def test_processes_are_bounded(sandbox):
    if not sandbox.jail.bound_processes:
        pytest.skip("processes cannot be bounded here")
    run = sandbox.run("import os\nfor n in range(40): os.fork() or os._exit(0); print(n)")
    assert "BlockingIOError" in run.stderr
    assert 20 < len(run.stdout.split()) < runner.MAX_PROCESSES


def test_no_environment_is_inherited(make, monkeypatch):
    monkeypatch.setenv("A_KEY", "x")
    assert make().run("import os; print(dict(os.environ))").stdout == "{}\n"


@pytest.mark.parametrize(
    ("settings", "source", "failure", "stderr"),
    [
        ({"timeout_s": 0.2}, "import time; time.sleep(30)", "ran for more than 0.2 s", ""),
        ({"timeout_s": 0.2}, "import os, time; os.closerange(1, 3); time.sleep(30)", "ran for", ""),
        ({"memory_mb": 64}, "bytearray(128 << 20)", "exited with code 1", "MemoryError"),
        ({"output_kb": 1}, "print('x' * 10**6)", "printed more than 1 KiB", ""),
        ({"output_kb": 1}, "import os; os.write(2, bytes(1025))", "printed more than 1 KiB", ""),
        ({}, "exit(3)", "exited with code 3", ""),
        ({}, "import os; os.abort()", "was killed (Aborted)", ""),
        ({}, "x = 0\n1 / x", "exited with code 1", "line 2: 1 / x\nZeroDivisionError"),
        ({}, "def f(:", "exited with code 1", "SyntaxError"),
    ],
)
def test_a_failure_is_named(make, settings, source, failure, stderr):
    run = make(**settings).run(source)
    assert run.failure.startswith(failure) and stderr in run.stderr
    assert run.timed_out == ("timeout_s" in settings)
    assert len(run.stdout + run.stderr) <= 1024


def test_nothing_is_left_after_a_run(make, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    name = uuid.uuid4().hex[:15]
    run = make().run(sleepers(name) + "os.mkdir('locked', 0); print('done')")
    assert (run.stdout, run.failure) == ("done\n", None)
    assert eventually(lambda: not running(name))
    assert not list(tmp_path.iterdir())


def test_nothing_is_left_when_the_parent_is_killed(make, tmp_path):
    settings, name = make().config.model_dump_json(), uuid.uuid4().hex[:15]
    parent = f"""
from glassloop.configs.schema import SandboxConfig
from glassloop.rollout.sandbox import Sandbox
Sandbox(SandboxConfig(**{json.loads(settings)})).run({sleepers(name) + "time.sleep(60)"!r})
"""
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", parent], env=environment) as process:
        started = eventually(lambda: running(name) == 2)
        process.kill()
    assert started
    assert eventually(lambda: not running(name) and not list(tmp_path.iterdir()))


@pytest.mark.parametrize("guard_is_dead", [False, True])
def test_several_threads_may_kill_a_group_even_after_its_guard_has_died(guard_is_dead):
    name = uuid.uuid4().hex[:15]
    command = [sys.executable, "-c", sleepers(name) + "time.sleep(60)"]
    process = GuardedProcess(command, process_group=0)
    assert eventually(lambda: running(name) == 2)
    if guard_is_dead:  # Slurm signals every process of a job
        os.kill(process._guard.pid, 9)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: process.kill(), range(8)))
    assert process.returncode == -9 and eventually(lambda: not running(name))


def test_a_command_that_cannot_start_leaves_no_scratch_folder(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with pytest.raises(FileNotFoundError):
        GuardedProcess([str(tmp_path / "absent")], str(scratch), process_group=0)
    assert not scratch.exists()


def test_threads_get_their_own_output_and_share_the_cores(sandbox, monkeypatch):
    watch, active, counts = runner._watch, set(), []

    def counted(*arguments):
        active.add(threading.get_ident())
        counts.append(len(active))
        run = watch(*arguments)
        active.remove(threading.get_ident())
        return run

    monkeypatch.setattr(runner, "_watch", counted)
    with ThreadPoolExecutor(16) as pool:
        runs = pool.map(lambda n: sandbox.run("print(int(input()) ** 2)", str(n)), range(32))
    assert [int(run.stdout) for run in runs] == [n * n for n in range(32)]
    assert max(counts) <= share_of_cores()


def test_a_sandbox_that_breaks_is_not_the_programs_fault():
    sandbox = isolated()
    sandbox.jail = Jail((*sandbox.jail.command, "--no-such-option"))
    with pytest.raises(SandboxError, match="no-such-option"):
        sandbox.run("print(1)")


def test_without_isolation_code_runs_only_by_name(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"not on the PATH.*install bubblewrap.*allow_unisolated"):
        Sandbox(SandboxConfig())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match="no namespaces"):
        Sandbox(SandboxConfig())
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert Sandbox(SandboxConfig(allow_unisolated=True)).run("print(1)").stdout == "1\n"
    assert caplog.text.count("WITHOUT isolation") == 1
