"""The stage table as text."""

from collections.abc import Collection, Sequence

from deploykit.bundle.measurements import Check

HEADINGS = ("stage", "error", "limit", "top-1 agreement", "verdict")


def cells(check: Check) -> tuple[str, ...]:
    numbers = ((check.error, ".2g"), (check.limit, ".2g"), (check.top1_agreement, ".0%"))
    return (check.stage, *("" if value is None else format(value, form) for value, form in numbers), check.verdict)


def lines(checks: Sequence[Check], stored: Collection[Check] = ()) -> list[str]:
    rows = [HEADINGS, *map(cells, checks)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    notes = [
        "",
        *(" (stored at export)" * (check in stored) + f": {check.note}" * bool(check.note) for check in checks),
    ]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]) + note
        for row, note in zip(rows, notes, strict=True)
    ]
