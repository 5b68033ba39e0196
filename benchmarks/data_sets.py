"""Grades a data set's own reference answers: python -m benchmarks.data_sets --reward math FILE...

Each row gets its own reference as a response. As a control, it also gets the reference of the next
row that has a different answer. Each file gives one row of a table, as in docs/data_sets.md.
"""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from glassloop.configs.schema import DataConfig, RewardConfig
from glassloop.errors import UserError
from glassloop.rollout.data.columns import find_field, is_blank
from glassloop.rollout.data.problems import load_problems
from glassloop.rollout.rewards.extract import gold_entries
from glassloop.rollout.rewards.grader import Grader
from glassloop.trajectory import Problem

# How a response gives a bare answer or a program.
RESPONSES = {
    "math": "So the result is $\\boxed{{{}}}$.",
    "choice": "The answer is ({}).",
    "exact": "<answer>{}</answer>",
    "code": "```python\n{}\n```",
}


def bare_answer(problem: Problem, reward: str, column: str | None) -> str:
    """The answer as the row writes it, without the delimiters that the response brings along."""
    cell = find_field(problem.row, column) if column else problem.answer
    entries = [str(entry) for entry in gold_entries(cell)]
    if reward == "math":
        return re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", ", ".join(entries))
    return "".join(entries[:1]).strip("()" if reward == "choice" else "")


def references(problems: Sequence[Problem], args: argparse.Namespace) -> Iterator[tuple]:
    """Each problem with its bare answer and its response. With --solution, only those with one."""
    for problem in problems:
        answer = bare_answer(problem, args.reward, args.reference)
        if not args.solution:
            yield problem, answer, RESPONSES[args.reward].format(answer)
        elif not is_blank(solution := find_field(problem.row, args.solution)):
            yield problem, answer, str(solution)


def controls(rows: Sequence[tuple]) -> Iterator[tuple[Problem, str]]:
    """Each problem with the response of the next row that has a different answer."""
    for number, (problem, answer, _) in enumerate(rows):
        following = (rows[(number + step) % len(rows)] for step in range(len(rows)))
        yield from islice(((problem, text) for _, other, text in following if other != answer), 1)


def accepted(grader: Grader, pairs: Sequence[tuple[Problem, str]], are_right: bool) -> str:
    """How many of the responses are accepted. Each unexpected grade is described on stderr."""
    count = 0
    for problem, response in pairs:
        grade = grader.submit(problem, response).result()
        count += bool(grade.correct)
        if bool(grade.correct) != are_right:
            print(
                f"{'Refused' if are_right else 'Accepted'}: {problem.source} {problem.instance_id}"
                f", gold {problem.answer!r:.100}, response {response[-150:]!r}, "
                f"read as {grade.error or grade.feedback or grade.pred!r:.200}",
                file=sys.stderr,
            )
    return f"{count:,} of {len(pairs):,} ({count / max(len(pairs), 1):.1%})"


def table_row(name: str, args: argparse.Namespace) -> str:
    config = DataConfig(
        prompt_key=args.prompt_key, prompt_format=args.prompt_format, answer_key=args.answer_key
    )
    problems = load_problems([name], config, held_out=False)
    rows = list(references(list(islice(problems, args.rows)), args))
    with Grader(RewardConfig(name=args.reward, workers=1)) as grader:
        grader.survey(list(problems))
        right = accepted(grader, [(problem, text) for problem, _, text in rows], are_right=True)
        wrong = accepted(grader, list(controls(rows)), are_right=False)
    return f"| {Path(name).name} | {len(problems):,} | `{args.reward}` | {right} | {wrong} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="names, as data.train takes them")
    parser.add_argument("--reward", choices=RESPONSES, required=True)
    parser.add_argument("--reference", help="the column with the letter or the program, if any")
    parser.add_argument("--solution", help="a column of worked solutions, to grade as they are")
    parser.add_argument("--rows", type=int, help="grade only so many rows")
    for setting in ("prompt_key", "prompt_format", "answer_key"):
        parser.add_argument(f"--{setting.replace('_', '-')}", help=f"data.{setting}")
    args = parser.parse_args()
    if args.reward == "code" and not args.reference:
        parser.error("the reward code needs --reference")
    print("| Set | Rows | Reward | References accepted | Wrong accepted |\n" + "|---" * 5 + "|")
    for name in args.files:
        try:
            print(table_row(name, args), flush=True)
        except UserError as error:
            print(f"| {Path(name).name} | Refused: {error} |", flush=True)


if __name__ == "__main__":
    main()
