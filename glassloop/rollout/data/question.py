"""Completes a question whose parts are in several columns: a passage, options or starter code."""

import ast
import builtins
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b
from typing import Any

from glassloop.rollout.data import options
from glassloop.rollout.data.columns import (
    Column,
    DataRow,
    find_field,
    from_cell,
    in_metadata,
    is_blank,
)
from glassloop.rollout.data.messages import question_of, text_of, with_question
from glassloop.rollout.data.packed import PackedRows
from glassloop.rollout.data.prompt_format import cell_text
from glassloop.trajectory import Message

BEFORE = ("context", "passage", "paragraph", "article", "story", "body")
STARTER = ("starter_code",)
TESTS = in_metadata(["test_list", "tests", "test", "test_cases"])
FUNCTION = (*in_metadata(["entry_point", "fn_name", "func_name"]), "input_output.fn_name")
LONG_TESTS = 2**14  # characters. A syntax tree takes over a hundred bytes for each.
_revealed: dict[bytes, str | None] = {}  # by the hash of long tests and their prompt
_DEFINITIONS = (
    ast.Import,
    ast.ImportFrom,
    ast.ClassDef,
    ast.FunctionDef,
    ast.Assign,
    ast.AnnAssign,
)


class QuestionParts:
    """Adds to a prompt what it does not show yet. `note` is told of each column that is added."""

    def __init__(self, rows: PackedRows, taken: Iterable[str], note: Callable[[str], None]) -> None:
        """The `taken` columns have another use, such as holding the answer."""
        self._note, skipped = note, {name.lower() for name in taken}
        self._before, self._starter, self._tests, self._function, self._options = (
            Column([name for name in names if name not in skipped], rows, rows.columns)
            for names in (BEFORE, STARTER, TESTS, FUNCTION, options.COLUMNS)
        )
        self._has_options = bool(self._options.names or options.option_series(tuple(rows.columns)))
        self._has_others = any(
            column.names for column in (self._before, self._starter, self._tests, self._function)
        )

    def __bool__(self) -> bool:
        return self._has_options or self._has_others

    def added_to(
        self, prompt: str | list[Message], row: DataRow, only_options: bool
    ) -> str | list[Message]:
        shown = text_of(prompt)
        before: dict[str, str] = {}
        after: dict[str, str] = {}
        if self._has_others and not only_options:
            before = _unseen(self._before, row, shown)
            starters = _unseen(self._starter, row, shown)
            after = {name: f"```\n{code.rstrip()}\n```" for name, code in starters.items()}
            after |= self._naming_the_function(row, "\n".join([shown, *after.values()]))
        if self._has_options:
            found, names = options.find_options(row, self._options.names)
            if found and not options.shows_options(shown, found):
                after[f"the options in {', '.join(names)}"] = options.lettered(found)
        for name in (*before, *after):
            self._note(name)
        parts = [*before.values(), question_of(prompt), *after.values()]
        return with_question(prompt, "\n\n".join(parts))

    def _naming_the_function(self, row: DataRow, shown: str) -> dict[str, str]:
        """No program can pass unless the prompt gives the name that the tests call."""
        if isinstance(function := self._function(row), str):
            name = function.rpartition(".")[2]
            line = f"The tests call `{function}`."
            return {} if _names(shown, name) else {f"the name in {self._function.names[0]}": line}
        if not (test := revealing_test(self._tests(row), shown)):
            return {}
        return {f"one test of {self._tests.names[0]}": test}


def shows(prompt: str, text: str) -> bool:
    """Whether the prompt holds the text's opening. Its spacing may differ."""
    return "".join(text[:200].split()) in "".join(prompt.split())


def revealing_test(cell: Any, prompt: str) -> str | None:
    """A line that shows the function which these asserts call, if the prompt does not name it."""
    source = from_cell(cell)
    if not (isinstance(source, str | list) and source and isinstance(source[0], str)):
        return None
    if len(text := cell_text(source)) <= LONG_TESTS:
        return _revealing(text, prompt)
    key = blake2b(f"{len(prompt)} {prompt}{text}".encode(errors="surrogatepass")).digest()
    if key not in _revealed:
        _revealed[key] = _revealing(text, prompt)
    return _revealed[key]


def _revealing(source: str, prompt: str) -> str | None:
    tests = _asserts(source)
    if not (first := next(tests, None)):
        return None
    calls = [node for node in ast.walk(first) if isinstance(node, ast.Call)]
    named = [(call.func.id, call) for call in calls if isinstance(call.func, ast.Name)]
    # A builtin is only the function under test if nothing else is called, as in sum(10, 15).
    own = [(name, call) for name, call in named if not hasattr(builtins, name)] or named
    if not (unknown := [call for name, call in own if not _names(prompt, name)]):
        return None
    if not all(others := [test is not None for test in tests]):
        return None
    if not others:  # a program that returns the result which it was shown would pass
        return f"The tests call it like this:\n{ast.unparse(unknown[0])}"
    return f"Your code should pass tests like this one:\n{ast.unparse(first)}"


def _asserts(source: str) -> Iterator[ast.Assert | None]:
    """The top-level asserts, parsed a part at a time. A final None means that it is not Python."""
    start, size = 0, LONG_TESTS
    while start < len(source):
        end = source.find("\nassert", start + size) + 1 or len(source)
        if tree := _parsed(source[start:end]):
            yield from (node for node in tree.body if isinstance(node, ast.Assert))
            start, size = end, LONG_TESTS
        elif end < len(source):  # The cut may be inside a string.
            size = 2 * (end - start)
        else:
            yield None
            return


@lru_cache(16)
def is_preamble(text: str) -> bool:
    """Whether the text is only imports and finished helpers, with no function left to write."""
    tree = _parsed(text) if re.search(r"(?m)^(?:import|from|class|def) ", text) else None
    if not (tree and all(isinstance(node, _DEFINITIONS) for node in tree.body)):
        return False
    ends = [node.body[-1] for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return not any(
        isinstance(end, ast.Pass | ast.Raise)
        or (isinstance(end, ast.Expr) and isinstance(end.value, ast.Constant))  # a docstring or ...
        for end in ends
    )


def _unseen(column: Column, row: DataRow, shown: str) -> dict[str, str]:
    """The texts in these columns that the prompt lacks, by column."""
    texts = {}
    for name in column.names:
        cell = find_field(row, name)
        is_text = all(isinstance(x, str) for x in (cell if isinstance(cell, list) else [cell]))
        if is_text and not is_blank(text := cell_text(cell)) and not shows(shown, text):
            texts[name], shown = text, shown + text
    return texts


def _names(prompt: str, function: str) -> bool:
    """A plain word such as `add` counts only where it is written as code or said to be a name."""
    name = re.escape(function)
    if function.isalpha() and function.islower():
        name = rf"(?:{name}(?=\(|[`'\"])|(?:def|named|called|function) {name})"
    return bool(re.search(rf"\b{name}\b", prompt))


def _parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
