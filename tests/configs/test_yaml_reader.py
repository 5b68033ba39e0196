"""A long config gives the values and lines that a short one does, and a short error."""

import json

import pytest

from glassloop import UserError, load_config
from glassloop.configs import yaml_reader

PADDING = "\n" + "#" * yaml_reader.LONG


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "c.yaml").write_text(text)
        return load_config(tmp_path / "c.yaml", ["model.name=m"])

    return load


@pytest.mark.parametrize("padding", ["", PADDING], ids=["short", "long"])
@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[007, 1e-6, off, 2025-01-31, ~, 1_000]", ["007", 1e-6, "off", "2025-01-31", None, 1000]),
        ("{a:, f.py:g: 1}", {"a": None, "f.py:g": 1}),
        ("[&a {k: 1}, {<<: *a, j: 2}]", [{"k": 1}, {"k": 1, "j": 2}]),
        (r"""["\ud83e\udd67", "\\ud83e", '\ud83e']""", ["\ud83e\udd67", r"\ud83e", r"\ud83e"]),
        ("|-\n \n  After a line of one space", "\nAfter a line of one space"),
        ("[s?.jsonl]", ["s?.jsonl"]),
        ("|\n  \tif x:\n  é\n", "\tif x:\né\n"),
    ],
    ids=lambda given: str(given)[:10],
)
def test_values(load, text, value, padding):
    assert load(f"data.template_args.x: {text}{padding}").data.template_args == {"x": value}


def test_the_most_values_and_levels_are_taken(load, monkeypatch):
    monkeypatch.setattr(yaml_reader, "MAX_VALUES", 102)
    assert len(load(f"data.train: [{'a, ' * 100}]{PADDING}").data.train) == 100
    with pytest.raises(UserError, match="over 102 values"):
        load(f"data.train: [{'a, ' * 101}] : not read {PADDING}")
    assert load(f"data.template_args.x: {'[' * 49}{']' * 49}{PADDING}")
    with pytest.raises(UserError, match="over 50 levels"):
        load(f"data.template_args.x: {'[' * 50}{']' * 50}{PADDING}")


ROW = json.dumps({"question": "🥧" * 1000})
WRONG = {
    "a: 1\n" + "#\n" * 9000 + "b: c: d": "line 9002: mapping values",
    "a: 1\n" + "#\n" * 9000 + "a: 2": "line 9002: a is set twice",
    f"model: !!python/object/apply:os.getcwd []{PADDING}": "not valid YAML, line 1",
    f"{ROW}\n" * 9: "not valid YAML, line 2:",
    "q,a\n" * 9000: "must hold sections",
    "".join(f"k{n}: 1\n" for n in range(2000)): "(?s)key k0.*1,960 more keys",
    "trainer:\n" + "".join(f"  k{n}: 1\n" for n in range(2000)): "Unknown key trainer",
    f"run.seed: [{'1, ' * 9000}]": r"Bad value \[1, 1, .* for run.seed",
    f"run.seed: {'x' * 9000}": "Bad value 'xxx.* for run.seed",
    f"run.seed: *{'x' * 9000}": "line 1: found undefined alias",
    f"? {'k' * 9000}\n: 1": "Unknown key kkk",
    f"extends: [[{'1, ' * 9000}]]": "no config file",
}


@pytest.mark.parametrize("text", WRONG, ids=WRONG.values())
def test_a_long_mistake_gets_a_short_message(load, text):
    with pytest.raises(UserError, match=WRONG[text]) as caught:
        load(text)
    assert len(str(caught.value)) < (3000 if "more keys" in WRONG[text] else 600)


@pytest.mark.parametrize("ending", ["", "=1", "=[", "." * 60 + "=1"])
def test_a_long_argument_gets_a_short_message(ending):
    for arguments in ([None, ["model.name=m", "x" * 9000 + ending]], ["x" * 9000 + ending]):
        with pytest.raises(UserError) as caught:
            load_config(*arguments)
        assert len(str(caught.value)) < 600
