"""The options of a multiple-choice row, where a column holds them."""

from glassloop.rollout.data.columns import DataRow, find_field, from_cell

COLUMNS = ("options", "choices")


def options_of(row: DataRow) -> list[str]:
    """The options' texts, in the order of their letters. Empty if the row has none."""
    cells = (from_cell(find_field(row, name)) for name in COLUMNS)
    return next(([str(option) for option in cell] for cell in cells if isinstance(cell, list)), [])
