"""A real vLLM server on loopback as the teacher."""

import json
import os
import signal
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import pytest
import torch
from support.chat_agents import BUSY
from support.plain import gaps
from support.runs import (
    read_rows,
    read_samples,
    read_steps,
    run_a_step,
    saved_steps,
    torchrun,
    train,
    untimed,
    weights,
    write_task,
)
from support.servers import Served, free_port
from support.tiny import make_groups, open_model, plain_logprobs
from support.updates import ADVANTAGES, Student, assert_plain_gradient, start

import glassloop
from glassloop.configs.loader import RECIPES
from glassloop.configs.schema import TeacherConfig
from glassloop.rollout.engines.scores import SCORES_PATH
from glassloop.rollout.engines.vllm_client import VllmClient
from glassloop.rollout.engines.vllm_engine import VllmEngine
from glassloop.rollout.rewards.grader import Grader
from glassloop.scripts.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.cpu_vllm]

KEY = "key-that-must-stay-private"
DISTIL = "objective={policy_weight: 0, distill_weight: 1, top_k: 8, top_k_tail: true}"


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    arguments = "--top-k=20", "--vllm=--max-model-len 400 --kv-cache-memory-bytes 67108864"
    with closing(Served(log, models("teacher"), *arguments, VLLM_API_KEY=KEY)) as served:
        yield served.wait().url


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.fixture
def gate(server):
    """A relay to the server. `fault(n)` says how its n-th request for scores goes wrong, if so."""

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = None
            if body and len(json.loads(body).get("prompt", [[]])[0]) > 2:
                relay.seen.append(body)
                fault = relay.fault(len(relay.seen))
            if fault == "hang":
                time.sleep(3)
            if fault in ("drop", "hang"):
                return
            headers = {name: self.headers[name] for name in ("Authorization", "Content-Type")}
            headers = {name: value for name, value in headers.items() if value}
            answer = client.request(self.command, server + self.path, content=body, headers=headers)
            content = {503: KEY.encode(), "torn": answer.content[:50]}.get(fault, answer.content)
            self.send_response(503 if fault == 503 else answer.status_code)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    # One client loads the certificates once. It keeps no connection that the server could close.
    client = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0))
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.seen, relay.fault = [], lambda _: None
        relay.url = f"http://127.0.0.1:{relay.server_port}"
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture(scope="module")
def task(models, tmp_path_factory):
    own = write_task(tmp_path_factory.mktemp("task"))
    return (f"model.name={models()}", *own, DISTIL, "train.steps=2")


@pytest.fixture(scope="module")
def calm(task, server, tmp_path_factory):
    """A run whose server never fails."""
    settings = f"teacher.url={server}", "rollout.engine=transformers"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", KEY)
        return train(task, tmp_path_factory.mktemp("calm"), *settings)


@pytest.mark.parametrize(
    "objective", ["{beta: 0}", "{beta: 0.1, top_k_tail: false}", "{beta: 1, top_k: 20}"]
)
def test_the_gradient_matches_float64(cluster, models, server, objective):
    settings = DISTIL, f"objective={objective}", f"teacher.model={models('teacher')}"
    _, plain = start(cluster, models(), *settings, "train.micro_batch_tokens=30")
    config = plain.config.model_copy(deep=True)
    config.teacher.url = server + "/v1/"
    policy = Student(config, cluster)
    with policy.clients:
        assert_plain_gradient(policy, plain, make_groups(ADVANTAGES))


def test_arrays_and_any_servers_json_give_the_same_scores(server, models):
    samples = [(list(range(5, 45)), 30), ([7, 9], 1)]
    with closing(VllmClient(TeacherConfig(url=server, model=str(models("teacher"))))) as client:
        from_json = client.score(samples, 20)()
        client.look_for_arrays()
        assert client.sends_arrays
        for ours, theirs in zip(client.score(samples, 20)(), from_json, strict=True):
            for pair in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(*pair, atol=1e-5)
    assert httpx.post(server + SCORES_PATH, json={}).status_code == 401
    with closing(VllmClient(TeacherConfig(url=server, model="an adapter"))) as client:
        client.look_for_arrays()
        assert not client.sends_arrays


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_served_and_a_local_teacher_agree(task, models, server, tmp_path, engine, stage):
    settings = f"rollout.engine={engine}", f"train.zero_stage={stage}", "metrics.overlap_k=20"
    served = train(task, tmp_path / "served", *settings, f"teacher.url={server}")
    local = train(task, tmp_path / "local", *settings, f"teacher.model={models('teacher')}")
    same = ("teacher_student_gap", "topk_overlap", "teacher_topk_mass", "loss", "student_entropy")
    for step in (0, 1, 2):
        one, other = (read_steps(folder)[step] for folder in (served, local))
        keys = [key for key in other if "gkd/" in key and key.endswith(same)]
        assert len(keys) > 20
        assert {k: one[k] for k in keys} == pytest.approx({k: other[k] for k in keys}, abs=1e-4)
    assert 0 < one["gkd/forward_kl"] < other["gkd/forward_kl"]

    student, teacher, outside = open_model(models()), open_model(models("teacher")), 0
    for s in read_samples(served, 1)[:6]:
        sides = [
            plain_logprobs(m, s["prompt_ids"], s["response_ids"]).exp() for m in (student, teacher)
        ]
        for i, token in enumerate(s["response_ids"]):
            expected = gaps(sides[0][i].detach(), sides[1][i].detach(), token, 20)
            for name in ("teacher_logprobs", "teacher_gap", "topk_overlap"):
                assert s[name][i] == pytest.approx(float(expected[name]), abs=1e-4)
            outside += token not in sides[1][i].topk(20).indices
    assert outside > 20


def test_it_scores_each_segment_of_an_agent_in_its_own_context(task, models, server, tmp_path):
    settings = "rollout={engine: transformers, samples_per_prompt: 2}", "train.steps=1"
    run = train(task, tmp_path / "run", BUSY, *settings, f"teacher.url={server}")
    samples, teacher = read_samples(run, 1), open_model(models("teacher"))
    samples += read_samples(run, 1, "eval_trajectories")
    assert {s["segment"] for s in samples} == {0, 1, 2, 3}
    for s in samples:
        ids = s["response_ids"]
        plain = plain_logprobs(teacher, s["prompt_ids"], ids)[range(len(ids)), ids]
        assert s["teacher_logprobs"] == pytest.approx(plain.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("objective.top_k=21", "--top-k 21"),
        ("metrics.overlap_k=50", "Lower objective.top_k and metrics.overlap_k"),
        ("objective.temperature=2", "Set objective.temperature=1"),
        ("objective.top_k=null", "Set objective.top_k=20"),
        ("teacher.url=http://127.0.0.1:{closed}", "glassloop serve MODEL"),
        (f"teacher.url=http://me:{KEY}@127.0.0.1:{{closed}}", "VLLM_API_KEY"),
        ("teacher.model=other", "Set teacher.model to what it serves"),
        ("rollout.max_new_tokens=400", "--max-model-len"),
        ("model.name={foreign}", "another tokenizer"),
        ("wrong key", "Put its key in the variable VLLM_API_KEY"),
    ],
)
def test_a_mistake_is_refused_before_the_first_rollout(
    task, models, server, tmp_path, capfd, monkeypatch, setting, message
):
    if setting == "wrong key":
        monkeypatch.setenv("VLLM_API_KEY", KEY + "!")
        setting = "run.seed=0"
    setting = setting.format(closed=free_port(), foreign=models("foreign"))
    assert (
        main(["train", "grpo", *task, f"teacher.url={server}", f"run.dir={tmp_path}/r", setting])
        == 2
    )
    error = capfd.readouterr().err
    assert message in error and KEY not in error and not (tmp_path / "r").exists()


def test_a_server_that_drops_out_and_comes_back_costs_no_step(task, calm, gate, tmp_path, capfd):
    settings = f"teacher={{url: '{gate.url}'}}", "rollout.engine=transformers"
    gate.seen, gate.fault = [], {3: 503, 4: "drop", 5: "torn", 6: "hang", 7: "drop", 13: 503}.get
    rough = train(task, tmp_path / "rough", *settings, "teacher.timeout_s=2", "run.wandb=offline")
    assert list(read_steps(rough)) == [0, 1, 2]
    torch.testing.assert_close(weights(rough / "model"), weights(calm / "model"), atol=1e-4, rtol=0)
    out = capfd.readouterr().out
    assert out.count("The teacher fails") == 1 and KEY not in out
    assert not [p for p in rough.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]


@pytest.mark.parametrize("carry_over", ["false", "true"])
def test_rewards_and_the_server_work_while_groups_are_sampled(
    task, gate, tmp_path, monkeypatch, carry_over
):
    asked_at, poll = [], VllmEngine.poll
    graded, submit = [], Grader.submit_group

    def watched(engine):
        time.sleep(0.005)  # a tiny model would otherwise be done before a request is sent
        asked_at.append((len(gate.seen), sum(grade.done() for grade in graded)))
        return poll(engine)

    def recorded(*arguments):
        graded.extend(grades := submit(*arguments))
        return grades

    monkeypatch.setattr(VllmEngine, "poll", watched)
    monkeypatch.setattr(Grader, "submit_group", recorded)
    settings = f"rollout={{max_new_tokens: 300, stop: [a, e], carry_over: {carry_over}}}"
    run = train(task, tmp_path / "run", f"teacher.url={gate.url}", settings, "data.eval=null")
    assert {1, 2, 3} & {asked for asked, _ in asked_at}
    assert any(0 < done < 20 for _, done in asked_at)
    assert len(gate.seen) == 10  # each group once
    assert all(len(s["teacher_gap"]) == len(s["response_ids"]) for s in read_samples(run, 2))


def test_a_proxy_does_not_get_the_key_of_a_server_on_loopback(task, server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")  # nothing listens there
    assert main(["train", "grpo", *task, f"teacher.url={server}", "--dry-run"]) == 0


# Validation takes 5 requests, and so does a step.
@pytest.mark.parametrize(("served", "saved"), [(0, 0), (6, 0), (12, 1), (15, 2)])
def test_a_server_that_stays_away_ends_the_run_with_a_checkpoint(
    task, calm, gate, tmp_path, served, saved
):
    settings = f"teacher={{url: '{gate.url}', retry_for_s: 0.5}}", "rollout.engine=transformers"
    gate.seen, gate.fault = [], lambda number: "drop" if number > served else None
    with pytest.raises(glassloop.UserError, match=f"Step {saved} is saved.*run.resume=true"):
        train(task, tmp_path / "cut", *settings)
    gate.fault = lambda _: None
    cut = train(task, tmp_path / "cut", *settings, "run.resume=true")
    expected = untimed(read_steps(calm))
    for step, row in untimed(read_steps(cut)).items():
        assert row == pytest.approx(expected.pop(step), abs=1e-3)
    assert not expected and sum("val-core/held/gkd/loss" in row for row in read_rows(cut)) == 2


def test_a_signal_ends_the_wait_for_the_server(task, gate, tmp_path):
    """Step 2's requests get no answer, and the signal comes once its sampling is over."""
    over, late = threading.Event(), []

    def hold(number):
        if number == 10:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGTERM)
        if number > 5 and not over.wait(30):
            late.append(number)

    gate.fault = hold
    settings = f"teacher.url={gate.url}", "rollout.engine=transformers", "data.eval=null"
    with pytest.raises(SystemExit, match="143"):
        train(task, tmp_path, *settings)
    over.set()
    assert saved_steps(tmp_path) == [1] and not late


def test_two_ranks_share_the_asking_and_stop_together(task, gate, models, tmp_path):
    settings = "rollout.engine=transformers", "data.eval=null", "train.zero_stage=3"
    one = train(task, tmp_path / "one", *settings, f"teacher.model={models('teacher')}")
    gate.fault = lambda number: "drop" if number > 9 else None  # one rank gets all its answers
    settings += f"teacher={{url: '{gate.url}', retry_for_s: 1}}", f"run.dir={tmp_path}/two"
    with pytest.raises(AssertionError, match="Step 1 is saved"):
        torchrun("glassloop", "train", "grpo", *task, *settings, "run.wandb=off")
    assert (tmp_path / "two/checkpoints/step_000001/state.json").exists()
    for key in ("gkd/teacher_student_gap", "gkd/topk_overlap", "optimization/grad_norm"):
        assert read_steps(tmp_path / "two")[1][key] == pytest.approx(
            read_steps(one)[1][key], rel=1e-3
        )


def test_the_server_writes_completions_and_a_wider_student_does_not_break_it(
    task, models, server, tmp_path
):
    settings = f"teacher.url={server}", "objective.on_policy_fraction=0.5", "data.eval=null"
    run = train(task, tmp_path / "run", *settings, f"model.name={models('padded')}")
    own, written = (
        np.concatenate([s["teacher_gap"] for s in read_samples(run, n)]) for n in (1, 2)
    )
    assert np.isnan(own).any() and np.nanmean(own) < 0 < written.mean()
    assert read_steps(run)[1]["gkd/teacher_student_gap"] == pytest.approx(np.nanmean(own))


@pytest.mark.parametrize("recipe", [name for name in RECIPES if "served" in name])
def test_the_served_recipes_run_a_step(server, models, tmp_path, recipe):
    run_a_step(recipe, models(), tmp_path, f"teacher.url={server}", "objective.top_k=20")


def test_a_served_teacher_shares_a_run_with_a_local_one(task, models, gate, tmp_path):
    settings = "rollout.engine=transformers", f"teacher.model={models('untied')}"
    local = train(
        task, tmp_path / "local", *settings, f"teacher.by_source.held={models('teacher')}"
    )
    mixed = train(task, tmp_path / "mixed", *settings, f"teacher.by_source.held={gate.url}")
    assert len(gate.seen) == 10  # The server sees only the two validations' groups.
    for step, key in ((1, "gkd/loss"), (2, "gkd/loss"), (2, "val-core/held/gkd/loss")):
        assert read_steps(mixed)[step][key] == pytest.approx(read_steps(local)[step][key], abs=1e-4)
