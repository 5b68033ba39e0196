from glassloop.scripts.logs.values import has_decimal_comma, numbers


def test_a_number_in_brackets_is_negative_as_in_a_spreadsheet():
    cells = {"a": "(0.25)", "b": "(1,200.5)", "c": "(5%)", "d": "(0,5)", "e": "(no)", "f": "(-1)"}
    assert numbers(cells | {"shape": "(1, 2)"}) == {"a": -0.25, "b": -1200.5, "c": -0.05, "d": -0.5}
    assert has_decimal_comma("(0,5)") and not has_decimal_comma("(1, 2)")


def test_a_trailing_minus_and_full_width_signs():
    assert numbers({"a": "1.5-", "b": "－０．５", "c": "-", "d": "--"}) == {"a": -1.5, "b": -0.5}
