"""Whole runs that sample on real rollout servers."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from functools import cache

import httpx
import numpy as np
import psutil
import pytest
import torch
from support import ROOT
from support.chat_agents import BUSY
from support.runs import (
    command,
    read_rows,
    read_samples,
    read_steps,
    saved_steps,
    train,
    weights,
    write_task,
)
from support.servers import Served, free_port, own_environment
from support.tiny import open_model, plain_scores

import glassloop
from glassloop.rollout.servers import transfer
from glassloop.rollout.servers.requests import RequestQueue
from glassloop.rollout.servers.rollout import ServerRollout
from glassloop.scripts.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.cpu_vllm]

SMALL_CACHE = "--kv-cache-memory-bytes 67108864"
SYNC_GAP = "train_inference_mismatch/sync_logprob_abs_diff"
ROWS = [{"prompt": f"Row {i}", "answer": i} for i in range(200)]
# Responses are long and of all lengths, so that a sync finds some in the middle.
LONG = "rollout={max_new_tokens: 200, prompts_per_step: 3, samples_per_prompt: 3}"
SLOW_TOOL = """
import time

class Env:
    def __init__(self, row):
        self.delay = 1.5 if row["answer"] % 7 == 1 else 0.01

    def reset(self):
        return None

    def step(self, text):
        time.sleep(self.delay)
        return [{"role": "user", "content": "Again."}], False, {}
"""


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    logs, arguments = tmp_path_factory.mktemp("servers"), ["--rollout", f"--vllm={SMALL_CACHE}"]
    with ExitStack() as stack:
        both = [stack.enter_context(closing(Served(logs / n, models(), *arguments))) for n in "ab"]
        yield [server.wait() for server in both]


@pytest.fixture
def task(models, servers, tmp_path):
    own = [f"model.name={models()}", *write_task(tmp_path, ROWS), "data.shuffle=false"]
    return [*own, f"rollout.servers=[{servers[0].url},{servers[1].url}]", "metrics.report=false"]


@pytest.fixture
def after_sync(monkeypatch):
    """`after_sync[step]()` is called once that step's weights have been sent."""
    actions, update = {}, ServerRollout.update_weights

    def update_and_act(rollout, model, weights, version, clock):
        update(rollout, model, weights, version, clock)
        actions.pop(version, lambda: None)()

    monkeypatch.setattr(ServerRollout, "update_weights", update_and_act)
    return actions


def all_samples(folder, steps):
    return [s | {"step": step} for step in range(1, steps + 1) for s in read_samples(folder, step)]


def assert_each_token_is_its_versions(folder, start, steps, tolerance=1e-4):
    """Also that the next version's weights would not have passed. Returns the samples."""

    @cache
    def model(version):
        return open_model(folder / f"checkpoints/step_{version:06d}" if version else start)

    samples, worst_other = all_samples(folder, steps), 0
    with torch.no_grad():
        for sample in samples:
            ids, versions = sample["response_ids"], np.array(sample["policy_version"])
            own, sampled = np.array(sample["rollout_logprobs"]), np.array(sample["loss_mask"], bool)
            assert (np.diff(versions) >= 0).all() and versions.max() < sample["step"]
            for version in set(versions.tolist()):
                at = sampled & (versions == version)
                gaps = [
                    abs(plain_scores(model(v), sample["prompt_ids"], ids, 1.3)[0].numpy() - own)[at]
                    for v in (version, version + 1)
                ]
                assert gaps[0].max(initial=0) < tolerance
                worst_other = max(worst_other, gaps[1].max(initial=0))
    assert worst_other > 100 * tolerance
    return samples


def assert_each_step_and_row_once(folder, steps, groups):
    logged = [row["step"] for row in read_rows(folder) if "optimization/grad_norm" in row]
    assert logged == list(range(1, steps + 1))
    rows = Counter(s["instance_id"] for s in all_samples(folder, steps) if not s["repetition_id"])
    assert sorted(map(int, rows.elements())) == list(range(steps * groups))


def findings(folder):
    found = json.loads((folder / "findings.json").read_text())["findings"]
    return {(finding["rule"], finding["kind"]) for finding in found}


@pytest.mark.parametrize(
    "settings", [["train.zero_stage=1"], ["train.zero_stage=3", "model.lora_rank=4"]]
)
def test_each_token_has_the_log_prob_of_its_own_version(
    task, models, tmp_path, monkeypatch, settings
):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 50_000)
    run = train(task, tmp_path / "run", LONG, "train={steps: 6, save_every: 1}", *settings)
    if "model.lora_rank=4" in settings:  # Its checkpoints hold only the adapters.
        for checkpoint in (run / "checkpoints").iterdir():
            assert (
                main(["export", str(checkpoint), str(run / "merged/checkpoints" / checkpoint.name)])
                == 0
            )
        (run / "merged/trajectories").symlink_to(run / "trajectories")
    folder = run / "merged" if "model.lora_rank=4" in settings else run
    samples = assert_each_token_is_its_versions(folder, models(), 6)
    assert any(len(set(sample["policy_version"])) > 1 for sample in samples)
    assert_each_step_and_row_once(run, 6, 3)
    for step in range(1, 7):
        row = read_steps(run)[step]
        ages = np.concatenate([s["policy_version"] for s in samples if s["step"] == step])
        assert row["rollout/staleness/mean"] == pytest.approx(step - 1 - ages.mean())
        assert row.get(SYNC_GAP, 0 if step == 1 else 1) < 1e-4 and row["perf/live_servers"] == 2
        assert 0 <= row["perf/server_wait_frac"] <= 1 and 0 < row["perf/trainer_wait_frac"] < 1
    assert "mismatch" not in dict(findings(run))


def test_at_staleness_0_the_run_is_that_of_an_engine_in_the_process(task, tmp_path):
    stops = "rollout.stop=[e, ab]"
    served = train(task, tmp_path / "served", stops, "rollout.max_staleness=0")
    own = train(task, tmp_path / "own", stops, "rollout.servers=null")
    for ours, theirs in zip(all_samples(served, 4), all_samples(own, 4), strict=True):
        for name in ("instance_id", "response_ids", "policy_version", "finish_reason", "score"):
            assert ours[name] == theirs[name]
    torch.testing.assert_close(weights(served / "model"), weights(own / "model"), atol=1e-3, rtol=0)
    assert not any(read_steps(served)[step]["rollout/staleness/max"] for step in range(1, 5))
    # The run has let go of the servers, and validation alone does not take them.
    assert main(["eval", str(served), f"run.dir={tmp_path}/eval"]) == 0


def test_each_token_of_an_agents_segments_has_the_log_prob_of_its_own_version(
    task, models, tmp_path
):
    sizes = "rollout={prompts_per_step: 3, samples_per_prompt: 3, stop: [ab]}"
    run = train(task, tmp_path / "run", BUSY, sizes, "train.save_every=1")
    samples = assert_each_token_is_its_versions(run, models(), 4)
    assert Counter(s["segment"] for s in samples) == {0: 36, 1: 18, 2: 18, 3: 18}
    assert not any(s["error"] for s in samples + read_samples(run, 4, "eval_trajectories"))
    assert max(s["step"] - 1 - min(s["policy_version"]) for s in samples) > 0


@pytest.mark.parametrize("bound", [1, 3])
def test_slow_tools_make_no_token_too_old_and_lose_no_group(task, models, tmp_path, bound):
    (tmp_path / "env.py").write_text(SLOW_TOOL)
    settings = f"rollout={{env: '{tmp_path}/env.py:Env', max_turns: 2, max_staleness: {bound}}}"
    sizes = "rollout={prompts_per_step: 2, samples_per_prompt: 2, max_episode_tokens: 200}"
    run = train(
        task, tmp_path / "run", settings, sizes, "train={steps: 8, save_every: 1}", "data.eval=null"
    )
    samples = assert_each_token_is_its_versions(run, models(), 8)
    assert max(s["step"] - 1 - min(s["policy_version"]) for s in samples) == bound
    assert_each_step_and_row_once(run, 8, 2)
    if bound > 1:  # The groups that the checkpoint holds are too old for a lower bound.
        again = f"run.resume={run}/checkpoints/step_000003", "train.steps=6", "data.eval=null"
        lower = train(task, tmp_path / "lower", settings, sizes, *again, "rollout.max_staleness=2")
        assert max(read_steps(lower)[step]["rollout/staleness/max"] for step in (4, 5, 6)) <= 2
    order = [int(sample["instance_id"]) for sample in samples]
    assert order != sorted(order)  # Quick groups have overtaken slow ones.


def test_teachers_refills_and_off_policy_steps_work_with_servers(task, models, tmp_path):
    settings = [f"teacher.model={models('teacher')}", "rollout={max_refills: 1, max_staleness: 2}"]
    settings += ["objective={distill_weight: 1, on_policy_fraction: 0.6}", "train.steps=6"]
    steps = read_steps(train(task, tmp_path / "run", *settings, "rollout.max_new_tokens=3"))
    assert [bool(steps[n]["gkd/on_policy"]) for n in range(1, 7)] == [1, 1, 0, 1, 0, 1]
    assert max(steps[n]["rollout/staleness/max"] for n in (1, 2, 4, 6)) in (1, 2)
    assert all(steps[n][SYNC_GAP] < 1e-4 and steps[n]["gkd/loss"] > 0 for n in range(2, 7))


def test_a_broken_sync_is_not_taken_for_staleness(task, tmp_path, monkeypatch):
    """The servers are told each new version, but get the first weights again."""
    first, send = {}, transfer.Transfer.send

    def send_the_first(self, bucket):
        return send(self, {k: first.setdefault(k, v.clone()) for k, v in bucket.items()})

    settings = "train={steps: 8, lr: 1e-2}", "data.eval=null"
    found = dict(findings(train(task, tmp_path / "stale", *settings)))
    assert "staleness" in found and found.get("mismatch", "weights") == "weights"
    monkeypatch.setattr(transfer.Transfer, "send", send_the_first)
    found = findings(train(task, tmp_path / "broken", *settings))
    assert ("mismatch", "stale") in found and "staleness" not in dict(found)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.name={teacher}", "holds another model"),
        ("model.name={untied}", "It has the same shape, but other weights"),
        ("model.dtype=bfloat16", "--dtype bfloat16"),
        ("rollout.servers=[{first},http://127.0.0.1:{closed}]", "does not answer"),
        ("rollout.servers={first}/elsewhere", "is not a rollout server"),
    ],
)
def test_an_unsuitable_server_is_refused(task, models, servers, tmp_path, capfd, setting, message):
    names = {kind: models(kind) for kind in ("teacher", "untied")}
    setting = setting.format(**names, first=servers[0].url, closed=free_port())
    assert main(command(task, tmp_path / "run", setting)) == 2
    assert message in capfd.readouterr().err and not (tmp_path / "run/metrics.jsonl").exists()


def test_a_transfer_that_leaves_out_a_tensor_is_refused(task, servers, tmp_path, monkeypatch):
    send = transfer.Transfer.send

    def send_less_to_one(self, bucket):
        return send(self, dict(list(bucket.items())[self.server.url == servers[1].url :]))

    monkeypatch.setattr(transfer.Transfer, "send", send_less_to_one)
    with pytest.raises(glassloop.UserError, match=f"weights. {servers[1].url}: .*tensors stale"):
        train(task, tmp_path / "run")


def test_a_server_listens_on_loopback_and_serves_one_run(task, servers, tmp_path, after_sync):
    def try_another_run():
        with pytest.raises(glassloop.UserError, match=f"serves another run, .*{tmp_path}/first"):
            train(task, tmp_path / "second")
        stranger = {"X-Glassloop-Run": "other"}
        for path in ("/pause", "/inference/v1/generate", "/glassloop/claim"):
            answer = httpx.post(servers[0].url + path, json={"holder": "b"}, headers=stranger)
            assert answer.status_code == 409
        top = psutil.Process(servers[0].process.pid)
        sockets = [c for p in (top, *top.children(True)) for c in p.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}

    after_sync[1] = try_another_run
    assert_each_step_and_row_once(train(task, tmp_path / "first", "train.steps=2"), 2, 5)
    assert not after_sync


def test_a_trainer_that_is_killed_resumes_on_the_same_servers(task, models, tmp_path):
    """It dies in the middle of a transfer, which leaves the servers paused and half updated."""
    settings = LONG, "train={steps: 5, save_every: 1}", "run.resume=true"
    dies = (
        "import os, sys; from glassloop.rollout.servers.links import Link; send = Link.send\n"
        f"saved = lambda: os.path.exists('{tmp_path}/run/checkpoints/step_000002')\n"
        "die = lambda link, tensors: (send(link, tensors[:3]), os.kill(os.getpid(), 9))\n"
        "Link.send = lambda *given: (die if saved() else send)(*given)\n"
        "from glassloop.scripts.cli import main; main(sys.argv[1:])"
    )
    arguments = [sys.executable, "-c", dies, *command(task, tmp_path / "run", *settings)]
    assert subprocess.run(arguments, env=own_environment(), timeout=300).returncode == -9
    assert saved_steps(tmp_path / "run") == [1, 2]
    run = train(task, tmp_path / "run", *settings)
    assert_each_token_is_its_versions(run, models(), 5)
    assert_each_step_and_row_once(run, 5, 3)


@pytest.mark.parametrize("method", ["start", "finish", "_complete"])
def test_a_signal_ends_the_wait_for_servers_that_hang(
    task, servers, tmp_path, after_sync, monkeypatch, method
):
    """They hang in step 2: before its weights are sent, after that, or as it begins to sample."""
    owner = RequestQueue if method == "_complete" else transfer.Transfer
    usual = getattr(owner, method)
    stop = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM])
    wake = threading.Timer(30, lambda: [server.signal(signal.SIGCONT) for server in servers])

    def hang(*args, **options):
        if not wake.ident:
            for server in servers:
                server.signal(signal.SIGSTOP)
            stop.start()
            wake.start()
        return usual(*args, **options)

    after_sync[1] = lambda: monkeypatch.setattr(owner, method, hang)
    try:
        with pytest.raises(SystemExit, match="143"):
            train(task, tmp_path / "run", "rollout.max_staleness=0", "data.eval=null")
        assert wake.is_alive()
    finally:
        wake.cancel()
        wake.function()
    assert saved_steps(tmp_path / "run") == [1 if method == "_complete" else 2]
    monkeypatch.setattr(owner, method, usual)
    run = train(task, tmp_path / "run", "run.resume=true", "data.eval=null")
    assert read_steps(run)[4]["perf/live_servers"] == 2 and read_steps(run)[4][SYNC_GAP] < 1e-4


def test_servers_hang_die_and_come_back(task, models, servers, tmp_path, after_sync, capfd):
    one, other = servers

    def restart():
        one.start()
        one.wait()
        time.sleep(1.5)  # The run asks each second whether it is back.

    after_sync[1] = one.close
    after_sync[3] = restart
    after_sync[5] = lambda: other.signal(signal.SIGSTOP)
    after_sync[7] = lambda: (one.signal(signal.SIGSTOP), time.sleep(5))
    settings = LONG, "train={steps: 10, save_every: 1}", "rollout.server_timeout_s=3"
    try:
        with pytest.raises(glassloop.UserError, match=r"(?s)No rollout server is left.*Step 7 is"):
            train(task, tmp_path / "run", *settings)
        out = capfd.readouterr().out
        assert out.count("Lost the rollout server") == 3 and f"{one.url} is back" in out
        one.signal(signal.SIGCONT)
        run = train(task, tmp_path / "run", *settings, "run.resume=true")
    finally:
        for server in servers:
            server.signal(signal.SIGCONT)
    live = [read_steps(run)[step]["perf/live_servers"] for step in range(1, 11)]
    assert live == [2, 1, 1, 1, 2, 1, 1, 1, 1, 1]
    assert_each_token_is_its_versions(run, models(), 10)
    assert_each_step_and_row_once(run, 10, 3)


def test_the_launch_script_runs_two_ranks_and_stops_its_server(models, tmp_path):
    task = [f"model.name={models()}", *write_task(tmp_path, ROWS), "data.shuffle=false", LONG]
    task += ["train={steps: 5, save_every: 1, zero_stage: 3}", "metrics.report=false"]
    variables = {"SERVERS": "1", "RANKS": "2", "SERVER_PORT": str(port := free_port())}
    variables |= {"SERVER_ARGS": SMALL_CACHE, "SERVER_LOGS": str(tmp_path / "logs")}
    environment = own_environment(**variables, GLOO_SOCKET_IFNAME="lo")
    environment["PATH"] = f"{sys.prefix}/bin:{environment['PATH']}"
    script = [ROOT / "launch/node.sh", *command(task, tmp_path / "run")[1:]]
    done = subprocess.run(script, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "on 2 x cpu" in done.stdout, done.stdout + done.stderr
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://127.0.0.1:{port}/health")
    samples = assert_each_token_is_its_versions(tmp_path / "run", models(), 5)
    assert any(len(set(sample["policy_version"])) > 1 for sample in samples)
    assert_each_step_and_row_once(tmp_path / "run", 5, 3)
