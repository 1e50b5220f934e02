"""Finding a table's header among the titles and notes above it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.labelled_image import format_truncated_list, normalise_text

MAX_HEADER_ROW = 50


class TableHeader:
    """A row of column titles. A column is named by its title, in any letter case and spacing."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.titles = [" ".join(cell.split()) for cell in cells]
        self.names = [normalise_text(cell) for cell in cells]

    def __contains__(self, column: str) -> bool:
        return normalise_text(column) in self.names

    def get_index(self, column: str) -> int:
        return self.names.index(normalise_text(column))

    def rank_match(self, columns: Sequence[str]) -> tuple[int, int]:
        """Return a sort key: the number of `columns` present, and then that of all titles.

        Among rows that have all `columns` the key is equal, so that `max` returns the first.
        """
        present_count = sum(column in self for column in columns)
        return present_count, 0 if present_count == len(columns) else sum(map(bool, self.names))

    def matches_row(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` are this header, or a repetition of it."""
        return len(cells) == len(self.names) and all(
            normalise_text(cell) == name for cell, name in zip(cells, self.names, strict=True)
        )

    def check_columns(self, path: Path, columns: Sequence[str]) -> None:
        """Raise DataError unless each of `columns` occurs exactly once."""
        if missing := [column for column in columns if column not in self]:
            message = (
                f"{path} has no {' or '.join(map(repr, missing))} column; "
                f"its header must name {', '.join(columns)}."
            )
            if missing == ["patient"]:
                message += " Without it, one patient could be on both sides of a split."
            if titles := [repr(title[:40]) for title in self.titles if title]:
                message += f" The closest row has {format_truncated_list(titles, 30)}."
            raise DataError(message)
        for column in columns:
            if self.names.count(normalise_text(column)) > 1:
                raise DataError(f"{path} has more than one {column!r} column.")


def find_header(first_rows: Iterable[Sequence[str]], columns: Sequence[str]) -> TableHeader:
    """Return the first of `first_rows` that names the most `columns`."""
    return max(
        map(TableHeader, first_rows),
        key=lambda header: header.rank_match(columns),
        default=TableHeader([]),
    )
