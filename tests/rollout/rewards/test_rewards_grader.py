import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from glassloop.configs.schema import RewardConfig
from glassloop.errors import UserError
from glassloop.rollout.rewards.grader import Grader
from glassloop.trajectory import Grade, Problem

# The response is the Python that the reward runs.
REWARDS = """
import asyncio, os, re, subprocess, sys, time
import numpy as np
from sibling import HALF

def run(response, answer, row):
    return eval(response)

async def later(response, answer, row):
    await asyncio.sleep(0)
    return {"reward": HALF, "pred": "later", "size": len(row)}

def stuck(path):
    child = subprocess.Popen(["sleep", "60"])
    with open(path, "w") as file:
        print(os.getpid(), child.pid, file=file)
    re.match("(a+)+$", "a" * 40 + "b")  # never releases the GIL

def narrow(completion):
    return 1
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    (folder / "sibling.py").write_text("HALF = 0.5")
    (folder / "mine.py").write_text(REWARDS)
    (folder / "broken.py").write_text("import no_such_package")
    (folder / "dies.py").write_text("import os; os._exit(3)")
    return folder / "mine.py"


@pytest.fixture(scope="module")
def grader(file):
    by_source = {
        "mix": {f"{file}:later": 0.2, f"{file}:run": 2},
        "module": "glassloop.rollout.data.tasks:basics_reward",
        "letters": "choice",
    }
    with Grader(RewardConfig(name=f"{file}:run", by_source=by_source, workers=1)) as grader:
        yield grader


def problem(source="any", answer="5", **row):
    return Problem("7", source, None, "?", answer, row)


def grade(grader, response, **fields):
    return grader.submit(problem(**fields), response).result(30)


def eventually(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pids_in(path):
    eventually(lambda: path.exists() and path.read_text().endswith("\n"))
    return path.read_text().split()


def ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ("0.5", Grade(0.5, True)),
        ("np.float32(0.25)", Grade(0.25, False)),
        ("np.bool_(True)", Grade(1.0, True)),
        ("None", Grade()),
        ("{'reward': None, 'correct': True}", Grade()),
        ("{'reward': 1, 'correct': False, 'pred': answer}", Grade(1.0, False, "5")),
        ("{'reward': 0, 'feedback': row['hint']}", Grade(0.0, False, feedback="add")),
        ("{'reward': 0, 'a': True, 'b': np.nan, 'c': 'x'}", Grade(0.0, False, extras={"a": 1.0})),
        ("os.write(1, b'noise' * 50000) and print('more') or 1", Grade(1.0, True)),
        ("'torch' in sys.modules or 'pytest' in sys.modules", Grade(0.0, False)),
    ],
)
def test_what_a_reward_may_return(grader, returned, expected):
    assert grade(grader, returned, hint="add") == expected


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit(0)", "SystemExit"),
        ("os._exit(4)", "exited with code 4"),
        ("os.kill(os.getpid(), 9)", "Killed"),
        ("np.nan", "not a finite number"),
        ("10 ** 400", "not a finite number"),
        ("'1'", "not a finite number"),
        ("np.ones(2)", "not a finite number"),
        ("{'score': 1}", "without the key 'reward'"),
        ("{'reward': 1, 'correct': 'no'}", "not a bool"),
    ],
)
def test_a_failure_is_an_error_and_grading_goes_on(grader, code, cause):
    result = grade(grader, code)
    assert (result.score, result.correct, result.timed_out) == (None, None, False)
    assert cause in result.error
    assert grade(grader, "1").score == 1


def test_a_row_that_cannot_be_sent_is_an_error(grader):
    assert "pickle" in grade(grader, "1", column=(x for x in "ab")).error
    assert grade(grader, "1").score == 1


def test_a_mix_is_a_weighted_sum(grader):
    extras = {"size": 0, "later": 0.5}
    assert grade(grader, "{'reward': 1, 'pred': 'run'}", source="mix") == Grade(
        2.1, True, "run", extras=extras | {"run": 1}, parts={"later": 0.5, "run": 1}
    )
    # The heaviest part decides, so without its score there is no verdict.
    unjudged = Grade(0.1, None, "later", extras=extras, parts={"later": 0.5})
    assert grade(grader, "None", source="mix") == unjudged
    assert grade(grader, "{'reward': 0, 'correct': True}", source="mix").correct
    assert ":run raised" in grade(grader, "1 / 0", source="mix").error
    assert "not finite" in grade(grader, "1e308", source="mix").error


def test_each_source_has_its_reward(grader):
    assert grade(grader, "It is 5", source="module").correct
    assert grade(grader, "(B)", source="letters", answer="B").correct


def test_any_thread_may_submit(grader):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: grade(grader, str(i)).score, range(200))) == list(range(200))


def test_check(grader):
    problems = [problem("mix", None), problem("module"), problem("letters", "C")]
    grader.check(problems)
    with pytest.raises(UserError, match=r"'letters'.*Did you mean letter\?"):
        grader.check([*problems[:2], problem("letter")])
    with pytest.raises(UserError, match="answer 'salt' of row 7 in letters"):
        grader.check([*problems, problem("letters", "salt")])


def test_a_response_that_breaks_a_built_in_is_wrong_but_a_bad_gold_is_an_error():
    with Grader(RewardConfig(by_source={"any": "math"}, workers=1, timeout_s=1)) as grader:
        with pytest.raises(UserError, match="'other' has no reward"):
            grader.check([problem(), problem("other")])
        for answer in (None, " ", float("nan"), [], "She has some eggs and sells all the rest."):
            with pytest.raises(UserError, match=r"data\.answer_key"):
                grader.check([problem(answer=answer)])
        assert grade(grader, r"\boxed{\sqrt{25}}").correct
        assert grade(grader, r"\boxed{6}").score == 0
        raised = grade(grader, r"\boxed{x}", answer=r"\frac{0}{0}")
        assert (raised.score, raised.error) == (0, None) and "nan" in raised.feedback
        assert grade(grader, r"\boxed{6}", answer=None).error


@pytest.mark.parametrize("limit", [{"timeout_s": 0.5}, {"memory_mb": 1, "timeout_s": 60}])
def test_a_built_in_that_meets_a_limit_scores_0_and_the_rest_of_a_mix_counts(tmp_path, limit):
    (tmp_path / "r.py").write_text("def f(response, answer, row): return 1")
    mix = {"math": 1, f"{tmp_path}/r.py:f": 0.25}
    with Grader(RewardConfig(name=mix, workers=1, **limit)) as grader:
        result = grader.submit(problem(), r"\boxed{2^{2^{34}}}").result(120)
    assert (result.score, result.correct, result.error) == (0.25, False, None)
    assert result.timed_out == ("memory_mb" not in limit) and "not be checked" in result.feedback


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("maths", "Did you mean math?"),
        ("{}/absent.py:run", "does not exist"),
        ("{}/mine.py:rum", "Did you mean run?"),
        ("{}/mine.py:HALF", "no function called 'HALF'"),
        ("{}/mine.py:narrow", "def narrow(response, answer, row)"),
        ("{}/broken.py:run", "no_such_package"),
        ("{}/dies.py:run", "exited with code 3"),
    ],
)
def test_a_bad_reward_fails_at_once(file, name, message):
    with pytest.raises(UserError) as raised:
        Grader(RewardConfig(name=name.format(file.parent), workers=1))
    assert message in str(raised.value)


def test_a_deadline_kills_and_counts_only_the_reward_s_own_time(file, tmp_path, monkeypatch):
    slow = file.with_name("slow.py")
    slow.write_text(REWARDS + "time.sleep(0.9)")
    with Grader(RewardConfig(name=f"{slow}:run", workers=1, timeout_s=0.8)) as grader:
        monkeypatch.setenv("SET_LATER", "1")
        late = grader.submit(problem(), f"stuck('{tmp_path}/pids')")
        code = "time.sleep(0.3) or 'SET_LATER' not in os.environ"
        queued = [grader.submit(problem(), code) for _ in range(3)]
        assert late.result(30).timed_out and late.result().error.endswith(
            "run timed out after 0.8 s"
        )
        eventually(lambda: all(map(ended, pids_in(tmp_path / "pids"))))
        assert [future.result(30).score for future in queued] == [1, 1, 1]


@pytest.mark.parametrize("in_a_child", [False, True])
def test_a_reward_that_eats_memory_is_stopped(tmp_path, in_a_child):
    hog = "import time; held = b'x' * 2**28; time.sleep(20)"
    run = "subprocess.run([sys.executable, '-c', response])" if in_a_child else "exec(response)"
    (tmp_path / "r.py").write_text(
        f"import subprocess, sys\ndef f(response, answer, row):\n    {run}\n    return 1"
    )
    with Grader(RewardConfig(name=f"{tmp_path}/r.py:f", workers=1, memory_mb=100)) as grader:
        assert "reward.memory_mb" in grader.submit(problem(), hog).result().error
        assert grader.submit(problem(), "pass").result().score == 1


def test_a_reward_that_leaks_gets_a_new_process_and_loses_no_grade(tmp_path):
    (tmp_path / "r.py").write_text(
        "held = []\ndef f(response, answer, row):\n"
        "    held.append(b'x' * 2**22)\n    return len(held)"
    )
    with Grader(RewardConfig(name=f"{tmp_path}/r.py:f", workers=1, memory_mb=30)) as grader:
        scores = [grader.submit(problem(), "").result().score for _ in range(20)]
    assert scores.count(1) == 3 and max(scores) in (7, 8)


def test_closing_ends_the_work_and_settles_every_future(file, tmp_path):
    with Grader(RewardConfig(name=f"{file}:run", workers=1)) as grader:
        futures = [grader.submit(problem(), f"stuck('{tmp_path}/pids')") for _ in range(2)]
        pids = pids_in(tmp_path / "pids")
    grader.close()
    futures.append(grader.submit(problem(), "1"))
    assert {future.result(0).error for future in futures} == {"the grader was closed"}
    eventually(lambda: all(map(ended, pids)))


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent(file, tmp_path, signal_number):
    rows = tmp_path / "rows.jsonl"
    rows.write_text(f"""{{"response": "stuck('{tmp_path}/pids')"}}""")
    parent = subprocess.Popen(
        [sys.executable, "-m", "glassloop", "grade", rows, "--reward", f"{file}:run"],
        stderr=subprocess.PIPE,
        process_group=0,
        # A background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    pids = pids_in(tmp_path / "pids")
    os.killpg(parent.pid, signal_number)  # to the whole group, as a terminal sends Ctrl-C
    assert b"Traceback" not in parent.communicate(timeout=5)[1]
    eventually(lambda: all(map(ended, pids)))


def test_ranks_share_the_cores(file, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    for workers, expected in [(None, 1), (2, 2)]:
        with Grader(RewardConfig(name=f"{file}:run", workers=workers)) as grader:
            futures = [grader.submit(problem(), "time.sleep(0.1) or os.getpid()") for _ in range(4)]
            assert len({future.result(30).score for future in futures}) == expected


def test_a_few_unreadable_answers_pass_when_allowed(caplog):
    problems = [Problem(str(i), "s", None, "", gold, {}) for i, gold in enumerate([7, None, ""])]
    with Grader(RewardConfig(name="exact", workers=1, max_unreadable_answers=2)) as grader:
        grader.check(problems)
        assert "2 rows will count as reward errors" in caplog.text
        assert grader.submit(problems[1], "7").result().error
        with pytest.raises(UserError, match=r"row 1 .*max_unreadable_answers"):
            grader.check(problems * 2)
