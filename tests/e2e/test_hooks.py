"""The user's own losses, estimators, metrics, rules and tools, and the mistakes made in them."""

import json

import numpy as np
import pytest
from support.tiny import configure, make_groups

from glassloop import Finding, ToolEnv, UserError, rule
from glassloop.advantages import assign_advantages
from glassloop.configs.schema import ObjectiveConfig
from glassloop.metrics.batch import batch_of
from glassloop.metrics.custom import measured
from glassloop.metrics.diagnosis.doctor import Doctor
from glassloop.metrics.report.charts import lay_out
from glassloop.scripts.cli import main
from glassloop.trajectory import Grade

CODE = """
import glassloop

def doubled(rewards, trajectories):
    return [2 * r + t.repetition_id for r, t in zip(rewards, trajectories)]
def short(rewards, trajectories): return rewards[1:]
def nan(rewards, trajectories): return [float("nan")] * len(rewards)
def nothing(rewards, trajectories): pass
def bare(): pass
def plain(history): yield

def sequence(tokens, config):
    return (tokens.sequence_sum(tokens.logprobs) / 30) ** 2 - tokens.entropy
def on_policy(tokens, config):
    return tokens.logprobs * (tokens.rollout_logprobs - tokens.ref_logprobs)
def mean(tokens, config): return tokens.logprobs.mean()

@glassloop.rule("a")
def mismatch(history): yield
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return tmp_path / "mine.py"


def test_an_estimator_sees_only_the_samples_that_have_a_reward(code):
    (group,) = make_groups([[1, 1, 0, 1]])
    group.trajectories[1].grade = Grade(error="failed")
    assign_advantages(group, configure("m", f"objective.advantage={code}:doubled"))
    assert [t.advantage for t in group.trajectories] == [2, 0, 2, 5]


@pytest.mark.parametrize("name", ["short", "nan", "nothing"])
def test_nonsense_from_an_estimator_never_reaches_the_loss(code, name):
    with pytest.raises(UserError, match="finite number for each of the 3"):
        assign_advantages(
            make_groups([[1, 0, 1]])[0], configure("m", f"objective.advantage={code}:{name}")
        )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("objective.advantage={}:bare", "def bare(rewards, trajectories)"),
        ("objective.policy_loss={}:sequense", "Did you mean sequence?"),
        ("objective.policy_loss=cispo", "path.py:callable"),
        ("metrics.custom={}:bare", "def bare(trajectory)"),
        ("metrics.rules={}:plain", "@glassloop.rule"),
        ("metrics.rules=['{0}:mismatch', '{0}:mismatch']", "already a rule called mismatch"),
    ],
)
def test_a_hook_is_checked_before_anything_loads(code, capfd, setting, message):
    assert main(["train", "model.name=./absent", setting.format(code)]) == 2
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_a_loss_may_span_chunks_use_the_entropy_and_ignore_advantages(
    cluster, models, code, monkeypatch
):
    from support.updates import ADVANTAGES, assert_plain_gradient, start

    def plainly(cur, old, roll, ref, entropy, advantage, o):
        return (cur.sum() / 30) ** 2 - entropy

    monkeypatch.setattr("support.plain.sample_losses", plainly)
    settings = f"objective={{policy_loss: '{code}:sequence', importance: none}}"
    both = start(cluster, models(), settings, "train.micro_batch_tokens=40")
    assert_plain_gradient(*both, make_groups(ADVANTAGES))
    with pytest.raises(UserError, match="a loss for each token"):
        start(cluster, models(), f"objective.policy_loss={code}:mean")
    # Start-up tries a loss only on what this run can give it, which is never an off-policy step.
    start(cluster, models(), f"objective={{policy_loss: '{code}:on_policy', kl_coef: 1}}")


def test_a_metric_may_skip_samples_and_never_counts_replies():
    groups = make_groups([[1, 0, 1]], seed=1)
    samples = groups[0].trajectories
    samples[0].loss_mask[0] = False
    batch = batch_of(groups, ObjectiveConfig(), 8)
    numbers = measured("k", lambda t: t.repetition_id or None, samples).values(batch)
    np.testing.assert_equal(numbers, [np.nan, 1, 2])
    tokens = measured("k", lambda t: t.response_ids, samples).values(batch)
    np.testing.assert_equal(tokens, np.concatenate([t.response_ids for t in samples])[1:])
    with pytest.raises(ValueError, match="100 values"):
        measured("k", lambda t: np.zeros(100), samples).values(batch)


def test_a_metric_s_splits_share_its_chart():
    (chart,) = lay_out(["custom/x", "custom/correct/x", "custom/sums/late/x"])
    assert [line["split"] for line in chart["lines"]] == [
        "",
        "correctness",
        "category and position",
    ]


def test_a_rule_that_fails_silences_no_other(caplog):
    @rule("a")
    def broken(history):
        yield Finding("warn", "", "", "")

    @rule("a", steps=2)
    def sound(history):
        yield Finding("info", "Seen.", "", "", {"a": np.float32(history["a"].mean)})

    @rule("absent")
    def idle(history):
        yield Finding("info", "", "", "")

    doctor = Doctor(own=[broken, sound, idle]).read({"step": s, "a": s} for s in (1, 2, 3))
    saved = json.loads(json.dumps(doctor.as_json()))
    found = [(f["rule"], f["step"], f["evidence"]) for f in saved["findings"]]
    assert found == [("sound", 2, {"a": 1.5})]
    assert "severity" in saved["unjudged"]["broken"] and "absent" in saved["unjudged"]["idle"]
    assert caplog.text.count("The rule broken failed") == 1


def test_tools_get_checked_arguments_and_may_be_async():
    def scale(json: list[int], by: float = 2) -> dict:
        """Scale.

        Args:
            json: Numbers.
            by: A factor.
        """
        return {"scaled": [by * number for number in json]}

    async def ping() -> str:
        """Ping."""
        return "pong"

    def reply(name, **arguments):
        call = json.dumps({"name": name, "arguments": arguments})
        return ToolEnv(scale, ping).step(f"<tool_call>{call}</tool_call>")[0][0]["content"]

    assert reply("scale", json=[1, "2"]) == '{"scaled": [2, 4]}'
    assert reply("ping") == "pong"
    for wrong in ({}, {"json": "many"}, {"json": [], "more": 1}):
        assert "Wrong arguments" in reply("scale", **wrong)
    assert "ping takes" in reply("pong") and "scale takes" in reply("pong")
