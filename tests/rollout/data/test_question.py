"""From a row's columns to its whole prompt."""

import json
import logging
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassloop.configs.loader import load_config
from glassloop.configs.schema import DataConfig
from glassloop.errors import UserError
from glassloop.rollout.data.options import lettered, options_of, shows_options
from glassloop.rollout.data.problems import load_problems

GASES = ["Neon", "Tin", "Argon", "Xenon"]
LETTERED = "A. Neon\nB. Tin\nC. Argon\nD. Xenon"
USER = {"role": "user", "content": "Which?"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO)


def load(*rows, need_prompt=True, **settings):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return list(load_problems(["a.jsonl"], DataConfig(**settings), False, need_prompt))


def warnings(caplog):
    return " ".join(r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING)


def keyed(keys):
    return dict(zip(keys, GASES, strict=True))


@pytest.mark.parametrize(
    "columns",
    [
        {"options": GASES},
        {"Choices": json.dumps(GASES)},
        {"choices": "['Neon' 'Tin'\n 'Argon' \"Xenon\"]"},
        {"choices": f"{{'text': array({GASES}, dtype=object)}}"},
        {"endings": [*GASES, None]},
        {"metadata": {"choices": GASES}},
        {"choices": {"text": GASES, "label": list("1234")}},
        {"choices": {"text": GASES[::-1], "label": list("DCBA")}},
        {"choices": [{"label": key, "text": text} for key, text in keyed("ABCD").items()]},
        {"options": dict(reversed(keyed("ABCD").items())) | {"E": None}},
        {"options": ["(A)Neon", "(B)Tin", "(C)Argon", "(D)Xenon"]},
        {"options": "a ) Neon , b ) Tin , c ) Argon , d ) Xenon"},
        {"options": LETTERED},
        keyed("ABCD") | {"E": ""},
        keyed("abcd") | {"answer": "b"},
        keyed(["opa", "opb", "opc", "opd"]),
        keyed(["Option 1", "Option 2", "Option 3", "Option 4"]),
        keyed(["ending0", "ending1", "ending2", "ending3"]),
    ],
    ids=str,
)
def test_options_reach_the_prompt_from_each_layout(columns, caplog):
    (problem,) = load({"question": "Which?"} | columns)
    assert options_of(problem.row) == GASES
    assert problem.prompt == f"Which?\n\n{LETTERED}"
    assert "also gets the options" in caplog.text and not warnings(caplog)


def test_a_question_that_holds_its_own_choices():
    choices = [{"label": key, "text": text} for key, text in keyed("ABCD").items()]
    (problem,) = load({"question": {"stem": "Which?", "choices": choices}, "answerKey": "B"})
    assert (problem.prompt, problem.answer) == (f"Which?\n\n{LETTERED}", "B")


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"a": 3, "b": 4, "answer": 7}, []),
        ({"A": 60, "B": 60, "C": 60, "answer": "180"}, []),
        ({"answer1": "7", "answer2": "seven"}, []),
        ({"options": {"temperature": 1, "seed": 2}}, []),
        ({"options": ["x", None, 0]}, ["x", "", "0"]),
        ({"options": ["A. thaliana", "E. coli"]}, ["A. thaliana", "E. coli"]),
    ],
)
def test_what_only_resembles_options_or_their_letters(row, options):
    assert options_of(row) == options


@pytest.mark.parametrize(
    ("question", "is_shown"),
    [
        ("Which?\nA: 1\nB: 2", True),
        (r"Which? $\textbf{(A) }1 \qquad \textbf{(B) }2$", True),
        ("Which? a) 2 b) 1", True),
        ("If a-1 = b-2 and f(x) 1, g(y) 2, what is b - a?", False),
        ("Is 1 + 1 equal to 1 or 2?", False),
        ("A. Tin melts. B. Neon glows. How many are true?", False),
    ],
)
def test_options_are_added_unless_the_prompt_letters_them(question, is_shown):
    (problem,) = load({"question": question, "options": [1, 2]})
    assert problem.prompt == question + "\n\nA. 1\nB. 2" * (not is_shown)


@given(st.lists(st.text("ab1 .,'\"\\é", min_size=1).map("x{}x".format), min_size=2, max_size=26))
def test_options_survive_a_table_cell_and_are_never_added_twice(options):
    for cell in (json.dumps(options), repr(options), str(pd.Series(options).to_numpy(object))):
        assert options_of({"options": cell}) == options
    assert shows_options(f"Which?\n\n{lettered(options)}", options)


def test_a_passage_and_starter_code_surround_the_question():
    row = {"passage": ["One.", "Two."], "question": "Which?", "starter_code": "def f():\n"}
    whole, bare = load(row, {"passage": "One.", "question": "One.  Which?", "starter_code": ""})
    assert whole.prompt == "One.\nTwo.\n\nWhich?\n\n```\ndef f():\n```"
    assert bare.prompt == "One.  Which?"


def test_messages_and_environments_get_only_the_options(caplog):
    row = {"context": "A secret.", "options": GASES}
    assert load(row | {"prompt": [USER]})[0].prompt == [USER | {"content": f"Which?\n\n{LETTERED}"}]
    assert load(row | {"prompt": "Which?"}, need_prompt=False)[0].prompt == f"Which?\n\n{LETTERED}"
    assert warnings(caplog).count("does not see them: context.") == 2


@pytest.mark.parametrize(
    "column",
    [
        {"premise": "Rain."},
        {"context": {"title": ["Tin"], "sentences": [["It melts."]]}},
        {"options": "Neon|Tin"},
        {"Incorrect Answer 1": "Neon"},
        {"vorgeschichte": "Ein Glas enthält genau drei Stifte."},
        {"image": {"path": "a.png"}},
    ],
    ids=str,
)
def test_a_column_that_the_question_may_need_is_named_even_in_one_row(column, caplog):
    rows = [{"question": "Which?"}] * 300
    assert load(*rows[:299], rows[0] | column, rows[0])[299].prompt == "Which?"
    assert f"does not see them: {next(iter(column))}." in warnings(caplog)


def test_solutions_and_labels_are_neither_shown_nor_named(caplog):
    prose = "First add the two numbers, and then halve them."
    names = ["solution", "rationale", "privileged_context", "teacher_prompt", "source_url"]
    row = {"question": "Which?", "answer": "1", "level": "Level 2"} | dict.fromkeys(names, prose)
    assert load(row)[0].prompt == "Which?" and not caplog.text


HELPERS = (
    "from typing import *\ninf = float('inf')\nclass Node:\n    def f(self):\n        return 1"
)
STUB = 'import math\n\ndef area(r):\n    """The area of a circle."""\n'


def test_helper_code_is_not_the_prompt_but_a_stub_is():
    rows = [{"prompt": text, "query": "Do it."} for text in (HELPERS, STUB, "import tax is 5%")]
    assert [p.prompt for p in load(*rows)] == ["Do it.", STUB, "import tax is 5%"]
    assert load(rows[0], prompt_key="prompt")[0].prompt == HELPERS


TESTS = ["assert set(double([4])) == {8}", "assert double([]) == []"]


@pytest.mark.parametrize(
    ("text", "columns", "added"),
    [
        ("Now double each.", {}, f"\n\nYour code should pass tests like this one:\n{TESTS[0]}"),
        ("Do it.", {"test_list": TESTS[:1]}, "\n\nThe tests call it like this:\ndouble([4])"),
        ("Do it.", {"entry_point": "double"}, "\n\nThe tests call `double`."),
        ("Write `double`.", {}, ""),
        ("Write double(xs).", {"entry_point": "Solution().double"}, ""),
    ],
)
def test_the_prompt_names_the_function_that_the_tests_call(text, columns, added, caplog):
    row = {"text": text, "code": "def double(xs): return [2 * x for x in xs]", "test_list": TESTS}
    assert load(row | columns)[0].prompt == text + added and not warnings(caplog)


def test_a_format_that_hides_the_function_or_the_options_is_warned_of(caplog):
    load({"text": "Do it.", "test_list": TESTS, "choices": GASES}, prompt_format="{text}")
    assert "does not see them: choices, test_list." in warnings(caplog)


ROW = {"q": "{a}?", "a": 0, "Long name": None, "info": '{"n": [1]}', "choices": GASES, "answer": 1}


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("{q} {A}{long name} {info.n}", "{a}? 0 [1]"),
        ("{q}\n{options}", f"{{a}}?\n{LETTERED}"),
        ("{choices}", LETTERED),
        (r"{a} \boxed{} \boxed{answer} \frac{a}{q} x^{a}", None),
        (r'{a} \frac{1}{\sqrt{2}} {"answer": {"n": 1}} {1, 2} } {', None),
        (r"\boxed{{}} {{q}} \sqrt{{{a}}}", r"\boxed{} {q} \sqrt{0}"),
    ],
)
def test_a_format_fills_in_columns_and_keeps_other_braces(text, prompt):
    assert load(ROW, prompt_format=text)[0].prompt == (prompt or "0" + text[3:])


@pytest.mark.parametrize("field", ["answr", "q.__class__", "q!r", "a:>9", "choices[0]"])
def test_a_format_reads_nothing_but_columns(field):
    with pytest.raises(UserError, match=r"no row has the column .*q, a, Long name"):
        load(ROW, prompt_format=f"{{q}} {{{field}}}")


def test_a_format_must_give_each_row_a_question():
    with pytest.raises(UserError, match="names no column"):
        load(ROW, prompt_format="{{q}}")
    with pytest.raises(UserError, match=r"row 2: the prompt \(data.prompt_format\) is missing"):
        load(ROW, {"q": " "}, prompt_format="Solve: {q}")


def test_a_format_joins_instruction_and_input_as_the_error_says():
    row = {"instruction": "Add.", "input": "3, 4"}
    with pytest.raises(UserError) as error:
        load(row)
    override = str(error.value).partition("with ")[2].partition(", or")[0].replace("'", "")
    text = load_config(None, ["model.name=m", override]).data.prompt_format
    assert load(row, prompt_format=text)[0].prompt == "Add.\n\n3, 4"


def test_a_format_rewrites_the_last_user_message():
    system = {"role": "system", "content": "Be brief."}
    (problem,) = load({"prompt": [system, USER], "n": 2}, prompt_format="{n}. {prompt} Box it.")
    assert problem.prompt == [system, USER | {"content": "2. Which? Box it."}]


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        (["data.prompt_format={q}"], "Quote it twice"),
        ([r'data.prompt_format="{q} \boxed{}"'], "each backslash twice"),
        (["data.prompt_format=A {q}", "data.prompt_key=q"], "Set one of them to null"),
    ],
)
def test_a_format_that_yaml_changed_is_refused(overrides, fix):
    with pytest.raises(UserError, match=fix):
        load_config(None, ["model.name=m", *overrides])


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def test_tools_and_template_arguments_lose_parquets_padding():
    given = [([tool("f", x={"type": "string"})], {"a": False}), ([tool("g", y={"n": 1})], {"b": 1})]
    rows = [{"prompt": [USER], "tools": t, "chat_template_kwargs": k} for t, k in given]
    pq.write_table(pa.Table.from_pylist([*rows, {"prompt": [USER]}]), "a.parquet")
    problems = load_problems(["a.parquet"], DataConfig(), False)
    assert [(p.tools, p.template_args) for p in problems] == [*given, ([], {})]


def test_tools_as_json_text_or_as_bare_functions(caplog):
    full = tool("f", x={"default": None})
    cells = [json.dumps([full]), [json.dumps(full)], json.dumps(full["function"])]
    rows = [{"prompt": "Q", "tools": cell, "chat_template_kwargs": '{"a": 1}'} for cell in cells]
    assert [(p.tools, p.template_args) for p in load(*rows)] == [([full], {"a": 1})] * 3
    assert load({"prompt": "Q", "tools": "[]"})[0].tools == [] and not warnings(caplog)
    assert load({"prompt": "Q", "tools": ["search"]})[0].tools == []
    assert "does not get tools" in warnings(caplog)


def test_a_final_assistant_message_is_removed_with_a_note_or_kept_as_the_prefill(caplog):
    opening = {"role": "assistant", "content": "First, "}
    rows = [{"prompt": [USER, opening]}] * 2
    kept = load(*rows, prefill=True)[0]
    assert (kept.prompt, kept.prefill, kept.completion, caplog.text) == (
        [USER],
        "First, ",
        None,
        "",
    )
    removed = load(*rows)[0]
    assert (removed.prompt, removed.prefill, removed.completion) == ([USER], "", "First, ")
    assert caplog.text.count("data.prefill=true") == 1
    with pytest.raises(UserError, match=r"data\.prefill cannot keep"):
        load({"prompt": [USER, opening | {"tool_calls": [{}]}]}, prefill=True)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER | {"content": "<image>Which?"}], "images": [{"path": "a.png"}]},
        {"question": "See <image 1>.", "image_1": "a.png"},
        {"prompt": [USER | {"content": [{"type": "image", "text": "", "image": "a.png"}]}]},
        {"prompt": [USER | {"images": ["a.png"]}]},
    ],
)
def test_images_are_refused(row):
    about_markup = {"prompt": "What does SVG's <image> do?", "images": []}
    with pytest.raises(UserError, match=r"row 2: .*text only, without images"):
        load(about_markup, row)
