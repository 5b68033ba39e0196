"""Score each row of a file with a reward, and print one JSON line per row, in order."""

import argparse
import json
import math
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from glassloop.configs.schema import RewardConfig, SandboxConfig
from glassloop.errors import UserError, did_you_mean
from glassloop.rollout.data.columns import ANSWER, PROMPT, Column, DataRow, find_field
from glassloop.rollout.data.messages import read_prompt
from glassloop.rollout.data.readers import read_rows
from glassloop.rollout.rewards.gold import NEED_ANSWER
from glassloop.rollout.rewards.grader import Grader
from glassloop.rollout.rewards.grades import THRESHOLD
from glassloop.text import printable
from glassloop.trajectory import Grade, Problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    defaults = RewardConfig()
    add = parser.add_argument
    add("file", type=Path, help="JSON Lines, JSON, Parquet or CSV")
    add("--reward", required=True, metavar="NAME", help="math, choice, exact, code, file.py:name")
    add("--response-key", default="response", help="the responses' column; a.b for a nested one")
    add("--answer-key", default="answer", help="the gold answers' column")
    add("--timeout", type=float, default=defaults.timeout_s, help="seconds to grade a response")
    add("--threshold", type=float, default=THRESHOLD, help="lowest correct score")
    add("--code-timeout", type=float, default=SandboxConfig().timeout_s, help="seconds for tests")
    add("--allow-unisolated", action="store_true", help="run code even without a sandbox")


def run(args: argparse.Namespace) -> None:
    if not (0 < args.timeout < math.inf and 0 < args.code_timeout < math.inf):
        raise UserError("--timeout and --code-timeout each need a number of seconds above 0.")
    if not (args.reward and math.isfinite(args.threshold)):
        raise UserError("--reward needs a name, and --threshold needs a finite number.")
    rows = list(read_rows(args.file))
    responses = _column(rows, args.response_key, "--response-key")
    # The `code` reward and users' own rewards may need no gold answer, or find it in any column.
    needed = args.reward in NEED_ANSWER or args.answer_key != "answer"
    answers = _column(rows, args.answer_key, "--answer-key", needed)
    config = RewardConfig(
        name=args.reward, timeout_s=args.timeout, correct_threshold=args.threshold
    )
    sandbox = SandboxConfig(timeout_s=args.code_timeout, allow_unisolated=args.allow_unisolated)
    has_none = all(answer is None for answer in answers)
    if args.answer_key == "answer" and (args.reward == "code" or has_none):
        answers = list(map(Column(ANSWER, rows), rows))
    prompts = map(_prompt, map(Column(PROMPT, rows), rows))
    sources = [str(name or args.file.stem) for name in map(Column(["data_source"], rows), rows)]
    problems = [
        Problem(str(i), sources[i], None, prompt, answers[i], rows[i])
        for i, prompt in enumerate(prompts)
    ]
    grades = []
    with Grader(config, sandbox) as grader:
        grader.survey(problems)
        futures: dict[int, Future[Grade]] = {}
        for numbers in _groups(problems, responses, grader):
            group = grader.submit_group(problems[numbers[0]], [str(responses[n]) for n in numbers])
            futures |= zip(numbers, group, strict=True)
        for future in map(futures.get, range(len(rows))):
            grades.append(future.result() if future else Grade(error="no response text"))
            print(json.dumps(_record(grades[-1])), flush=True)
    print(printable(_summary(grades)), file=sys.stderr)
    if any(row.get("segment") and "repetition_id" in row for row in rows):
        print(
            "These rows are an agent's segments, so some episodes count twice or more.",
            file=sys.stderr,
        )


def _prompt(cell: Any) -> Any:
    with suppress(UserError):
        return read_prompt(cell)
    return ""


def _groups(problems: list[Problem], responses: list[Any], grader: Grader) -> Iterable[list[int]]:
    """For a function of `responses`, the rows with the same prompt and answer are one group."""
    together = grader.forms(problems[0])[0].kind == "group"
    groups: dict[Any, list[int]] = {}
    for number, (problem, text) in enumerate(zip(problems, responses, strict=True)):
        if isinstance(text, str | int | float):
            key = repr((problem.prompt, problem.answer)) if together else number
            groups.setdefault(key, []).append(number)
    return groups.values()


def _column(rows: list[DataRow], key: str, flag: str, needed: bool = True) -> list[Any]:
    values = [find_field(row, key) for row in rows]
    if needed and all(value is None for value in values):
        columns = list(dict.fromkeys(name for row in rows for name in row))
        raise UserError(
            f"No row has a value for {key!r}.{did_you_mean(key, columns)} "
            f"Set {flag} to one of the file's columns: {', '.join(columns)}."
        )
    return values


def _record(grade: Grade) -> dict[str, Any]:
    record: dict[str, Any] = {"reward": grade.score, "correct": grade.correct, "pred": grade.pred}
    if grade.feedback is not None:
        record["feedback"] = grade.feedback
    if grade.error:
        record["error"] = grade.error
    if grade.error or grade.timed_out:
        record["timed_out"] = grade.timed_out
    return record | {name: value for name, value in grade.extras.items() if name not in record}


def _summary(grades: list[Grade]) -> str:
    scores = [grade.score for grade in grades if grade.score is not None]
    failures = [(i, grade) for i, grade in enumerate(grades, 1) if grade.error]
    timeouts = sum(grade.timed_out for _, grade in failures)
    correct = sum(bool(grade.correct) for grade in grades)
    late = sum(grade.timed_out for grade in grades) - timeouts  # A built-in scores these as wrong.
    wrong = f"{len(scores) - correct} wrong" + f" ({late} for lack of time)" * bool(late)
    text = (
        f"{len(grades)} rows: {correct} correct, {wrong}, "
        f"{len(grades) - len(scores) - len(failures)} not judged, "
        f"{len(failures) - timeouts} errors, {timeouts} timeouts"
    )
    if scores:
        text += f"; mean reward {sum(scores) / len(scores):.4g}"
    if failures:
        text += f"\nfirst failure, in row {failures[0][0]}: {failures[0][1].error}"
    return text
