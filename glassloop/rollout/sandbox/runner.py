"""Runs one program: starts it, reads its output under the limits, and cleans up after it."""

import logging
import math
import os
import secrets
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO

from glassloop.configs.schema import SandboxConfig
from glassloop.errors import UserError
from glassloop.rollout.sandbox.bubblewrap import PYTHON, SCRATCH_BYTES, Jail, jails
from glassloop.rollout.sandbox.guard import GuardedProcess

BOOTSTRAP = Path(__file__).with_name("bootstrap.py").read_text()
START_LIMIT_S = 20
MAX_PROCESSES = 32
# User ids that no login account has. Each run takes one, so that runs share no process limit.
SPARE_USERS = range(61184, 65520)


def share_of_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")  # DeepSpeed's name
    return max(1, cores // int(ranks or 1))


_slots = threading.Semaphore(share_of_cores())
_warn_once = cache(logging.getLogger(__name__).warning)


class SandboxError(Exception):
    """The sandbox itself failed, which says nothing about the program."""


@dataclass(frozen=True)
class ProgramResult:
    stdout: str
    stderr: str
    failure: str | None  # completes "The program ..."; None if it exited with code 0
    timed_out: bool


class Sandbox:
    """It is thread-safe. A copy that is pickled for another process skips the start-up check."""

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config
        reason = "bwrap is not on the PATH"
        bwrap = shutil.which("bwrap")
        for jail in jails(os.path.abspath(bwrap)) if bwrap else ():
            self.jail = jail
            try:
                probe = self._run("import math; print(math.isqrt(49))", "", START_LIMIT_S)
                if probe.stdout == "7\n":
                    return
                reason = probe.stderr.strip() or f"a trial program {probe.failure}"
            except SandboxError as error:
                reason = str(error)
        problem = f"Model-written code needs bubblewrap, which does not work here ({reason})."
        if not config.allow_unisolated:
            raise UserError(
                f"{problem} Install it (apt-get install bubblewrap) and allow it user namespaces, "
                "as docs/sandbox.md describes for Ubuntu 24.04 and Docker. Or set "
                "sandbox.allow_unisolated=true (for `grade`, --allow-unisolated) to run that code "
                "with access to your files and network."
            )
        _warn_once(f"{problem} As sandbox.allow_unisolated is set, it runs WITHOUT isolation.")
        self.jail = Jail()

    def run(
        self, source: str, stdin: str = "", *, echo: bool = False, spare_bytes: int = 0
    ) -> ProgramResult:
        """`echo` prints a last expression's value, and `spare_bytes` raises the output limit."""
        return self._run(source, stdin, self.config.timeout_s, echo, spare_bytes)

    def _run(
        self, source: str, stdin: str, seconds: float, echo: bool = False, spare_bytes: int = 0
    ) -> ProgramResult:
        try:
            with _slots, ExitStack() as stack:
                program, given = (stack.enter_context(_unnamed_file(t)) for t in (source, stdin))
                scratch = "" if self.jail.command else tempfile.mkdtemp(prefix="glassloop-")
                process = GuardedProcess(
                    self._command(program.fileno(), echo, seconds),
                    scratch,
                    stdin=given,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[program.fileno()],
                    cwd=scratch or "/",
                    # Sets keep their order from run to run, and threads reserve no address space.
                    env={"PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1"},
                    start_new_session=True,
                )
                stack.enter_context(process)
                stack.callback(process.kill)
                return _watch(process, seconds, (self.config.output_kb << 10) + spare_bytes)
        except OSError as error:
            raise SandboxError(f"the sandbox could not start: {error}") from None

    def _command(self, program: int, echo: bool, seconds: float) -> list[str]:
        limits = {"AS": self.config.memory_mb << 20, "FSIZE": SCRATCH_BYTES, "NOFILE": 256}
        # The limit on CPU time is a last resort, for a child that escapes an unisolated run.
        limits |= {"CORE": 0, "CPU": math.ceil(min(seconds, 1e6) + 5) * (os.cpu_count() or 1)}
        if self.jail.bound_processes:
            limits["NPROC"] = MAX_PROCESSES
        user = secrets.choice(SPARE_USERS) if self.jail.switch_user else 0
        python = [PYTHON, "-SPB", "-Xutf8", "-Xint_max_str_digits=0", "-c", BOOTSTRAP]
        arguments = [program, int(echo), user, *(f"{name}={n}" for name, n in limits.items())]
        return [*self.jail.command, *python, *map(str, arguments)]


def _unnamed_file(text: str) -> IO[bytes]:
    """A read-only file that holds the text, so that the program cannot fill the disk through it."""
    with tempfile.TemporaryFile() as file:
        file.write(text.encode(errors="backslashreplace"))
        file.seek(0)
        return open(f"/dev/fd/{file.fileno()}", "rb")


def _watch(process: GuardedProcess, seconds: float, max_bytes: int) -> ProgramResult:
    """Read until the program ends or breaks a limit. The bootstrap's NUL byte starts the clock."""
    out, err = bytearray(), bytearray()
    deadline, failure, timed_out = time.monotonic() + START_LIMIT_S, None, False
    with selectors.DefaultSelector() as selector:
        for pipe, received in ((process.stdout, out), (process.stderr, err)):
            assert pipe is not None
            selector.register(pipe, selectors.EVENT_READ, received)
        while not failure:
            ended, late = process.poll() is not None, time.monotonic() > deadline
            ready = selector.select(0 if ended or late else 0.05 if selector.get_map() else 0.001)
            for key, _ in ready:
                if not (chunk := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fileobj)
                elif key.data is out and not out:
                    deadline, late = time.monotonic() + seconds, False
                key.data.extend(chunk)
            if len(out) - 1 + len(err) > max_bytes:
                failure = f"printed more than {max_bytes >> 10} KiB"
            elif ended and not ready:
                break
            elif late and not ended:
                failure, timed_out = f"ran for more than {seconds:g} s", True
    stdout = out[1 : max_bytes + 1]
    stderr = err[: max_bytes - len(stdout)].decode(errors="replace")
    if not out.startswith(b"\0"):
        raise SandboxError(f"the sandbox could not start: {stderr.strip()[-300:] or 'no message'}")
    failure = failure or _exit_failure(process.returncode)
    return ProgramResult(stdout.decode(errors="replace"), stderr, failure, timed_out)


def _exit_failure(code: int) -> str | None:
    number = -code if code < 0 else code - 128  # bubblewrap reports a signal as a shell does
    if 0 < number < 32:
        return f"was killed ({signal.strsignal(number)})"
    return f"exited with code {code}" if code else None
