"""Episodes of many turns, on the real engines."""

import asyncio
import threading
import time
from contextlib import closing
from itertools import groupby

import numpy as np
import pytest
import torch
from support.tiny import END, EOS, VOCAB, configure, make_tokenizer, open_model, plain_scores

from glassloop.errors import Halt
from glassloop.rollout.engines.base import Sampling
from glassloop.rollout.engines.transformers_engine import TransformersEngine
from glassloop.rollout.engines.vllm_engine import VllmEngine
from glassloop.rollout.envs.loading import Environments, load_environments
from glassloop.rollout.episode import EpisodeContext
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.sampler import Sampler
from glassloop.rollout.tokenizer import ChatTokenizer, Prompt
from glassloop.trajectory import Problem

pytestmark = pytest.mark.slow

MAX_LEN = 300
# Like Qwen3's, it drops the thinking of earlier turns when it renders a history.
FORGETFUL = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="module", params=["vllm", "transformers"])
def engine(request, models, cluster):
    """Its head is wider than the tokenizer, so it can sample ids that have no text."""
    config = configure(models("padded"))
    chat = ChatTokenizer(config.model, config.data)
    if request.param == "vllm":
        made = VllmEngine(config, chat.model_config, torch.float32, MAX_LEN)
    else:
        made = TransformersEngine(open_model(models("padded")), chat.tokenizer, cluster.device)
    with closing(made):
        yield made


@pytest.fixture
def play(engine, models):
    def run(env, *overrides, rows=("ask",), count=1, timeout_s=30, grader=None):
        config = configure(models("padded"), "rollout={env: 'own:env', max_turns: 3}", *overrides)
        chat = ChatTokenizer(config.model, config.data)
        chat.tokenizer = make_tokenizer(FORGETFUL)
        envs = Environments(env, timeout_s) if env else load_environments(config, grader)
        sampling = Sampling(config.rollout.max_new_tokens, 2.0, stop_ids=chat.stop_ids)
        problems = [Problem(row, "made", None, row, None, {"name": row}) for row in rows]
        prompts = {p.instance_id: Prompt(p, chat.opening(p).ids) for p in problems}
        sampler = Sampler(engine, EpisodeContext(config, chat, envs, sampling, MAX_LEN, 0), grader)
        groups = sampler.sample(prompts, count)
        return chat, [t for group in groups for t in group.trajectories]

    return run


class Echo:
    reply = "<think>hm</think>more"

    def __init__(self, problem):
        self.name, self.steps = problem.instance_id, 0

    def reset(self):
        return [{"role": "user", "content": f"start {self.name}"}]

    def step(self, text):
        self.steps += 1
        return [{"role": "user", "content": self.reply}], False, {"reward": self.steps, "n": 7}


def spans(trajectory):
    pairs = zip(trajectory.loss_mask.tolist(), trajectory.response_ids.tolist(), strict=True)
    return [[token for _, token in span] for _, span in groupby(pairs, key=lambda pair: pair[0])]


def test_each_turn_extends_the_last_and_only_sampled_tokens_carry_loss(play, models):
    """Random bytes would not survive being decoded and encoded again."""
    chat, episodes = play(Echo, "rollout.max_new_tokens=40", count=12)
    model, closed_by_itself = open_model(models("padded")), set()
    for t in episodes:
        reason = "max_turns" if t.response_ids[-1] in (END, EOS) else "length"
        assert (t.num_turns, t.finish_reason, t.grade.score) == (3, reason, 3)
        assert t.exchange.out_of_turns
        assert t.grade.extras == {"n": 7} and t.grade.correct
        assert chat.decode(t.exchange.opening.ids.tolist()) == "[user]start ask<end>\n[assistant]"
        parts = spans(t)
        for said, between in zip(parts[:-1:2], parts[1::2], strict=True):
            end = "" if said[-1] in (END, EOS) else "<end>"
            assert chat.decode(between) == f"{end}\n[user]more<end>\n[assistant]"
            assert len(said) == 40 or said[-1] in (END, EOS)
            closed_by_itself.add(not end)
        turns = np.repeat([0, 0, 1, 1, 2], list(map(len, parts)))
        assert t.exchange.turns.tolist() == turns.tolist()
        assert [m["content"] for m in t.exchange.messages[::2]] == [
            chat.response_text(said) for said in parts[::2]
        ]
        expected = plain_scores(model, t.exchange.opening.ids, t.response_ids, 2.0)[0].detach()
        assert t.rollout_logprobs[t.loss_mask] == pytest.approx(expected[t.loss_mask], abs=1e-4)
    assert closed_by_itself == {True, False}
    assert any((np.array(spans(t)[0]) >= VOCAB).any() for t in episodes)
    assert len({tuple(said[:5]) for t in episodes for said in spans(t)[::2]}) == 36


@pytest.mark.parametrize(
    ("reply", "limit", "turns", "most"),
    [("x" * 1000, "null", 1, 10), ("x", 40, 2, 40), ("x" * 235, "null", 2, MAX_LEN - 28)],
)
def test_the_limits_of_a_turn_and_of_an_episode_are_separate(play, reply, limit, turns, most):
    """A reply beyond the context, the episode's own limit, and a nearly full context.

    The prompt has 28 tokens.
    """
    env = type("Long", (Echo,), {"reply": reply})
    settings = "rollout.max_new_tokens=10", f"rollout.max_episode_tokens={limit}"
    _, episodes = play(env, *settings, count=4)
    assert {t.finish_reason for t in episodes} == {"length"}
    assert max(t.num_turns for t in episodes) == turns
    assert max(len(t.response_ids) for t in episodes) == most
    assert all(t.loss_mask[-1] and max(map(len, spans(t)[::2])) <= 10 for t in episodes)


def test_a_loop_ends_the_episode(play, monkeypatch):
    """Otherwise a later turn's reason would hide it."""
    monkeypatch.setattr("glassloop.rollout.turn.is_loop", lambda ids: True)
    _, episodes = play(Echo, "rollout={loop_tokens: 8, max_new_tokens: 20}", count=4)
    looped = [t for t in episodes if len(spans(t)[0]) == 8]
    assert looped and {(t.finish_reason, t.num_turns) for t in looped} == {("loop", 1)}


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_slow_tool_holds_up_no_other_episode(play, kind):
    """The slow one's first step returns only when the other has closed."""
    released, closed = threading.Event(), []

    class Plain(Echo):
        def step(self, text):
            assert self.name == "quick" or released.wait(60)
            return super().step(text)

        def close(self):
            closed.append(self.name)
            released.set()

    class Async(Plain):
        async def reset(self):
            return "hello"

        async def step(self, text):
            while self.name == "slow" and not released.is_set():
                await asyncio.sleep(0.01)
            return Echo.step(self, text)

    env = Plain if kind == "plain" else Async
    _, episodes = play(env, "rollout.max_new_tokens=4", rows=("slow", "quick"))
    assert closed == ["quick", "slow"] and [t.num_turns for t in episodes] == [3, 3]
    assert episodes[0].exchange.seconds > episodes[1].exchange.seconds


def test_episodes_beyond_the_limit_wait_and_play_the_same(play):
    """An episode keeps one thread for all its calls."""
    playing, counts = set(), []

    class Counted(Echo):
        def reset(self):
            playing.add(self)
            counts.append(len(playing))
            self.thread = threading.current_thread()
            return super().reset()

        def close(self):
            assert threading.current_thread() is self.thread
            playing.remove(self)

    settings, rows = "rollout={max_new_tokens: 3, max_turns: 2}", ("a", "b", "c")
    _, few = play(Counted, settings, "rollout.max_concurrent_episodes=3", rows=rows, count=4)
    assert max(counts) == 3 and len(counts) == 12 and not any(t.exchange.errors for t in few)
    _, at_once = play(Counted, settings, rows=rows, count=4)
    assert [t.response_ids.tolist() for t in few] == [t.response_ids.tolist() for t in at_once]


def test_a_thread_that_cannot_start_names_the_limit(play):
    before = threading.stack_size(2**46)
    try:
        with pytest.raises(Halt, match=r"Lower rollout\.max_concurrent_episodes"):
            play(Echo)
    finally:
        threading.stack_size(before)


def test_a_failing_environment_ends_its_own_episode_and_is_counted(play):
    released, closed = threading.Event(), []

    class Troubled(Echo):
        def reset(self):
            if self.name == "early":
                raise KeyError("no start")
            return "y" * 400 if self.name == "huge" else None

        def step(self, text):
            if self.name == "hangs":
                released.wait(60)
            if self.name == "sleeps":
                return asyncio.sleep(60)
            if self.name == "exits":
                raise SystemExit(3)
            answers = {"nonsense": 5, "bad": ([3], False, {}), "nan": ([], 1, {"reward": np.nan})}
            return answers.get(self.name, ([], True, {"reward": 1, "tool_errors": 2}))

        def close(self):
            closed.append(self.name)

    expected = {
        "early": ("error", 0, 1, 0, "raised KeyError: 'no start'"),
        "exits": ("error", 1, 1, 0, "raised SystemExit"),
        "nonsense": ("error", 1, 1, 0, "not (messages, done, info)"),
        "bad": ("error", 1, 1, 0, "not a list of"),
        "hangs": ("timeout", 1, 0, 1, "timed out after 2 s"),
        "sleeps": ("timeout", 1, 0, 1, "timed out after 2 s"),
        "nan": ("length", 1, 0, 0, "not a finite number"),
        "huge": ("error", 0, 1, 0, "data.max_prompt_tokens"),
        "fine": ("length", 1, 2, 0, None),
    }
    _, episodes = play(Troubled, "rollout.max_new_tokens=1", rows=tuple(expected), timeout_s=2)
    assert set(closed) - {"sleeps"} == expected.keys() - {"hangs", "sleeps"}
    released.set()
    for t, (*stats, message) in zip(episodes, expected.values(), strict=True):
        assert [t.finish_reason, t.num_turns, t.exchange.errors, t.exchange.timeouts] == stats
        assert message in t.grade.error if message else t.grade.error is None
    assert [t.grade.score for t in episodes] == [None] * 8 + [1]


def test_tools_and_contents_may_come_in_other_forms(play):
    def add(a: int):
        """Adds.

        Args:
            a: A number.
        """

    class Other(Echo):
        reply = {"sum": 3}  # noqa: RUF012

        def reset(self):
            return {"role": "user", "content": [{"type": "text", "text": "hello"}]}

        async def tools(self):
            return [add] if self.name == "good" else [{"type": int}]

    _, (good, bad) = play(Other, "rollout.max_new_tokens=1", rows=("good", "bad"))
    text = good.exchange.opening.messages[0]["content"]
    assert '"name": "add"' in text and text.endswith("\n\nhello")
    assert "not JSON serializable" in bad.grade.error
    _, (t,) = play(type("NoTools", (Other,), {"tools": None}), "rollout.max_new_tokens=1")
    assert t.exchange.messages[1]["content"] == '{"sum": 3}'


def test_an_interrupted_rollout_closes_its_environments(play, engine, monkeypatch):
    made, closed = [], []

    class Held(Echo):
        def __init__(self, problem):
            super().__init__(problem)
            made.append(self)
            time.sleep(0.3 * (len(made) == 5))  # the stop comes while this one is being made

        def close(self):
            closed.append(self)

    def interrupt(request):
        raise KeyboardInterrupt

    monkeypatch.setattr(engine, "submit", interrupt)
    with pytest.raises(KeyboardInterrupt):
        play(Held, count=5)
    assert len(made) == len(closed) == 5


def test_retry_gives_feedback_and_halves_the_score_with_each_try(play, tmp_path):
    (tmp_path / "even.py").write_text(
        "def even(response, answer, row):\n"
        "    return {'reward': len(response) % 2 == 0, 'feedback': 'It is odd.'}"
    )
    settings = f"reward.name={tmp_path}/even.py:even", "rollout={env: retry, max_new_tokens: 9}"
    with Grader(configure("unused", *settings).reward) as grader:
        _, episodes = play(None, *settings, count=40, grader=grader)
    for t in episodes:
        even = [len(m["content"]) % 2 == 0 for m in t.exchange.messages[::2]]
        assert not any(even[:-1]) and (even[-1] or len(even) == 3)
        assert (t.grade.score, t.grade.correct) == (even[-1] / 2 ** (len(even) - 1), even[-1])
        assert t.grade.extras["first_try"] == even[0]
        assert {m["content"] for m in t.exchange.messages[1::2]} <= {"Wrong. It is odd. ask"}
    assert {t.grade.score for t in episodes} == {1, 0.5, 0.25, 0}


@pytest.mark.parametrize(
    ("paid", "score"), [(0.25, 0.25), ({"reward": 2, "left": 1}, 2), (None, 3)]
)
def test_an_environment_may_score_an_episode_that_ran_out_of_turns(play, paid, score):
    class Paying(Echo):
        def on_limit(self):
            return paid

    _, (t,) = play(Paying, "rollout.max_new_tokens=5")
    assert t.exchange.out_of_turns and t.grade.score == score


def test_the_calculator_answers_a_call(play, monkeypatch):
    """A random model calls nothing, so its first turn is read as a call."""
    texts = iter(
        ['<tool_call>{"name": "calculator", "arguments": {"expression": "6*7"}}</tool_call>']
    )
    monkeypatch.setattr(ChatTokenizer, "response_text", lambda *_: next(texts, "done"))
    offered = []  # The tools' description would fill the context, so it is left out.
    monkeypatch.setattr(
        "glassloop.rollout.chat._with_tools", lambda said, tools: offered.extend(tools) or said
    )
    chat, (t,) = play(None, "rollout={env: calculator, max_new_tokens: 3}")
    assert t.num_turns == 2 and "[tool]42<end>" in chat.decode(spans(t)[1])
    assert offered[0]["function"]["name"] == "calculator"
