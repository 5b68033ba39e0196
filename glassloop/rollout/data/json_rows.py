"""JSON and JSON Lines, a row at a time: a run of values, each a row or an array of rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from glassloop.errors import UserError
from glassloop.rollout.data.packed import MAX_DEPTH, MAX_ROW, TOO_DEEP, TOO_LARGE, Row

CHUNK = 2**20
WRAPPERS = ("data", "rows", "records", "examples", "items")
STARTS_AS_WRAPPER = re.compile(rf'\{{\s*"({"|".join(WRAPPERS)})"\s*:\s*\[')
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # files joined by `cat` keep their byte-order marks
SPACE = re.compile(r"\s*")


def json_rows(path: Path, file: TextIO) -> Iterator[Row]:
    stream = _Stream(path, file)
    while first := stream.skip(BETWEEN_VALUES):
        if first == "[":
            for number, item in enumerate(stream.items(), 1):
                yield item if isinstance(item, dict) else stream.refuse(_item(number))
            continue
        row = stream.value()
        if not isinstance(row, dict):
            stream.refuse(f"the value {_NO_OBJECT}")
        inner = next(iter(row.values())) if len(row) == 1 and next(iter(row)) in WRAPPERS else None
        for number, item in enumerate(inner if isinstance(inner, list) else [row], 1):
            yield item if isinstance(item, dict) else stream.refuse(_item(number))


_NO_OBJECT = 'is not an object. Write each row as {"column": value, ...}.'


def _item(number: int) -> str:
    return f"item {number} of the array {_NO_OBJECT}"


class _Stream:
    """A window on the text, which grows until it holds the value at hand."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._decode = json.JSONDecoder(parse_int=_integer).raw_decode
        self._text = ""
        self._start = self._at = 0  # of the last value, and of what follows
        self._line = self._column = 1  # of the window's first character

    def skip(self, gap: re.Pattern[str]) -> str:
        """The first character after the gap; empty at the end of the file."""
        while True:
            match = gap.match(self._text, self._at)
            self._start = self._at = match.end() if match else self._at
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[Any]:
        self._at += 1
        follows = self.skip(SPACE)
        while follows != "]":
            yield self.value()
            if (follows := self.skip(SPACE)) == ",":
                self._at += 1
                self.skip(SPACE)
            elif follows != "]":
                self._broken(self._at, "Expecting ',' or ']'")
        self._at += 1

    def value(self) -> Any:
        while True:
            text, start = self._text, self._at
            try:
                value, end = self._decode(text, start)
                if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
                    _check_depth(value)
                self._check_size(end)
                self._at = end
                return value
            except RecursionError:
                self.refuse(f"JSON {TOO_DEEP}")
            except json.JSONDecodeError as error:
                # The window may have cut a string, or a token such as -Infinity or \u00e9.
                cut = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
                if cut:
                    self._check_size(len(text))
                if not (cut and self._read_on()):
                    self._broken(error.pos, error.msg.removesuffix(" at"))

    def refuse(self, cause: str) -> Any:
        raise UserError(f"{self._path}, line {self._place(self._start)[0]}: {cause}")

    def _broken(self, offset: int, cause: str) -> None:
        line, column = self._place(offset)  # an unfinished row is noticed on a later line
        self.refuse(
            f"the JSON that starts here is broken at line {line}, column {column} ({cause}). "
            "Correct the row or remove it."
        )

    def _check_size(self, end: int) -> None:
        if end - self._at > MAX_ROW and not STARTS_AS_WRAPPER.match(self._text, self._at):
            self.refuse(f"the row {TOO_LARGE}")

    def _read_on(self) -> bool:
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._line, self._column = self._place(self._at)
            self._text, self._start, self._at = self._text[self._at :] + more, 0, 0
        return bool(more)

    def _place(self, offset: int) -> tuple[int, int]:
        if lines := self._text.count("\n", 0, offset):
            return self._line + lines, offset - self._text.rfind("\n", 0, offset)
        return self._line, self._column + offset


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= 4300 else digits  # Python converts no longer ones
