"""Terminal output. Rich markup is disabled, so that brackets in a name are printed literally."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def track_progress[T](items: Sequence[T], description: str, /) -> Iterable[T]:
    """Return an iterable over `items` that shows a progress bar on stderr."""
    return track(items, description, console=stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table on stdout. A cell of None is empty."""
    table = Table(box=box.SIMPLE_HEAD)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else strip_control_characters(cell) for cell in row))
    # A pipe has no terminal width, and grep could not match a wrapped cell.
    Console(
        markup=False, highlight=False, emoji=False, width=None if stdout.is_terminal else 400
    ).print(table)


def strip_control_characters(value: object) -> str:
    """Return `value` as text with spaces for control characters, to prevent terminal injection."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value))
