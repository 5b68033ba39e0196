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
CUT_WITHIN = 16  # An error so near the end of a piece may come from a cut word or escape.
_OVERSIZE = object()


def json_rows(path: Path, text: str | Iterable[str]) -> Iterator[DataRow]:
    """`text` may come in pieces that are cut anywhere."""
    parser = _Parser(path, [text] if isinstance(text, str) else text)
    while first := parser.skip_to(NEXT_VALUE):
        items = parser.array_items() if first == "[" else parser.rows()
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

    def __init__(self, path: Path, pieces: Iterable[str]) -> None:
        self._path, self._pieces, self._text = path, iter(pieces), ""
        self._decode = json.JSONDecoder(parse_int=_integer).raw_decode
        self._start = self._end = 0  # the offsets of the latest value in `_text`
        self._line = self._column = 0  # where `_text` starts in the file, counted from 0

    def skip_to(self, wanted: re.Pattern[str]) -> str:
        """Move to the next wanted character and return it, or "" at the end of the text."""
        while not (match := wanted.search(self._text, self._end)):
            self._start = self._end = len(self._text)
            if not self._read_on():
                return ""
        self._start = self._end = match.start()
        return match[0]

    def rows(self) -> Iterable[Any]:
        """The next value, or the rows that it wraps."""
        return self._wrapped_items() if (value := self.value()) is _OVERSIZE else _unwrapped(value)

    def array_items(self) -> Iterator[Any]:
        self._end += 1
        follows = self.skip_to(NEXT_IN_ARRAY)
        while follows != "]":
            if (item := self.value()) is _OVERSIZE:
                raise self.error(f"the row {TOO_LARGE}")
            yield item
            if (follows := self.skip_to(NEXT_IN_ARRAY)) == ",":
                self._end += 1
                self.skip_to(NEXT_IN_ARRAY)
            elif follows != "]":
                error = json.JSONDecodeError("Expecting ',' or ']'", self._text, self._end)
                raise self._broken(error)
        self._end += 1

    def value(self) -> Any:
        """The next value, or _OVERSIZE if it is too large for a row."""
        while True:
            text, start = self._text, self._start
            try:
                value, end = self._decode(text, start)
                if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
                    _check_depth(value)
            except RecursionError:
                raise self.error(f"JSON {TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(text) - CUT_WITHIN or error.msg.startswith("Unterminated")
                if is_cut and len(text) - start > MAX_ROW:
                    return _OVERSIZE
                if not (is_cut and self._read_on()):
                    raise self._broken(error) from None
            else:
                self._end = end
                return _OVERSIZE if end - start > MAX_ROW else value

    def error(self, cause: str) -> LineError:
        return LineError(self._path, self._line + self._text.count("\n", 0, self._start) + 1, cause)

    def _wrapped_items(self) -> Iterator[Any]:
        """The rows of a {"data": [...]} that is too large to be a row itself."""
        too_large = self.error(f"the row {TOO_LARGE}")
        if not (opening := STARTS_AS_WRAPPER.match(self._text, self._start)):
            raise too_large
        self._end = opening.end() - 1
        yield from self.array_items()
        if self.skip_to(NEXT_IN_ARRAY) != "}":
            raise too_large
        self._end += 1

    def _read_on(self) -> bool:
        """Drop the text before the latest value, and at least double the rest. False at the end."""
        text, start = self._text, self._start
        parts, wanted = [text[start:]], len(text) - start
        while wanted >= 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        if not parts[1:]:
            return False
        lines = text.count("\n", 0, start)
        self._line += lines
        self._column = start - text.rfind("\n", 0, start) - 1 + (0 if lines else self._column)
        self._text, self._start, self._end = "".join(parts), 0, 0
        return True

    def _broken(self, error: json.JSONDecodeError) -> LineError:
        # Two places are named, since the decoder notices an unfinished row only on a later line.
        column = error.colno + (self._column if error.lineno == 1 else 0)
        return self.error(
            f"the JSON that starts here is broken at line {self._line + error.lineno}, column "
            f"{column} ({error.msg.removesuffix(' at')}). Correct the row or remove it."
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
