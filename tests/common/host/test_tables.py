from deploykit.common.host.tables import table_lines


def test_columns_are_aligned_by_the_width_on_screen():
    rows = [("name", "count", "note"), ("猫", "7", ""), ("terrier", "12", "ok")]
    assert table_lines(rows, right_aligned=[1]) == ["name     count  note", "猫           7", "terrier     12  ok"]


def test_a_cell_is_not_wrapped_cut_or_read_as_markup(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    cell = "[red]a[/red] [/] :cat: " * 100 + "end"
    assert table_lines([(cell, "1")]) == [f"{cell}  1"]


def test_no_rows_give_no_lines():
    assert table_lines([], right_aligned=[0]) == []
