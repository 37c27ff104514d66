"""The stage table as text."""

from collections.abc import Collection, Sequence

from deploykit.common.bundle.measurements import Check
from deploykit.common.host.tables import table_lines

HEADINGS = ("stage", "error", "limit", "top-1 agreement", "verdict")


def cells(check: Check) -> tuple[str, ...]:
    """Returns the text under each of `HEADINGS` for one check."""
    return (
        check.stage,
        _number(check.error, ".2g"),
        _number(check.limit, ".2g"),
        _number(check.top1_agreement, ".0%"),
        check.verdict,
    )


def lines(checks: Sequence[Check], stored: Collection[Check] = ()) -> list[str]:
    """Returns the headings and a line for each check. Those in `stored` are marked as measured at export."""
    heading, *rows = table_lines([HEADINGS, *map(cells, checks)], right_aligned=(1, 2, 3))
    table = [heading]
    for row, check in zip(rows, checks, strict=True):
        if check in stored:
            row += " (stored at export)"
        if check.note:
            row += f": {check.note}"
        table.append(row)
    return table


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
