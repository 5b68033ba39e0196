import json
import subprocess
import sys

import pytest

from glassloop.scripts.cli import main


@pytest.fixture
def grade(tmp_path, capfd):
    def run(rows, *flags):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        code = main(["grade", str(path), *flags])
        out, err = capfd.readouterr()
        return code, [json.loads(line) for line in out.splitlines()], err

    return run


def test_one_line_per_row_whatever_the_reward_does(grade, tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text(
        "print('loading')\ndef f(response, **_):\n  print(1)\n  return eval(response)"
    )
    responses = ["__import__('time').sleep(9)", "0.7", "1/0", "None", None, "{'reward': 1, 'n': 2}"]
    rows = [{"model": {"text": text}} for text in responses]
    flags = ["--response-key=model.text", "--timeout=0.5", "--threshold=0.8"]
    code, lines, err = grade(rows, "--reward", f"{reward}:f", *flags)
    assert code == 0
    assert [line["reward"] for line in lines] == [None, 0.7, None, None, None, 1]
    assert [line.get("timed_out") for line in lines] == [True, None, False, None, False, None]
    assert lines[-1] == {"reward": 1, "correct": True, "pred": None, "n": 2}
    assert "6 rows: 1 correct, 1 wrong, 1 not judged, 2 errors, 1 timeouts" in err


def test_the_summary_tells_of_a_built_in_that_ran_out_of_time(grade):
    rows = [{"response": r"\boxed{10^{10^{10}}}", "answer": "1"}]
    _, (line,), err = grade(rows, "--reward=math", "--timeout=0.5")
    assert line["timed_out"] and "1 wrong (1 for lack of time)" in err


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"responses": "1", "answer": "1"}, [], "Did you mean responses?"),
        ({"response": "1", "gold": "1"}, [], "--answer-key"),
        ({"response": "1", "answer": "1"}, ["--timeout=0"], "--timeout"),
    ],
)
def test_mistakes_exit_2(grade, row, flags, message):
    code, lines, err = grade([row], "--reward=exact", *flags)
    assert (code, lines) == (2, [])
    assert message in err


def test_the_command_imports_nothing_heavy():
    code = (
        "import sys, glassloop.scripts.grade; sys.exit(bool({'torch', 'sympy'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_word_problems_are_graded_against_worked_and_bare_answers(grade):
    responses = {
        "He buys 3 * 400 = <<3*400=1200>>1200 nails.\nA: 1200": True,
        "That costs $1,200.00 in all.\nA: 1,200": True,
        "First 1200 nails, then 1200 - 50 = <<1200-50=1150>>1150.\nA: 1150": False,
        "He buys 3 boxes and then": False,
    }
    golds = "3 boxes hold 3 * 400 = <<3*400=1200>>1200 nails.\nA: 1200", "1200"
    rows = [{"response": response, "answer": gold} for gold in golds for response in responses]
    _, lines, _ = grade(rows, "--reward=math")
    assert [line["correct"] for line in lines] == [*responses.values()] * 2


def test_fields_are_found_as_in_training_and_an_empty_response_is_wrong(grade):
    rows = [{"Response": text, "info": '{"gold": "yes"}'} for text in ("yes", "")]
    _, lines, _ = grade(rows, "--reward=exact", "--answer-key=info.gold")
    assert [(line["correct"], "error" in line) for line in lines] == [(True, False), (False, False)]
