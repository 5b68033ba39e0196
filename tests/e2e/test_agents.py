"""Whole runs of an agent whose episodes have several segments."""

import json
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from statistics import fmean, stdev

import numpy as np
import pytest
from support import chat_agents
from support.chat_agents import BUSY
from support.reports import data_of, plain_trends
from support.runs import command, read_samples, read_steps, train, write_task
from support.tiny import open_model, plain_scores

from glassloop.scripts.cli import main
from glassloop.text import printable

pytestmark = pytest.mark.slow

QUICK = "rollout.engine=transformers", "metrics.report=false", "data.eval=null"
OWN = """
import asyncio, runpy, time
from pathlib import Path

helpers = runpy.run_path(HELPERS)
ask, user, busy = helpers["ask"], helpers["user"], helpers["busy"]

def silent(row, endpoint):
    ask(endpoint, [user("Plan.")])
    ask(endpoint, [user(f"Own words on {row['prompt']}")])

def slow(row, endpoint):
    first = ask(endpoint, endpoint.messages)
    ask(endpoint, [user("Help.")])
    # The first row outlasts the first step, at least.
    saved = Path(__file__).parent / "run/checkpoints/step_000001"
    while row["answer"] == 0 and not saved.exists():
        time.sleep(0.05)
    return helpers["score"](ask(endpoint, [*endpoint.messages, first, user("More.")]))

async def tidy(row, endpoint):
    try:
        await asyncio.to_thread(ask, endpoint, endpoint.messages)
    finally:
        await asyncio.sleep(0.2)
        Path(__file__).with_name("cleaned").touch()
"""


@pytest.fixture(scope="module")
def task(models, tmp_path_factory):
    sizes = "rollout={prompts_per_step: 4, samples_per_prompt: 3, max_new_tokens: 10}"
    return [f"model.name={models()}", *write_task(tmp_path_factory.mktemp("task")), sizes, BUSY]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN.replace("HELPERS", repr(chat_agents.__file__)))
    return lambda name: f"rollout.agent={tmp_path}/own.py:{name}"


@pytest.fixture(scope="module")
def run(task, tmp_path_factory):
    settings = "train.steps=2", "eval.samples_per_prompt=2", "data.shuffle=false"
    return train(task, tmp_path_factory.mktemp("agents") / "run", *settings)


def episodes_of(run, step, kind="trajectories"):
    episodes = defaultdict(list)
    for row in read_samples(run, step, kind):
        episodes[row["group_id"], row["repetition_id"]].append(row)
    return list(episodes.values())


def test_an_episode_is_stored_as_rows_that_share_its_score_and_advantage(run, models):
    episodes, model = episodes_of(run, 1), open_model(models())
    assert Counter(map(len, episodes)) == {1: 6, 4: 6}
    for rows in episodes:
        assert [row["segment"] for row in rows] == list(range(len(rows)))
        assert [sorted(set(row["turn"])) for row in rows] in ([[0, 1]], [[0, 2], [1], [3], [4]])
        assert [row["num_turns"] for row in rows] in ([2], [2, 1, 1, 1])
        scores = [e[0]["score"] for e in episodes if e[0]["group_id"] == rows[0]["group_id"]]
        advantage = (rows[0]["score"] - fmean(scores)) / (stdev(scores) + 1e-6)
        for row in rows:
            assert (row["score"], row["advantage"]) == (rows[0]["score"], pytest.approx(advantage))
            mask = np.array(row["loss_mask"])
            plain = plain_scores(model, row["prompt_ids"], row["response_ids"], 1.3)[0].detach()
            for name in ("rollout_logprobs", "old_logprobs"):
                assert np.array(row[name])[mask] == pytest.approx(plain[mask], abs=1e-4)
    assert [m["content"] for m in max(episodes, key=len)[3]["messages"]][:3] == [
        "In short.",
        "A.",
        "So?",
    ]


def test_an_episode_counts_once_in_the_metrics(run):
    episodes, logged = episodes_of(run, 2), read_steps(run)[2]
    rows = [row for rows in episodes for row in rows]
    written = [sum(sum(row["loss_mask"]) for row in rows) for rows in episodes]
    tokens = sum(len(row["prompt_ids"]) + len(row["response_ids"]) for row in rows)
    turns = sum(row["num_turns"] for row in rows)
    expected = {
        "reward/raw_reward": fmean(rows[0]["score"] for rows in episodes),
        "response_stats/response_len": fmean(written),
        "response_stats/num_turns": turns / 12,
        "response_stats/num_segments": len(rows) / 12,
        "rollout/new_segment_frac": len(rows) / turns,
        "perf/total_num_tokens": tokens,
        "global_seqlen/balanced_max": tokens,
    }
    assert len(rows) > 12 and {key: logged[key] for key in expected} == pytest.approx(expected)
    held_out = episodes_of(run, 2, "eval_trajectories")
    assert len(held_out) == 10 and max(map(len, held_out)) == 4
    accuracy = fmean(rows[0]["correct"] for rows in held_out)
    assert logged["val-core/held/acc/mean@2"] == pytest.approx(accuracy)


def test_show_and_the_report_give_each_episode_once_and_whole(run, capsys):
    rows = max(episodes := episodes_of(run, 1), key=len)
    assert main(["show", str(run), "--instance", rows[0]["instance_id"]]) == 0
    shown, at = capsys.readouterr().out, 0
    assert shown.count("\n  repetition ") == 3 and " of 3 correct" in shown
    for row in rows:
        for text in [row["prompt"], row["response"]]:
            for line in text.splitlines():
                at = shown.index(f"| {printable(line)}", at)

    (page,) = data_of(run / "report.html")["runs"]
    assert page["left_out"] == "All 44 trajectories are here."
    samples = [sample for group in page["steps"][0]["groups"] for sample in group["samples"]]
    for sample, own in zip(samples, episodes, strict=True):
        assert "".join(sample["tokens"]) == "".join(printable(row["response"]) for row in own)
        assert sample.get("segments", []) == [
            [r["turn"][0], printable(r["prompt"])] for r in own[1:]
        ]
    firsts = [rows[0] for step in (1, 2) for rows in episodes_of(run, step)]
    for trend, prompts in plain_trends(firsts).items():
        listed = page["prompts"]["training"]["trends"][trend]["prompts"]
        assert {
            (p["source"], p["instance_id"]): list(map(tuple, p["visits"])) for p in listed
        } == prompts


def test_none_leaves_the_last_turn_to_the_reward_and_a_teacher_may_play_the_agent(
    task, own, models, tmp_path
):
    teacher = f"teacher.model={models('teacher')}", "train.steps=2"
    mixed = "objective={distill_weight: 1, on_policy_fraction: 0.5, off_policy_source: teacher}"
    run = train(task, tmp_path / "run", *QUICK, own("silent"), *teacher, mixed)
    for _, last in episodes_of(run, 1):
        assert last["pred"] == str(sum(map(last["response"].lower().count, "aeiou")))
    written = read_samples(run, 2)
    assert len(written) == 24 and all(
        row["divergence"] and not row["rollout_logprobs"] for row in written
    )


def test_an_unfinished_agent_is_carried_over_and_a_resume_replays_its_turns(task, own, tmp_path):
    settings = *QUICK, own("slow"), "rollout.carry_over=true", "data.shuffle=false"
    settings += ("train={steps: 3, save_every: 1}",)
    run = train(task, tmp_path / "run", *settings)
    stored = json.loads((run / "checkpoints/step_000001/rollouts.json").read_text())
    parts = {part["id"]: part["token_ids"] for group in stored for part in group["parts"]}
    for later in (2, 3):
        shutil.rmtree(run / f"checkpoints/step_{later:06d}")
    train(task, run, *settings, "run.resume=true")
    episodes = [rows for step in (1, 2, 3) for rows in episodes_of(run, step)]
    assert Counter(int(rows[0]["instance_id"]) for rows in episodes) == dict.fromkeys(range(12), 3)
    for main_line, helper in (rows for rows in episodes if rows[0]["instance_id"] == "0"):
        name = f"{helper['group_id']}/{helper['repetition_id']}"
        assert helper["response_ids"] == parts[f"{name}/1"] and helper["error"] is None
        assert main_line["policy_version"][0] == 0 < main_line["policy_version"][-1]


def test_a_dry_run_shows_the_agents_first_prompt_and_lets_it_clean_up(task, own, tmp_path, capfd):
    arguments = command(task, tmp_path / "run", *QUICK)
    assert main([*arguments, own("silent"), "--dry-run"]) == 0
    assert "user: Plan.\nassistant:" in capfd.readouterr().out
    subprocess.run(
        [sys.executable, "-m", "glassloop", *arguments, own("tidy"), "--dry-run"], check=True
    )
    assert (tmp_path / "cleaned").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rollout.env=retry", "set rollout.env=null"),
        (f"rollout.agent={chat_agents.__file__}:user", "def user(row, endpoint)"),
        (f"rollout.agent={chat_agents.__file__}:create", "On the first row, the agent raised"),
    ],
    ids=["both", "signature", "raises"],
)
def test_a_mistake_is_named(task, tmp_path, capfd, setting, message):
    assert main([*command(task, tmp_path, *QUICK, setting), "--dry-run"]) == 2
    assert message in capfd.readouterr().err
