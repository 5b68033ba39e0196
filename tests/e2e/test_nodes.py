"""The launch scripts, on loopback: two nodes are two torchrun agents."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support import ROOT
from support.runs import (
    assert_same_run,
    command,
    read_samples,
    read_steps,
    saved_steps,
    set_trap,
    train,
    weights,
    write_task,
)
from support.servers import free_port

pytestmark = pytest.mark.slow

LAUNCH = ROOT / "launch"
MISMATCH = "train_inference_mismatch/train_rollout_logprob_abs_diff"
# Five prompts a step, and five held out, over two ranks. Row 11 is in step 3, on the second rank.
SETTINGS = ["data.shuffle=false", "run.resume=true"]


@pytest.fixture(scope="module")
def task(tmp_path_factory, models):
    own = write_task(tmp_path_factory.mktemp("task"))
    return [f"model.name={models('four_heads')}", *own, *SETTINGS]


@pytest.fixture(scope="module")
def alone(task, tmp_path_factory):
    return train(task, tmp_path_factory.mktemp("alone"))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run_all(scratch, *launches):
    """Each launch's status and output. No process of any of them may be left."""
    own = {k: v for k, v in os.environ.items() if not k.endswith(("RANK", "WORLD_SIZE"))}
    own |= {"GLOO_SOCKET_IFNAME": "lo", "PATH": f"{Path(sys.executable).parent}:{own['PATH']}"}
    own["TESTS_QUICK_EXIT"] = "1"  # See tests/startup.
    agents, seen, deadline = [], set(), time.monotonic() + 300
    for number, (arguments, variables) in enumerate(launches):
        (folder := scratch / f"node{number}").mkdir(exist_ok=True)
        with (folder / "output").open("w") as output:
            options = {"env": own | variables, "cwd": folder, "stderr": subprocess.STDOUT}
            agents.append(psutil.Popen(arguments, stdout=output, **options))
    try:
        while running := [agent for agent in agents if agent.poll() is None]:
            with suppress(psutil.NoSuchProcess):
                seen.update(child for agent in running for child in agent.children(recursive=True))
            assert time.monotonic() < deadline
            time.sleep(0.2)
        deadline = time.monotonic() + 1
        while any(map(is_alive, seen)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not list(filter(is_alive, seen))
    finally:
        for process in [*agents, *seen]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    outputs = [(scratch / f"node{n}" / "output").read_text() for n in range(len(agents))]
    return [agent.returncode for agent in agents], outputs


def on_two_nodes(scratch, arguments):
    shared = {"NODES": "2", "HEAD": "127.0.0.1", "PORT": str(free_port()), "RANKS": "1"}
    script = [LAUNCH / "nodes.sh", *arguments[1:]]
    return run_all(scratch, *((script, shared | {"NODE": node}) for node in "01"))


def assert_like(folder, alone):
    """Ranks sum in another order, so only the first samples are sure to be the same."""
    for step, kind in [(0, "eval_trajectories"), (1, "trajectories")]:
        ours, theirs = (read_samples(f, step, kind) for f in (folder, alone))
        assert [s["response_ids"] for s in ours] == [s["response_ids"] for s in theirs]
    ours, theirs = read_steps(folder), read_steps(alone)
    for key in ("optimization/grad_norm", "optimization/entropy", "reward/raw_reward"):
        assert ours[1][key] == pytest.approx(theirs[1][key], rel=1e-3)
    assert all(ours[step][MISMATCH] < 1e-4 for step in range(1, 5))
    assert (
        weights(folder / "model") - weights(folder / "checkpoints/step_000004")
    ).abs().max() == 0


def test_two_nodes_train_stop_die_and_resume(task, alone, tmp_path):
    statuses, outputs = on_two_nodes(tmp_path, command(task, tmp_path / "whole"))
    assert statuses == [0, 0], outputs
    assert_like(tmp_path / "whole", alone)

    arguments = command(task, tmp_path / "cut")
    set_trap(task, "Row 6", "os.kill(trainer, 15)")  # the second node alone is told to stop
    statuses, outputs = on_two_nodes(tmp_path, arguments)
    assert (
        all(statuses) and "Step 1 is saved" in outputs[0] and saved_steps(tmp_path / "cut") == [1]
    )

    set_trap(task, "Row 11", f"open('{tmp_path}/died', 'w').close(); os.kill(trainer, 9)")
    statuses, outputs = on_two_nodes(tmp_path, arguments)
    assert all(statuses) and "Another rank has failed" in outputs[0]
    assert time.time() - (tmp_path / "died").stat().st_mtime < 60

    assert on_two_nodes(tmp_path, arguments)[0] == [0, 0]
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


def test_a_rank_that_is_stuck_ends_when_its_peer_dies(tmp_path):
    """As in NCCL, whose collectives do not notice."""
    (tmp_path / "stuck.py").write_text(
        "import os, time\n"
        "from glassloop.distributed import join_cluster\n"
        "from glassloop.trainer.checkpoint import watchdog\n"
        "assert watchdog.GRACE_S < 300\n"
        "watchdog.GRACE_S = 1\n"
        "with watchdog.watching_peers(join_cluster()):\n"
        "    os.kill(os.getpid(), 9) if join_cluster().rank else time.sleep(600)\n"
    )
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    script = [sys.executable, tmp_path / "stuck.py"]
    statuses, outputs = run_all(tmp_path, *((script, shared | {"RANK": rank}) for rank in "01"))
    assert statuses == [2, -9] and "Another rank has failed" in outputs[0]


def test_nodes_without_a_shared_disk_are_told_so(task, tmp_path):
    statuses, outputs = on_two_nodes(tmp_path, command(task, "relative"))
    assert all(statuses) and all("a disk that all nodes share" in text for text in outputs)


def test_the_deepspeed_launcher(task, alone, tmp_path):
    launcher = ["deepspeed", "--num_accelerators=2", f"--master_port={free_port()}", "--module"]
    arguments = [*launcher, "glassloop", *command(task, tmp_path / "run")]
    statuses, outputs = run_all(tmp_path, (arguments, {"DS_ACCELERATOR": "cpu"}))
    assert statuses == [0] and "on 2 x cpu" in outputs[0], outputs
    assert_like(tmp_path / "run", alone)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [("2", ["train.zero_stage=3", "objective.kl_coef=1e-9"]), ("4", ["rollout.carry_over=true"])],
)
@pytest.mark.cpu_vllm
def test_one_engine_over_two_ranks(task, alone, tmp_path, ranks, settings):
    arguments = command(task, tmp_path / "run", "rollout.tensor_parallel=2", *settings)
    statuses, outputs = run_all(tmp_path, ([LAUNCH / "node.sh", *arguments[1:]], {"RANKS": ranks}))
    assert statuses == [0], outputs
    assert "tensor_parallel_size=2" in (tmp_path / "run/logs/rank0.log").read_text()
    if ranks == "2":
        assert_like(tmp_path / "run", alone)
    else:
        steps = read_steps(tmp_path / "run")
        fresh = "train_inference_mismatch/fresh_logprob_abs_diff"
        assert all(steps[step][fresh] < 1e-4 for step in range(1, 5))
        assert max(steps[step]["rollout/staleness/max"] for step in range(1, 5)) > 0


def test_a_wrong_network_interface_is_explained(tmp_path):
    code = "from glassloop.distributed import join_cluster; join_cluster()"
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["GLOO_SOCKET_IFNAME"] = "none0"
    launches = (([sys.executable, "-c", code], shared | {"RANK": rank}) for rank in "01")
    statuses, outputs = run_all(tmp_path, *launches)
    # Rank 0 hosts the store, so the other may only see it go.
    assert all(statuses) and "UserError: Rank 0 cannot connect" in outputs[0]
    assert "set GLOO_SOCKET_IFNAME" in outputs[0] and "It is now none0" in outputs[0]
