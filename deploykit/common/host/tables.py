"""Lays out tables as plain lines of text."""

import sys
from collections.abc import Collection, Sequence


def table_lines(rows: Sequence[Sequence[str]], right_aligned: Collection[int] = ()) -> list[str]:
    """Aligns cells in columns. No cell is wrapped, cut or read as markup, whatever the terminal's width.

    Rich drops or acts on control characters, so spell them out first.
    """
    # Rich is slow to import, and `--help` imports every command.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    if not rows:
        return []
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    for index in right_aligned:
        table.columns[index].justify = "right"

    console = Console()
    unlimited = console.options.update_width(sys.maxsize)
    lines = console.render_lines(table, unlimited, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
