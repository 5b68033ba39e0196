"""The one reader of metrics.jsonl."""

import pytest

from glassloop.errors import UserError
from glassloop.metrics import logbook


def test_each_line_comes_with_its_numbers_or_with_none(tmp_path):
    lines = ['{"step": 1, "a": 2, "b": "text"}\n', "\0\0\n", '{"a": 1}\n', '{"step": 2, "a']
    (path := tmp_path / logbook.NAME).write_text("".join(lines))
    rows = [{"step": 1, "a": 2}, None, None, None]
    assert list(logbook.read_lines(path)) == list(zip(lines, rows, strict=True))
    assert list(logbook.read_rows(path)) == rows[:1]


def test_steps_that_go_back_are_refused(tmp_path):
    (path := tmp_path / logbook.NAME).write_text('{"step": 2}\n{"step": 1}\n')
    with pytest.raises(UserError, match="line 2: the steps go back"):
        list(logbook.read_rows(path))
