"""Writing tables that a spreadsheet opens without running any of their text."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from monai_bundle.core.private_files import create_private_file


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and `rows` to `file`. Text is quoted, and None is an empty cell."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_formula, header))
    writer.writerows(map(_escape_formula, row) for row in rows)


def save_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a private CSV file in UTF-8, with the byte order mark that Excel needs."""
    with io.TextIOWrapper(create_private_file(path), "utf-8-sig", newline="") as file:
        write_csv(file, header, rows)


def _escape_formula(value: object) -> object:
    """Return `value`, with a leading apostrophe if a spreadsheet would run it as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
