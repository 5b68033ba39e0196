"""Rewards that were written for other trainers, for whole groups, or to wait on a server."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest
from support import ROOT

from glassloop import UserError
from glassloop.configs.schema import RewardConfig
from glassloop.rollout.rewards.forms import Response
from glassloop.rollout.rewards.grader import Grader
from glassloop.trajectory import Problem

CODE = """
import asyncio, json, os, time

def trl(prompts, completions, completion_ids, level, **kwargs):
    seen = json.dumps([prompts[0], completions[0], completion_ids, level, kwargs["solution"]])
    return [{"reward": 1, "feedback": seen}, float("nan")]
def trl_messages(completions, **kwargs): return [len(c[0]["content"]) for c in completions]
def trl_reference(completions, messages):
    return [c == m[-1]["content"] for c, m in zip(completions, messages)]
def trl_short(completions): return [1]
def trl_column(completions, targets): return [0] * len(completions)
def verl(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    right = solution_str == ground_truth
    return {"score": 0.6 + bonus, "acc": right, "pred": data_source, "n": extra_info["n"]}
def vote(responses, answer, row): return [responses.count(r) / len(responses) for r in responses]
def right(response, answer, row): return response == answer
def tidy(response, answer, row): return 1
def maker(size): return lambda completions, **kwargs: [size] * len(completions)

class ORM: pass
class Swift(ORM):
    def __call__(self, completions, solution, **kwargs):
        return [c == s for c, s in zip(completions, solution)]

class Model:
    def __init__(self, log): open(log, "a").write("loaded\\n")
    def __call__(self, responses): return [len(responses)] * len(responses)

open_calls = peak = 0
async def overlapping(response):
    global open_calls, peak
    open_calls += 1
    peak = max(peak, open_calls)
    while peak < int(response):
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    open_calls -= 1
    return peak

async def moody(response):
    if response == "wait": await asyncio.sleep(60)
    if response == "block": time.sleep(60)
    if response == "die": os._exit(3)
    return 1
"""
MESSAGES = [{"role": "user", "content": "Q?"}]


@pytest.fixture
def grader(tmp_path, monkeypatch):
    (tmp_path / "r.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)

    def make(name, **settings):
        return Grader(RewardConfig(name=name, **{"workers": 1} | settings))

    return make


def problem(prompt="Q?", answer="a", **row):
    return Problem("0", "sums", None, prompt, answer, {"prompt": prompt, **row})


def grades(grader, responses, asked=None):
    return [future.result(60) for future in grader.submit_group(asked or problem(), responses)]


def scores(grader, responses, asked=None):
    return [grade.error or grade.score for grade in grades(grader, responses, asked)]


def test_trl_s_form_gets_lists_in_trl_s_shapes(grader):
    responses = [Response("a<end>", "a", [1, 2]), Response("b", "b", [3])]
    with grader("r.py:trl") as made:
        for prompt, completion in (
            ("Q?", "a"),
            (MESSAGES, [{"role": "assistant", "content": "a"}]),
        ):
            first, second = grades(made, responses, problem(prompt, level=3, solution="s"))
            seen = [prompt, completion, [[1, 2], [3]], [3, 3], ["s", "s"]]
            assert json.loads(first.feedback) == seen
            assert (second.score, second.error) == (None, None)  # In TRL, NaN means no verdict.


@pytest.mark.parametrize("prompt", ["Q?", MESSAGES])
def test_a_function_for_messages_works_on_any_prompt(grader, prompt):
    with grader("r.py:trl_messages") as made:
        assert scores(made, ["abc", "d"], problem(prompt)) == [3, 1]


def test_a_column_called_messages_reaches_trl_s_form_as_it_is(grader):
    reference = [*MESSAGES, {"role": "assistant", "content": "a"}]
    with grader("r.py:trl_reference") as made:
        assert scores(made, ["a", "b"], problem(messages=reference)) == [1, 0]


def test_trl_s_own_rewards_score_as_when_called_directly(grader):
    with patch.dict(os.environ):  # Importing TRL turns vLLM's log off for every later process.
        from trl import rewards

    texts = [r"<think>hm</think> \boxed{\frac{1}{2}}", r"\boxed{0.5}", "<think>x</think> 3"]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    mix = {"trl.rewards:accuracy_reward": 1, "trl.rewards:think_format_reward": 0.5}
    with grader(mix, timeout_s=60) as made:
        found = grades(made, texts, problem(MESSAGES, r"$\frac{1}{2}$"))
    assert [list(grade.parts.values()) for grade in found] == [
        list(pair)
        for pair in zip(
            rewards.accuracy_reward(completions, [r"$\frac{1}{2}$"] * 3),
            rewards.think_format_reward(completions),
            strict=True,
        )
    ]
    assert [(g.score, g.correct) for g in found] == [(1.5, True), (1, True), (0.5, False)]


def test_verl_s_form_takes_arguments_and_its_acc_decides(grader):
    with grader("r.py:verl", args={"bonus": 0.1}) as made:
        right, wrong = grades(made, ["a", "b"], problem(extra_info={"n": 7}))
    assert (right.score, right.correct, right.pred, right.extras) == (0.7, True, "sums", {"n": 7})
    assert (wrong.score, wrong.correct) == (0.7, False)


@pytest.mark.parametrize(
    ("name", "args", "expected"),
    [
        ("Swift", {}, [1, 0, 1]),
        ("vote", {}, [2 / 3, 1 / 3, 2 / 3]),
        ("maker", {"size": 4}, [4, 4, 4]),
        ("trl_short", {}, ["r.py:trl_short returned [1], not a list of 3 rewards"] * 3),
    ],
)
def test_classes_groups_and_makers(grader, name, args, expected):
    with grader(f"r.py:{name}", args=args) as made:
        assert scores(made, ["a", "b", "a"], problem(MESSAGES)) == expected


def test_a_reward_model_loads_once_and_gets_whole_groups(grader, tmp_path):
    with grader("r.py:Model", args={"log": "loads"}, workers=None) as made:
        assert [scores(made, ["x"] * size) for size in (2, 3)] == [[2] * 2, [3] * 3]
    assert (tmp_path / "loads").read_text() == "loaded\n"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("r.py:verl", {"args": {"bonsu": 1}}, "No reward takes reward.args.bonsu"),
        ("r.py:maker", {}, "needs size"),
        ("r.py:trl_column", {}, "needs targets, but no row has that column. Did you mean target?"),
        ({"r.py:right": 1, "r.py:tidy": 1}, {"correct_from": "rihgt"}, "Did you mean right?"),
    ],
)
def test_mistakes_are_refused_at_start_up(grader, name, settings, message):
    with pytest.raises(UserError, match=message), grader(name, **settings) as made:
        made.check([problem(target=1)])


@pytest.mark.parametrize(
    ("weights", "settings", "correct", "warns"),
    [
        ({"right": 1, "tidy": 0.9}, {}, [True, False], False),
        ({"right": 1, "tidy": 1}, {}, [True, False], False),
        ({"tidy": 1, "right": 1}, {}, [True, True], False),
        ({"tidy": 2, "right": 1}, {"correct_from": "right"}, [True, False], False),
        ({"right": 1, "tidy": 0.5}, {"correct_threshold": 0.5}, [True, True], True),
        ({"right": 1, "tidy": 0.5}, {"correct_threshold": 1}, [True, False], False),
    ],
)
def test_one_part_of_a_mix_decides_what_is_correct(
    grader, caplog, weights, settings, correct, warns
):
    with grader({f"r.py:{name}": weight for name, weight in weights.items()}, **settings) as made:
        found = grades(made, ["a", "b"])
    assert [grade.correct for grade in found] == correct
    assert found[1].parts == {"right": 0, "tidy": 1}
    assert ("a wrong answer can count as correct" in caplog.text) == warns


@pytest.mark.parametrize("concurrency", [5, 200])
def test_async_calls_overlap_up_to_the_limit(grader, concurrency):
    """No call returns until that many are open at once."""
    with grader("r.py:overlapping", concurrency=concurrency, timeout_s=30) as made:
        assert set(scores(made, [str(concurrency)] * (concurrency + 20))) == {concurrency}


@pytest.mark.parametrize(
    ("mood", "error"), [("wait", "timed out"), ("block", "timed out"), ("die", "code 3")]
)
def test_one_async_call_cannot_take_the_others_with_it(grader, mood, error):
    with grader("r.py:moody", timeout_s=1) as made:
        before, failed, after = scores(made, ["fine", mood, "fine"])
        assert (before, after) == (1, 1) and error in failed
        assert scores(made, ["fine"]) == [1]


def test_the_judge_has_all_its_requests_open_at_once():
    count = 150  # more than aiohttp's default limit
    all_open = threading.Barrier(count, timeout=30)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            case = json.loads(request["messages"][1]["content"])
            text = {case["reference"]: "NO doubt: YES", "b": "NO"}.get(case["response"], "Hm.")
            all_open.wait()
            self.send_response(200 if self.path == "/v1/chat/completions" else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = count

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        args = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m"}
        name = f"{ROOT}/examples/judge.py:Judge"
        with Grader(RewardConfig(name=name, args=args, timeout_s=40)) as made:
            assert scores(made, ["a", "b", "c"] * 50) == [1, 0, None] * 50
        server.shutdown()
