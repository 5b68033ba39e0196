"""Reads numbers as spreadsheets write them, and values as Python prints them."""

import ast
import re
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from glassloop.scripts.logs.parsed import Row, flat

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?\s*%?")
_WIDE_SIGNS = str.maketrans("\u2212－＋．％", "--+.%")


def numbers(row: Mapping[str, Any], decimal_comma: bool = False) -> Row:
    """The cells that hold a number. The keys of a nested row are joined by slashes."""
    cells = ((key, _number(cell, decimal_comma)) for key, cell in flat(row, "/"))
    return {sys.intern(key): number for key, number in cells if number is not None}


def has_decimal_comma(cell: Any) -> bool:
    text = _plain(cell) if isinstance(cell, str) and "," in cell else ""
    return bool(text and _DECIMAL_COMMA.fullmatch(text) and not _THOUSANDS.fullmatch(text))


def _plain(cell: str) -> str:
    """Spreadsheets may write -0.25 as (0.25) or 0.25-, or with the signs of East Asian text."""
    text = cell.strip().translate(_WIDE_SIGNS)
    negative = re.fullmatch(r"\((\S+)\)|(\S+)-", text)
    return f"-{negative[1] or negative[2]}" if negative else text


def _number(cell: Any, decimal_comma: bool) -> float | None:
    if cell is None or cell == "":
        return None
    if not (decimal_comma and isinstance(cell, str)):
        try:
            return float(cell)
        except (ValueError, TypeError, OverflowError):
            if not isinstance(cell, str):
                return None
    text = "".join(_plain(cell).split())
    grouped = decimal_comma and ("," in text or _THOUSANDS.fullmatch(text.replace(".", ",")))
    if grouped or has_decimal_comma(text):
        text = text.replace(".", "").replace(",", ".")
    elif _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    with suppress(ValueError):
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    return None


def literal(text: str) -> Any:
    """The value that Python printed as `text`, or None. Nothing in it is run.

    Unlike `ast.literal_eval`, this also reads nan, inf, np.float64(0.5) and tensor(0.5).
    """
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of a stray backslash in a string.
        return _value(ast.parse(text.strip(), mode="eval").body)
    return None


def printed_setting(text: str) -> Any:
    """A printed setting's value. Text that is no Python value, such as a bare path, stays text."""
    value = literal(text)
    return text if value is None else value


def printed_dict(text: str) -> dict[str, Any]:
    """The dict between a line's outer braces. It is empty if the line is damaged."""
    value = literal(text[text.find("{") : text.rfind("}") + 1])
    return value if isinstance(value, dict) else {}


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.Name(id="nan" | "inf" as name):
            return float(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -number if isinstance(number := _value(operand), int | float) else None
        case ast.Call(args=[first, *_]):
            return _value(first)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(_value(key)): _value(item) for key, item in zip(keys, values, strict=True)}
    return None
