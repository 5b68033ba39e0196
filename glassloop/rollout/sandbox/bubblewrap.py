"""Builds bubblewrap's command line. A program sees only the interpreter and a scratch folder."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# This is the interpreter behind any virtual environment, so the environment need not be mounted.
PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
STANDARD_LIBRARY = Path(os.__file__).parent.resolve()
SCRATCH_BYTES = 64 << 20


@dataclass(frozen=True)
class Jail:
    command: tuple[str, ...] = ()  # goes before the interpreter; if empty, there is no isolation
    switch_user: bool = False
    bound_processes: bool = False


def jails(bwrap: str) -> Iterator[Jail]:
    """The ways to start bubblewrap, strictest first. Which of them work depends on the machine."""
    common = [bwrap, "--die-with-parent", "--cap-drop", "ALL"]
    common += [f"--unshare-{space}" for space in ("ipc", "pid", "net", "uts", "cgroup-try")]
    # The scratch folder comes first, or it would hide an interpreter that lies under /tmp.
    files = ["--tmpfs", "/tmp", *_mounts(), "--chdir", "/tmp", "--remount-ro", "/"]
    root = os.getuid() == 0
    # Before Linux 5.14 the process limit counts all that the user runs, in any namespace.
    counted_apart = [int(n) for n in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]
    for size in (["--size", str(SCRATCH_BYTES)], []):  # older bubblewraps have no --size
        if root:  # root is exempt from the process limit, so the program runs as another user
            rights = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--perms", "1777"]
            yield Jail((*common, *rights, *size, *files), switch_user=True, bound_processes=True)
        command = (*common, "--unshare-user", *size, *files)
        yield Jail(command, bound_processes=counted_apart and not root)


def _mounts() -> list[str]:
    libraries = _shared_libraries()
    shown = [PYTHON, str(STANDARD_LIBRARY), *libraries]
    devices = ["/dev/null", "/dev/urandom"]
    # Make the parent folders explicitly: those that bubblewrap adds are closed to other users.
    folders = sorted({os.path.dirname(path) for path in shown + devices})
    words = [word for folder in folders for word in ("--dir", folder)]
    words += [word for path in shown for word in ("--ro-bind", path, path)]
    words += [word for path in devices for word in ("--dev-bind", path, path)]
    for packages in map(str, STANDARD_LIBRARY.glob("*-packages")):
        words += ["--tmpfs", packages, "--remount-ro", packages]
    # The loader has neither its cache in /etc nor a real /proc to find the libraries with.
    search_path = ":".join(dict.fromkeys(map(os.path.dirname, libraries)))
    words += ["--setenv", "LD_LIBRARY_PATH", search_path, "--dir", "/proc/self"]
    words += ["--symlink", "/tmp/.stdin", "/dev/stdin"]  # the `code` reward puts each input there
    return [*words, "--symlink", PYTHON, "/proc/self/exe"]


def _shared_libraries() -> list[str]:
    """Ask the loader, as ldd does, which libraries the interpreter and its C modules link to."""
    folder = STANDARD_LIBRARY / "lib-dynload"
    modules = [f"./{path.name}" for path in folder.glob("*.so") if "tkinter" not in path.name]
    environment = {
        "LD_TRACE_LOADED_OBJECTS": "1",
        "LD_PRELOAD": " ".join([*modules, "libgcc_s.so.1"]),  # glibc opens the last to end a thread
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
    }
    listing = subprocess.run(
        [PYTHON, "-V"], env=environment, cwd=folder if modules else "/", capture_output=True
    )
    paths = re.findall(r"(?:^\t|=> )(/.*) \(0x", os.fsdecode(listing.stdout), re.M)
    return list(dict.fromkeys(map(os.path.normpath, paths)))
