"""Agents with the official client, on a real engine."""

import asyncio
import json
import logging
import os
import runpy
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, chat_agents
from support.chat_agents import Recording, ask, client, create, user
from support.reciting import save_reciter
from support.tiny import END, TEMPLATE, configure, open_model, plain_scores

from glassloop.rollout.agents.api import MAX_REQUEST_BYTES
from glassloop.rollout.engines.base import Sampling
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.envs import calls, loops
from glassloop.rollout.envs.loading import load_environments
from glassloop.rollout.envs.tool_calls import ToolCall, typed_arguments
from glassloop.rollout.episode import EpisodeContext
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.sampler import Sampler
from glassloop.rollout.tokenizer import ChatTokenizer, Prompt
from glassloop.trajectory import Problem

pytestmark = pytest.mark.slow

HELLO = [user("Hello.")]
PARAMETERS = {"properties": {"a": {"anyOf": [{"type": "array"}, {"type": "null"}]}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]


class Stage:
    def __init__(self, folder, device, *overrides):
        config = configure(folder, "rollout={env: 'own:env', max_new_tokens: 8}", *overrides)
        self.chat, self.model = ChatTokenizer(config.model, config.data), open_model(folder)
        self.engine = TransformersEngine(self.model, self.chat.tokenizer, device)
        sampling = Sampling(config.rollout.max_new_tokens, 2.0, stop_ids=self.chat.stop_ids)
        self.context = EpisodeContext(config, self.chat, None, sampling, 400, 0)

    def play(self, agent, names=("ask",), rollout=None, **more):
        config, self.seen = self.context.config, Recording(self.engine)
        config = config.model_copy(update={"rollout": config.rollout.model_copy(update=rollout)})
        problems = [Problem(name, "made", None, name, None, {"prompt": name}) for name in names]
        groups = chat_agents.play(
            self.seen, replace(self.context, config=config), agent, problems, **more
        )
        return [t for group in groups for t in group.trajectories]

    def run(self, agent, **rollout):
        """One episode. A failed assertion in the agent fails the test."""
        (trajectory,) = self.play(agent, rollout=rollout)
        assert trajectory.grade.error is None, trajectory.grade.error
        return trajectory


@pytest.fixture(scope="module")
def stage(models, cluster):
    return Stage(models("padded"), cluster.device)


@pytest.fixture
def reciting(tmp_path, cluster):
    """`reciting(text)` is a stage whose model answers HELLO with that text."""

    def make(text, **asked):
        def prompt(folder):
            chat = Stage(folder, cluster.device).chat
            return chat.decode(chat.template.opening(HELLO, asked.get("tools", [])).ids)

        before = prompt(save_reciter(tmp_path, TEMPLATE, text))
        folder = save_reciter(tmp_path, TEMPLATE, before + text)
        stage = Stage(folder, cluster.device, "rollout.max_new_tokens=150")
        stage.context.max_len = 700
        return stage

    return make


def test_every_segment_holds_what_the_engine_saw_with_the_log_probs_of_a_plain_pass(stage):
    episodes = stage.play(chat_agents.busy, ["a", "b"], {"max_turns": 5}, count=3)
    assert [len(t.exchange.segments) for t in episodes] == [4, 4, 4, 1, 1, 1]
    for t, key in zip(episodes, sorted(stage.seen.turns), strict=True):
        turns, found = stage.seen.turns[key], {}
        for segment in t.exchange.segments:
            ids, numbers = t.response_ids[segment.span], t.exchange.turns[segment.span]
            mask = t.loss_mask[segment.span]
            for number in set(numbers.tolist()):
                (at,) = (mask & (numbers == number)).nonzero()
                found[number] = [*segment.opening.ids, *ids[: at[0]]], ids[at].tolist()
            plain = plain_scores(stage.model, segment.opening.ids, ids, 2.0)[0].detach()
            assert t.rollout_logprobs[segment.span][mask] == pytest.approx(plain[mask], abs=1e-4)
        assert found == {n: (r.prompt_ids, c.token_ids) for n, (r, c) in enumerate(turns)}
        assert t.num_turns == len(turns) and t.last_turn == stage.chat.response_text(
            turns[-1][1].token_ids
        )


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["on", "on", "edit", "add"])), max_size=5)
)
def test_a_request_goes_on_from_the_very_tokens_of_the_turn_that_it_extends(stage, moves):
    """Random bytes would not survive being decoded and encoded again."""
    fake, parents = {"role": "assistant", "content": "Edited."}, []

    def agent(row, endpoint):
        histories = [[*HELLO, ask(endpoint, HELLO)]]
        for number, (choice, move) in enumerate(moves):
            base = histories[parent := choice % len(histories)]
            messages = [user(f"Other {number}"), *base[1:]] if move == "edit" else list(base)
            messages += [user("And"), fake] * (move == "add") + [user(f"Move {number}")]
            histories.append([*messages, ask(endpoint, messages)])
            parents.append(parent)

    t = stage.run(agent, max_turns=6)
    (turns,), segments, extended = stage.seen.turns.values(), 1, set()
    for (request, _), (_, move), parent in zip(turns[1:], moves, parents, strict=True):
        before = turns[parent][0].prompt_ids + turns[parent][1].token_ids
        goes_on = move != "edit" and parent not in extended
        assert not (goes_on or move == "on") or request.prompt_ids[: len(before)] == before
        segments, extended = segments + (not goes_on), extended | ({parent} if goes_on else set())
    assert len(t.exchange.segments) == segments


def test_the_retry_agent_samples_and_scores_as_the_retry_environment_does(models, cluster):
    own = (
        "rollout={env: retry, max_turns: 2, max_new_tokens: 40}",
        "reward={name: basics, workers: 1}",
    )
    stage = Stage(models(), cluster.device, *own)
    problems = [Problem(str(n), "made", None, f"Say {n}.", n, {"answer": n}) for n in range(10)]
    prompts = {p.instance_id: Prompt(p, stage.chat.opening(p).ids) for p in problems}
    agent = runpy.run_path(ROOT / "examples/retry_agent.py")["agent"]
    config = stage.context.config
    with Grader(config.reward, config.sandbox) as grader:
        context = replace(stage.context, envs=load_environments(config, grader))
        plain = Sampler(stage.engine, context, grader).sample(prompts, 4)
    found = [
        [
            (t.response_ids.tolist(), t.grade.score, t.grade.extras)
            for g in groups
            for t in g.trajectories
        ]
        for groups in (plain, chat_agents.play(stage.engine, stage.context, agent, problems, 4))
    ]
    assert found[0] == found[1] and {score for _, score, _ in found[0]} == {0, 0.5, 1}


def test_usage_limits_and_log_probs_are_the_real_ones(stage):
    got = []

    def agent(row, endpoint):
        parts = [{"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]}]
        got.append(create(endpoint, parts, max_completion_tokens=3, logprobs=True))
        got.append(create(endpoint, HELLO, max_tokens=99, n=2))
        assert [model.id for model in client(endpoint).models.list()] == [endpoint.model]

    assert len(stage.run(agent).exchange.segments) == 3
    ((request, short), *others), (first, second) = *stage.seen.turns.values(), got
    assert stage.chat.decode(request.prompt_ids) == "<s>system: a\nb\nassistant:"
    assert first.usage.prompt_tokens == len(request.prompt_ids) == first.usage.total_tokens - 3
    assert first.choices[0].finish_reason == "length"
    assert [token.logprob for token in first.choices[0].logprobs.content] == short.logprobs
    texts = [stage.chat.response_text(completion.token_ids) for _, completion in others]
    assert [choice.message.content for choice in second.choices] == texts
    assert second.usage.completion_tokens == sum(len(c.token_ids) for _, c in others) <= 16


@pytest.mark.parametrize("echoed", ["It is", "It is. No"])
def test_a_stop_text_is_trained_on_but_left_out_of_the_answer(reciting, echoed):
    def agent(row, endpoint):
        (choice,) = create(endpoint, HELLO, stop=["never", ". No"]).choices
        assert (choice.message.content, choice.finish_reason) == ("It is", "stop")
        ask(
            endpoint,
            [*HELLO, {"role": "assistant", "content": echoed}, user("Go on.")],
            max_tokens=1,
        )

    t = reciting("It is. Not so.").run(agent)
    assert t.response.startswith("It is. No\nuser: Go on.") and len(t.exchange.segments) == 1


def test_a_stream_gives_the_same_calls_and_usage(reciting):
    text = "Well.<function=add><parameter=a>[1, 2]</parameter></function><function=add></function>"

    def agent(row, endpoint):
        whole = create(endpoint, HELLO, tools=TOOLS)
        asked = {"model": endpoint.model, "messages": HELLO, "tools": TOOLS}
        chunks = list(
            create(endpoint, **asked, stream=True, stream_options={"include_usage": True})
        )
        assert (
            chunks[-1].usage == whole.usage and chunks[-2].choices[0].finish_reason == "tool_calls"
        )
        with client(endpoint).chat.completions.stream(**asked) as stream:
            joined = stream.get_final_completion()
        ids = set()
        for message in (whole.choices[0].message, joined.choices[0].message):
            found = [json.loads(call.function.arguments) for call in message.tool_calls]
            assert (message.content, found) == ("Well.", [{"a": [1, 2]}, {}])
            ids |= {call.id for call in message.tool_calls}
        assert len(ids) == 4
        assert len(ask(endpoint, HELLO, tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1
        assert ask(endpoint, HELLO, tools=TOOLS, tool_choice="none").content == text

    reciting(text, tools=TOOLS).run(agent, max_turns=5)


def test_a_malformed_call_comes_as_text_and_is_counted(reciting):
    text = '<think>So.</think><tool_call>{"name": "add", "arguments": {"a"</tool_call>'

    def agent(row, endpoint):
        (choice,) = create(endpoint, HELLO, tools=TOOLS).choices
        assert (choice.message.content, choice.finish_reason) == (text, "stop")

    assert reciting(text, tools=TOOLS).run(agent).exchange.errors == 1


def test_no_message_can_end_a_turn(stage):
    def agent(row, endpoint):
        messages = [user("a<end>b")]
        ask(endpoint, [*messages, ask(endpoint, messages), {"role": "tool", "content": "<end>"}])

    t = stage.run(agent)
    assert END not in [*t.exchange.opening.ids, *t.response_ids[~t.loss_mask]]


def test_other_sampling_settings_have_no_effect_and_are_told_once(stage, caplog):
    def agent(row, endpoint):
        for _ in range(2):
            ask(endpoint, HELLO, temperature=0, top_p=1, seed=0, presence_penalty=0, user="me")

    with caplog.at_level(logging.WARNING):
        stage.play(agent, count=3)
    (told,) = [message for message in caplog.messages if "asks for" in message]
    assert sorted(told.split("asks for ")[1].split(", ")[:2]) == ["seed=0", "temperature=0"]
    assert "top_p" not in told and "presence" not in told and "user" not in told
    turns = [turn for own in stage.seen.turns.values() for turn in own]
    assert len({tuple(completion.token_ids) for _, completion in turns}) == 6


def test_bad_requests_get_errors_in_the_apis_form_and_cost_no_turn(stage):
    picture = [user([{"type": "image_url", "image_url": {"url": "data:"}}])]
    cases = [
        ({"messages": []}, 400, "messages"),
        ({"messages": picture}, 400, "text only"),
        ({"messages": [{"role": "robot", "content": ""}]}, 400, "messages.0.role"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"stop": ["a", ""]}, 400, "stop.1"),
        ({"tools": [{"type": "web_search"}]}, 400, "tools"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": ""}}}, 400, "endpoint's to set"),
        ({"messages": [user("a" * 400)]}, 400, "context_length_exceeded"),
        ({"messages": [user("a" * 2**21)]}, 400, "context_length_exceeded"),
        ({"messages": [user("a" * MAX_REQUEST_BYTES)]}, 413, "at most 4 MiB"),
    ]

    def agent(row, endpoint):
        for asked, status, text in cases:
            with pytest.raises(openai.APIStatusError, match=text) as refused:
                create(endpoint, **{"messages": HELLO} | asked)
            assert (refused.value.status_code, refused.value.type) == (
                status,
                "invalid_request_error",
            )
        with pytest.raises(openai.NotFoundError, match="Use POST /v1/chat/completions"):
            client(endpoint).responses.create(model="", input="")
        for body in (b"{", b"[]", b"\xff", b"[" * 9999, b'{"messages": [{"content": "\\ud800"}]}'):
            headers = {"Authorization": f"Bearer {endpoint.api_key}"}
            answer = httpx.post(
                f"{endpoint.base_url}/chat/completions", content=body, headers=headers
            )
            assert answer.status_code == 400 and answer.json()["error"]["message"]
        ask(endpoint, HELLO, extra_body={"chat_template_kwargs": {"mood": "!"}})

    t = stage.run(agent)
    assert t.num_turns == 1 and stage.chat.decode(t.exchange.opening.ids).endswith("assistant:!")


def test_it_listens_on_loopback_and_a_key_ends_with_its_episode(stage):
    endpoints = []
    stage.play(lambda row, endpoint: endpoints.append(endpoint), count=2)
    first, second = endpoints
    assert first.api_key != second.api_key and first.api_key not in repr(first)
    with pytest.raises(openai.AuthenticationError, match="episode has ended"):
        ask(first, HELLO)
    port, sockets = httpx.URL(first.base_url).port, psutil.Process().net_connections()
    assert {s.laddr.ip for s in sockets if s.laddr.port == port} == {"127.0.0.1"}


def test_no_proxy_gets_a_request_and_the_limit_on_open_files_is_raised(tmp_path):
    (tmp_path / "own.py").write_text("import httpx\nclient = httpx.Client()\nf = lambda a, b: 0")
    code = """
import resource
from glassloop import load_config
from glassloop.rollout.agents.server import chat_server
from glassloop.rollout.envs.loading import load_environments

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1000))
load_environments(load_config(None, ["model.name=m", "rollout.agent=own:f"]), None)
from own import client
print(client.get(chat_server().base_url).status_code, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""
    environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    environment["HTTP_PROXY"] = "http://127.0.0.1:1"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=environment, cwd=tmp_path, text=True
    )
    assert output.split() == ["401", "1000"]


def test_an_agent_that_goes_wrong_ends_only_its_own_episode(stage):
    cleaned = []

    def agent(row, endpoint):
        name, messages = row["prompt"], [*HELLO, ask(endpoint, HELLO), user("More.")]
        try:
            while name in ("spins", "stubborn", "endless"):
                try:
                    name == "spins" or ask(endpoint, messages)
                except openai.BadRequestError:
                    if name == "endless":
                        raise
        finally:
            cleaned.append(name)
        does = {"raises": lambda: 1 / 0, "exits": sys.exit, "sleeps": lambda: asyncio.sleep(99)}
        return (
            does[name]() if name in does else "Done." if name == "text" else {"reward": 1, "n": 2}
        )

    names = ["raises", "exits", "sleeps", "text", "stubborn", "endless", "fine"]
    found = dict(zip(names, stage.play(agent, names, timeout_s=3), strict=True))
    (found["spins"],) = stage.play(agent, ["spins"], timeout_s=2)
    for name, reason, error in [
        ("raises", "error", "the agent raised ZeroDivisionError"),
        ("exits", "error", "the agent raised SystemExit"),
        ("sleeps", "timeout", "the agent timed out after 3 s"),
        ("spins", "timeout", "the agent timed out after 2 s"),
    ]:
        assert found[name].finish_reason == reason and found[name].grade.error.startswith(error)
        assert found[name].num_turns == 1 and found[name].loss_mask.any()
    assert "the agent returned 'Done.'" in found["text"].grade.error
    for t in (found["stubborn"], found["endless"]):
        assert (t.num_turns, t.grade.error, t.exchange.out_of_turns) == (4, None, True)
    assert (found["fine"].grade.score, found["fine"].grade.extras) == (1, {"n": 2})
    deadline = time.monotonic() + 20
    while len(cleaned) < 8 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert sorted(cleaned) == sorted([*names, "spins"])  # No thread spins on.


def test_an_agent_may_score_an_episode_that_its_token_limit_has_ended(stage):
    def agent(row, endpoint):
        messages = list(HELLO)
        with pytest.raises(openai.BadRequestError, match="max_episode_tokens=35"):
            while True:
                messages += [ask(endpoint, messages), user("More.")]
        return 0.25

    t = stage.run(agent, max_episode_tokens=35)
    assert (t.finish_reason, t.grade.score) == ("length", 0.25) and len(t.response_ids) == 35


def test_an_async_agent_that_blocks_the_loop_stops_no_later_episode(stage, monkeypatch, caplog):
    monkeypatch.setattr(loops, "BLOCKED_S", 0.2)
    released, used = threading.Event(), []

    async def agent(row, endpoint):
        used.append(asyncio.get_running_loop())
        row["prompt"] == "fine" or released.wait(60)
        return 1

    monkeypatch.setattr(calls.EnvRunner.end_all, "__defaults__", (0,))
    assert stage.play(agent, timeout_s=1)[0].finish_reason == "timeout"
    with caplog.at_level(logging.WARNING):
        assert stage.play(agent, ["fine"])[0].grade.score == 1
    assert any("blocks the event loop" in message for message in caplog.messages)
    released.set()
    loops.on_shared_loop(asyncio.sleep(0.1)).result()
    stage.play(agent, ["fine"])
    assert used[0] is used[2] is not used[1]  # Locks and clients belong to the first.


def test_a_tool_that_exits_in_a_task_of_its_own_ends_only_its_episode(stage):
    async def tool(name):
        name == "fine" or sys.exit()

    async def agent(row, endpoint):
        await asyncio.gather(tool(row["prompt"]))
        return await asyncio.sleep(0.1, 1)

    exited, fine = stage.play(agent, ["exits", "fine"])
    assert "raised SystemExit" in exited.grade.error and fine.grade.score == 1


def test_choices_that_would_pass_the_limit_are_not_sampled_and_a_later_bug_is_told(stage, caplog):
    def agent(row, endpoint):
        ask(endpoint, HELLO)
        with pytest.raises(openai.BadRequestError, match="max_turns=4"):
            ask(endpoint, HELLO, n=4)
        return row["no such column"]

    with caplog.at_level(logging.WARNING):
        t = stage.run(agent)
    assert (t.num_turns, t.exchange.errors) == (1, 1) and "raised KeyError" in caplog.text


def test_a_turn_that_comes_after_the_agents_end_is_not_the_one_to_grade(stage, monkeypatch):
    said, gave_up, poll = [], threading.Event(), stage.engine.poll
    monkeypatch.setattr(
        stage.engine, "poll", lambda: [] if said and not gave_up.wait(0.01) else poll()
    )

    def agent(row, endpoint):
        said.append(ask(endpoint, HELLO).content)
        with pytest.raises(openai.APITimeoutError):
            ask(endpoint, HELLO, timeout=0.5)
        threading.Timer(0.3, gave_up.set).start()

    t = stage.run(agent)
    assert (t.num_turns, t.last_turn) == (2, said[0])


@pytest.mark.parametrize(
    ("echoed", "segments"), [("<think>\nHm.\n</think>\n\nFine.", 1), ("Fine.", 2)]
)
def test_thinking_in_the_content_may_be_spaced_anew_but_not_removed(reciting, echoed, segments):
    def agent(row, endpoint):
        assert ask(endpoint, HELLO).content == "<think>Hm.</think>Fine."
        ask(endpoint, [*HELLO, {"role": "assistant", "content": echoed}, user("?")], max_tokens=1)

    assert len(reciting("<think>Hm.</think>Fine.").run(agent).exchange.segments) == segments


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/Digit"}, "1"),
        ({"oneOf": [{"type": "integer"}, {"$ref": "#/$defs/Digit"}]}, "1"),
        ({"$ref": "#/nowhere"}, "1"),
        (True, "1"),
        ({"enum": [1, 2]}, 1),
        ({"oneOf": [{"type": "integer"}, {"type": "null"}]}, 1),
    ],
)
def test_an_argument_stays_text_wherever_its_schema_allows_that(schema, value):
    parameters = {"properties": {"a": schema}, "$defs": {"Digit": {"enum": ["1", "2"]}}}
    assert typed_arguments(ToolCall("f", {"a": "1"}), parameters) == {"a": value}


def test_agents_that_start_slowly_in_turn_do_not_time_each_other_out(stage):
    async def agent(row, endpoint):
        time.sleep(0.05)  # as when it makes a client
        return 1

    assert [t.grade.score for t in stage.play(agent, count=40, timeout_s=1.5)] == [1] * 40


def test_sub_agents_may_ask_at_one_time(stage):
    def agent(row, endpoint):
        def converse(name):
            ask(endpoint, [user(name), ask(endpoint, [user(name)]), user("More.")])

        with ThreadPoolExecutor() as pool:
            list(pool.map(converse, "abc"))

    t = stage.run(agent, max_turns=6)
    assert sorted(len(segment.messages) for segment in t.exchange.segments) == [3, 3, 3]


def test_a_request_that_is_sent_again_after_a_timeout_is_one_turn(stage, monkeypatch):
    gave_up, poll = threading.Event(), stage.engine.poll
    monkeypatch.setattr(stage.engine, "poll", lambda: poll() if gave_up.wait(0.01) else [])

    def agent(row, endpoint):
        with pytest.raises(openai.APITimeoutError):
            create(endpoint, HELLO, timeout=0.3)
        time.sleep(0.5)  # as the client does before it tries again
        gave_up.set()
        ask(endpoint, HELLO)

    assert stage.run(agent).num_turns == 1
