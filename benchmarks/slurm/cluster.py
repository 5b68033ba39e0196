"""A throw-away Slurm cluster, which nothing outside this process's namespaces can reach."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

MEMORY_MB = 8000
CONFIG = """
ClusterName=trial
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/{proctrack}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
DefMemPerCPU=100
MinJobAge=3600
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-{nodes}] NodeAddr=127.0.0.1 Port=[7001-{last_port}] CPUs=2 RealMemory={memory}
PartitionName=usual Nodes=ALL Default=YES GraceTime=90
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def enter_namespaces() -> None:
    """Start this program again with only a loopback network. All that it starts ends with it."""
    if os.getuid():
        sys.exit("Slurm's daemons need root, so run this with sudo.")
    if not os.environ.get("IN_SLURM_TRIAL"):
        spaces = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        reaper = ["bash", "-c", '"$@"; exit', "-"]  # Process 1 must collect the orphans.
        command = [*spaces, *reaper, sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {"IN_SLURM_TRIAL": "1"})


def run(*command: object, user: str | None = None) -> str:
    words = list(map(str, command))
    return subprocess.run(words, user=user, stdout=subprocess.PIPE, text=True, check=True).stdout


def wait_for(condition: Callable[[], object], seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.5)


@contextmanager
def cluster(folder: Path, nodes: int, proctrack: str) -> Iterator[None]:
    names = [f"node{number + 1}" for number in range(nodes)]
    (folder / "state").mkdir(parents=True)
    hosts = (f"127.0.0.{number} {name}\n" for number, name in enumerate(["localhost", *names], 1))
    (folder / "hosts").write_text("".join(hosts))
    (folder / "cgroup.conf").touch()
    values = {"nodes": nodes, "last_port": 7000 + nodes, "memory": MEMORY_MB}
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, proctrack=proctrack, **values))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    run("mount", "--bind", folder / "hosts", "/etc/hosts")
    run("hostname", "localhost")
    run("ip", "link", "set", "lo", "up")
    # Slurm resolves no name on a machine whose only address is 127.0.0.1.
    run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    run("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*command: str) -> None:
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        for name in names:
            start("slurmd", "-D", "-N", name)
        wait_for(lambda: run("sinfo", "--noheader", "--format=%t").split() == ["idle"], 60)
        yield
