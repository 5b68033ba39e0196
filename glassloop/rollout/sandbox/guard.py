"""A child process that dies with its parent, even when the parent gets SIGKILL."""

import os
import signal
import subprocess
import threading
from contextlib import suppress
from typing import Any

# The guard reads the id of a process group, and waits for another line or for the end of its input,
# which comes when the parent dies. Then it kills the group and removes the folder in $1. A thread
# in the child could not do this, because code that is stuck in C never releases the GIL.
GUARD = (
    'read group; read _; kill -9 "-$group"; [ -z "$1" ] || { chmod -R u+rwx "$1"; rm -rf "$1"; }'
)


class GuardedProcess(subprocess.Popen[bytes]):
    """Popen's `options` must give it a process group of its own. `scratch` is removed after it."""

    def __init__(self, command: list[str], scratch: str = "", **options: Any) -> None:
        self._kill_lock = threading.Lock()
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD, "guard", scratch],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,  # so that Ctrl-C does not reach it
        )
        try:
            super().__init__(command, **options)
        except BaseException:
            self._guard.communicate()
            raise
        assert self._guard.stdin is not None
        os.write(self._guard.stdin.fileno(), b"%d\n" % self.pid)

    def kill(self) -> None:
        """Kill the whole group, and wait until the child has ended. Any thread may call this."""
        with self._kill_lock:
            if self._guard.returncode is None:  # only once: another group may get the id later
                with suppress(OSError):  # the guard does this too, unless a signal has ended it
                    os.killpg(self.pid, signal.SIGKILL)
                self._guard.communicate(b"\n")
        self.wait()
