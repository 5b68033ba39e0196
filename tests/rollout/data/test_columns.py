import json

import pytest

from glassloop.rollout.data.columns import find_field, from_cell

ROW = {"A": 1, "a": 2, "b.c": 3, "Info": {"Level": 4}, "cell": '{"x": {"y": 5}}', "blank": ""}


@pytest.mark.parametrize(
    ("name", "value"),
    [("a", 2), ("A", 1), ("B.C", 3), ("info.level", 4), ("cell.x.y", 5), ("blank", "")],
)
def test_a_field_is_found(name, value):
    assert find_field(ROW, name) == value


@pytest.mark.parametrize("name", ["b", "a.b", "info.other", "cell.x.y.z", ""])
def test_an_absent_field_gives_the_default(name):
    assert find_field(ROW, name) is None and find_field(ROW, name, 0) == 0


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda value: json.dumps(json.dumps(value))])
@pytest.mark.parametrize("value", [["assert f() is None"], {"in": [1, None]}, [{"ok": True}]])
def test_a_cell_is_decoded(spell, value):
    assert from_cell(spell(value)) == value


@pytest.mark.parametrize(
    "value",
    ["007", "null", "[0, 1)", "{x}", "{[1]}", "[" * 10_000, 7, None],
    ids=lambda value: str(value)[:8],
)
def test_any_other_cell_stays_as_it_is(value):
    assert from_cell(value) == value
