"""Parses JSON and JSON Lines: a series of values, each of which is a row or an array of rows."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from glassloop.errors import LineError
from glassloop.rollout.data.columns import DataRow
from glassloop.rollout.data.packed import MAX_DEPTH, MAX_ROW, TOO_DEEP, TOO_LARGE

WRAPPERS = ("data", "rows", "records", "examples", "items")  # as in {"data": [row, ...]}
STARTS_AS_WRAPPER = re.compile(rf'\{{\s*"({"|".join(WRAPPERS)})"\s*:\s*\[')
# These two find the next value. Files that were joined by `cat` keep their byte-order marks.
NEXT_VALUE, NEXT_IN_ARRAY = re.compile(r"[^\s,\ufeff]"), re.compile(r"\S")


def json_rows(path: Path, text: str) -> Iterator[DataRow]:
    parser = _Parser(path, text)
    while first := parser.skip_to(NEXT_VALUE):
        items = parser.array_items() if first == "[" else _unwrapped(parser.value())
        for number, item in enumerate(items, 1):
            if not isinstance(item, dict):
                what = f"item {number} of the array" if first in "[{" else "the value"
                fix = 'Write each row as {"column": value, ...}.'
                raise parser.error(f"{what} is not an object. {fix}")
            yield item


def _unwrapped(value: Any) -> Iterable[Any]:
    key = next(iter(value)) if isinstance(value, dict) and len(value) == 1 else None
    return value[key] if key in WRAPPERS and isinstance(value[key], list) else [value]


class _Parser:
    """Decodes one row at a time, which saves memory and lets an error name the row's line."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._decode = json.JSONDecoder(parse_int=_integer).raw_decode
        self._start = self._end = 0  # the offsets of the latest value

    def skip_to(self, wanted: re.Pattern[str]) -> str:
        """Move to the next wanted character and return it, or "" at the end of the text."""
        match = wanted.search(self._text, self._end)
        self._start = self._end = match.start() if match else len(self._text)
        return match[0] if match else ""

    def array_items(self) -> Iterator[Any]:
        self._end += 1
        follows = self.skip_to(NEXT_IN_ARRAY)
        while follows != "]":
            yield self.value()
            if (follows := self.skip_to(NEXT_IN_ARRAY)) == ",":
                self._end += 1
                self.skip_to(NEXT_IN_ARRAY)
            elif follows != "]":
                error = json.JSONDecodeError("Expecting ',' or ']'", self._text, self._end)
                raise self._broken(error)
        self._end += 1

    def value(self) -> Any:
        text, start = self._text, self._start
        try:
            value, self._end = self._decode(text, start)
            if text.count("[", start, self._end) + text.count("{", start, self._end) > MAX_DEPTH:
                _check_depth(value)
        except RecursionError:
            raise self.error(f"JSON {TOO_DEEP}") from None
        except json.JSONDecodeError as error:
            raise self._broken(error) from None
        if self._end - start > MAX_ROW and not STARTS_AS_WRAPPER.match(text, start):
            raise self.error(f"the row {TOO_LARGE}")
        return value

    def error(self, cause: str) -> LineError:
        return LineError(self._path, self._text.count("\n", 0, self._start) + 1, cause)

    def _broken(self, error: json.JSONDecodeError) -> LineError:
        # Two places are named, since the decoder notices an unfinished row only on a later line.
        return self.error(
            f"the JSON that starts here is broken at line {error.lineno}, column {error.colno} "
            f"({error.msg.removesuffix(' at')}). Correct the row or remove it."
        )


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _integer(digits: str) -> int | str:
    """Python refuses to convert more than 4,300 digits, so a longer integer stays text."""
    return int(digits) if len(digits) <= 4300 else digits
