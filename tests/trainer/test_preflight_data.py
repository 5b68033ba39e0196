"""What start-up does with the data: the validation limit, lengths and a checkpoint's record."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT
from support.tiny import configure

from glassloop.configs.loader import load_config
from glassloop.errors import UserError
from glassloop.rollout import prompts
from glassloop.rollout.data.survey import Problems
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.trainer.preflight import preflight
from glassloop.trajectory import Problem


def write(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(("limit", "kept"), [(1, "a0 b0 c0"), (6, "a0 a1 a2 b0 c0 c1")])
def test_the_validation_limit_skips_no_file(models, tmp_path, limit, kept):
    for name, size in {"a": 5, "b": 1, "c": 5}.items():
        rows = [{"prompt": f"{name}{n}", "answer": "1", "data_source": "s"} for n in range(size)]
        write(tmp_path / f"{name}.jsonl", rows)
    settings = f"data.eval={tmp_path}/*.jsonl", f"eval.max_prompts={limit}", f"run.dir={tmp_path}/r"
    rollout = "rollout={engine: transformers, max_new_tokens: 8}"
    config = configure(models(), *settings, rollout, "reward={name: exact, workers: 1}")
    with preflight(config, training=False) as checked:
        assert [prompt.problem.prompt for prompt in checked.task.eval] == kept.split()


def test_a_released_checkpoint_resumes_with_whole_prompts(tmp_path, monkeypatch, capfd):
    """The release ignored these columns, so its fingerprint is the same with them or without."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/version_1", tmp_path / "stored"))
    rows = [json.loads(line) for line in Path("rows.jsonl").read_text().splitlines()]
    for row in rows[3:]:
        row["context"] = "Too long. " * 500
    rows[0] |= {"options": ["x", "y"], "chat_template_kwargs": {"mood": "calm"}}
    write("rows.jsonl", rows)
    config = load_config("run/config.yaml", ["run.dir=run", "run.resume=true"])
    with preflight(config, training=True) as checked:
        train, state = checked.task.train, checked.start.state
        assert train.identity == "12 prompts with hash ed3a9f689624"
        assert len(train) == 3 and train[0].problem.prompt.endswith("A. x\nB. y")
        assert state.carried and max(state.carried) < 3
    assert "trained on the prompt column alone" in "".join(capfd.readouterr())

    # A checkpoint that is written now also notices a change in the other columns.
    stored = checked.start.checkpoint / "state.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"fixed": state.fixed}))
    write("rows.jsonl", [rows[0] | {"options": ["y", "x"]}, *rows[1:]])
    with pytest.raises(UserError, match="with options, passages"), preflight(config, training=True):
        pass


PLAIN = Problem("0", "made", None, "Hi", None, {})
EXTRAS = [
    {"tools": [{"type": "function", "function": {"name": "f", "description": "x" * 100}}]},
    {"template_args": {"mood": "x" * 100}},
    {"prefill": "x" * 100},
]


@pytest.mark.parametrize("extra", EXTRAS, ids=lambda extra: next(iter(extra)))
def test_the_fingerprint_covers_what_the_template_gets(models, extra):
    config = configure(models())
    chat = ChatTokenizer(config.model, config.data)
    sets = Problems([PLAIN]), Problems([replace(PLAIN, **extra)])
    assert len({prompts.Prompts(chat, one, 8, "data.train").full_identity for one in sets}) == 2


@pytest.mark.parametrize("extra", EXTRAS, ids=lambda extra: next(iter(extra)))
def test_the_length_limit_covers_what_the_template_gets(models, monkeypatch, extra):
    monkeypatch.setattr(prompts, "ALWAYS_COUNTED", 1)
    config = configure(models(), "data.max_prompt_tokens=90")
    chat = ChatTokenizer(config.model, config.data)
    longest = replace(PLAIN, prompt="x" * 400)
    found = prompts.Prompts(
        chat, Problems([longest, replace(PLAIN, **extra), PLAIN]), 8, "data.train"
    )
    assert [prompt.problem for prompt in found] == [PLAIN]
