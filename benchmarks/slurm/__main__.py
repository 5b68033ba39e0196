"""launch/slurm.sh on a throw-away Slurm cluster: sudo .venv/bin/python -m benchmarks.slurm

It needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The jobs train a tiny model
on two CPU ranks, as the user who called sudo. It fails unless each job ends as it should.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.kills import results
from benchmarks.slurm.cluster import MEMORY_MB, cluster, enter_namespaces, run, wait_for
from benchmarks.speed.workloads import MODELS, Workload, write_model, write_rows
from glassloop.console import library_output_to

STEPS = 60
# While the file `slow` exists, steps take long enough for Slurm's signals to come in mid-run.
REWARD = """
import pathlib, time, zlib

def reward(response, answer, row):
    time.sleep(0.5 * pathlib.Path(__file__).with_name("slow").exists())
    return zlib.crc32(response.encode()) / 2**32
"""
USER = os.environ.get("SUDO_USER")


class Job:
    def __init__(self, name: str, *settings: str, slow: bool = True, servers: int = 0) -> None:
        self.folder, self._output = scratch / name, scratch / f"{name}.out"
        (scratch / "slow").touch() if slow else self.hurry()
        own = [f"model.name={scratch}/model", f"data={{train: {scratch}/rows.jsonl, eval: null}}"]
        own += [f"reward={{name: '{scratch}/reward.py:reward', workers: 1}}"]
        own += ["rollout={prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 8}"]
        own += [f"train={{steps: {STEPS}, lr: 1e-3}}", f"run={{dir: {self.folder}, wandb: off}}"]
        own += ["metrics.report=false", *["rollout.engine=transformers"] * (not servers)]
        command = ["env", f"SERVERS={servers}", f"RANKS={2 // args.nodes}", "sbatch", "--parsable"]
        command += [f"--nodes={args.nodes}", "--time=60", f"--output={self._output}"]
        self.id = run(*command, "launch/slurm.sh", "grpo", *own, *settings, user=USER).strip()

    def __getitem__(self, field: str) -> str:
        return re.findall(rf"\b{field}=(\S+)", run("scontrol", "show", "job", self.id))[0]

    @property
    def output(self) -> str:
        return self._output.read_text() if self._output.exists() else ""

    def has_ended(self) -> bool:
        return self.id not in run("squeue", "--noheader", "--format=%i").split()

    def wait_for(self, text: str, times: int = 1) -> None:
        wait_for(lambda: self.output.count(text) >= times or self.has_ended())
        assert self.output.count(text) >= times, self.output

    def wait_for_a_step(self) -> None:
        self.wait_for(" reward ", self.output.count(" reward ") + 1)

    def run_out_of_time(self) -> None:
        """Slurm sends its warning within 30 s of this."""
        run("scontrol", "update", f"job={self.id}", "TimeLimit=6")

    def hurry(self) -> None:
        (scratch / "slow").unlink(missing_ok=True)

    def ends(self, state: str, restarts: int, saves: int, saying: str = "") -> None:
        wait_for(self.has_ended)
        found = self["JobState"], int(self["Restarts"]), self.output.count(" is saved.")
        assert found == (state, restarts, saves) and saying in self.output, (found, self.output)
        assert not (self.folder / "replaced").exists(), "A step was lost, and ran again."
        print(f"{self.folder.name}: {state} after {restarts} requeue(s), {saves} save(s) on a stop")

    def equals_the_plain_run(self) -> None:
        assert results(self.folder) == results(scratch / "plain")
        print("  Its metrics, trajectories and weights are bit for bit the plain run's.")


def plain() -> None:
    job = Job("plain", "train.save_every=40", slow=False)
    job.ends("COMPLETED", restarts=0, saves=0)
    assert f"mem={MEMORY_MB * args.nodes}M" in job["TRES"], job["TRES"]


def requeued() -> None:
    """By hand, for its time limit, by a pre-emption, and for its time limit again."""
    job = Job("requeued")
    urgent = ["sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true"]
    stops = [lambda: run("scontrol", "requeue", job.id, user=USER), job.run_out_of_time]
    for number, stop in enumerate([*stops, lambda: run(*urgent), job.run_out_of_time], 1):
        job.wait_for_a_step()
        stop()
        job.wait_for(" is saved.", number)
        wait_for(lambda: job["JobState"] != "RUNNING")
        run("scontrol", "update", f"job={job.id}", "TimeLimit=60")
    job.hurry()
    job.ends("COMPLETED", restarts=4, saves=4)
    job.equals_the_plain_run()


def cancelled() -> None:
    job = Job("cancelled")
    job.wait_for_a_step()
    run("scancel", job.id, user=USER)
    job.ends("CANCELLED", restarts=0, saves=1)


def branched() -> None:
    """It starts from another run's checkpoint, and after a requeue from its own."""
    job = Job("branched", f"run.resume={scratch}/plain/checkpoints/step_000040")
    job.wait_for("Going on after step 40")
    job.wait_for_a_step()
    run("scontrol", "requeue", job.id, user=USER)
    job.wait_for(" is saved.")
    job.hurry()
    job.ends("COMPLETED", restarts=1, saves=1)
    assert results(job.folder)["weights"] == results(scratch / "plain")["weights"]


def failing() -> None:
    job = Job("failing", "train.save_every=1")
    job.wait_for(" reward ", 2)
    run("scancel", "--signal=KILL", f"{job.id}.0", user=USER)
    job.ends("FAILED", restarts=0, saves=0)


def too_short() -> None:
    job = Job("too_short")
    job.wait_for("Writing to")
    run("scancel", "--batch", "--signal=USR1", job.id)
    job.ends("FAILED", restarts=0, saves=0, saying="it has saved no new step")


def no_folder() -> None:
    Job("no_folder", "run.dir=null").ends("FAILED", restarts=0, saves=0, saying="set run.dir")


def with_a_server() -> None:
    job = Job("with_a_server", servers=1)
    job.wait_for_a_step()
    job.run_out_of_time()
    job.wait_for("Requeueing")
    run("scontrol", "update", f"job={job.id}", "TimeLimit=60")
    job.hurry()
    job.ends("COMPLETED", restarts=1, saves=1)


TRIALS = [plain, requeued, cancelled, branched, failing, too_short, no_folder, with_a_server]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, choices=[1, 2], default=1)
    parser.add_argument("--proctrack", choices=["linuxproc", "cgroup"], default="linuxproc")
    parser.add_argument("--skip", nargs="+", default=[], choices=[t.__name__ for t in TRIALS])
    args = parser.parse_args()
    enter_namespaces()
    with tempfile.TemporaryDirectory() as name:
        scratch, shape = Path(name), MODELS["tiny"][0]
        with library_output_to(None):
            write_model(shape, scratch / "model", on_gpu=False)
        write_rows(Workload(2, 12), STEPS, shape.vocabulary, scratch / "rows.jsonl")
        (scratch / "reward.py").write_text(REWARD)
        run("chown", "--recursive", USER or "root", scratch)
        os.environ.update(HOME=name, SERVER_LOGS=f"{name}/servers", OMP_NUM_THREADS="1")
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        with cluster(scratch / "cluster", args.nodes, args.proctrack):
            for trial in TRIALS:
                if trial.__name__ not in args.skip:
                    trial()
