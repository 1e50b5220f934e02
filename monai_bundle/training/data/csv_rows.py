"""Reading CSV files as spreadsheets export them, with any usual delimiter."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.table_header import MAX_HEADER_ROW, TableHeader, find_header

_DELIMITERS = ",;\t|"
_MAX_HEADER_OFFSET = 100_000  # below the csv module's limit for one value


def read_csv_rows(
    path: Path, required_columns: Sequence[str]
) -> tuple[TableHeader, Iterator[tuple[int, list[str]]]]:
    """Return the header, and an iterator over every row's first line number and cells."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error}). Save it as CSV UTF-8.") from error
    headers = {
        delimiter: find_header(_read_first_rows(text, delimiter), required_columns)
        for delimiter in _DELIMITERS
    }
    delimiter = max(headers, key=lambda each: headers[each].rank_match(required_columns))
    header = headers[delimiter]
    header.check_columns(path, required_columns)
    cell_counts = 1 + max(map(header.get_index, required_columns)), len(header.titles)
    return header, _iter_rows(path, text, delimiter, header, cell_counts)


def _read_first_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    file = io.StringIO(text[:_MAX_HEADER_OFFSET])
    return islice(csv.reader(file, delimiter=delimiter, skipinitialspace=True), MAX_HEADER_ROW)


def _iter_rows(
    path: Path, text: str, delimiter: str, header: TableHeader, cell_counts: tuple[int, int]
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and cells. Raises DataError if a quote swallows rows.

    `cell_counts` is the number of cells up to the last required column, and that of the header.
    """
    is_below_header = False
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    while (start := reader.line_num) < len(lines):
        try:
            cells = next(reader)
        except csv.Error as error:  # a value has grown past the module's limit
            raise DataError(
                f"{path}, line {start + 1}: a quote is not closed ({error})."
            ) from error
        row_lines = lines[start : reader.line_num]
        if len(row_lines) > 1 and _has_stray_quote(row_lines, cells, delimiter, cell_counts):
            raise DataError(
                f"{path}, line {start + 1}: a quote is not closed on its line, and what follows "
                "may be rows that would be lost. Close it, or remove the value's line breaks."
            )
        if any(cell.strip() for cell in cells[cell_counts[1] :]) and is_below_header:
            raise DataError(
                f"{path}, line {start + 1}: more cells than the header has. "
                f"Put quotes around a value that contains {delimiter!r}."
            )
        is_below_header = is_below_header or header.matches_row(cells)
        yield start + 1, cells


def _has_stray_quote(
    lines: list[str], cells: list[str], delimiter: str, cell_counts: tuple[int, int]
) -> bool:
    """Return whether `lines`, which were parsed as one row of `cells`, are several rows.

    A second stray quote closes the first, and a quoted value may also have line breaks of its own.
    """
    min_count, header_count = cell_counts
    if "".join(lines).count('"') % 2:
        return True
    if lines[0].count(delimiter) + 1 < min_count:
        return False
    # In prose, a space follows each comma or semicolon. Some files have those between cells too.
    is_spaced = lines[0].partition('"')[0].count(f"{delimiter} ") > 0
    separator = re.compile(re.escape(delimiter) + ("" if is_spaced else "(?! )"))
    quoted_lines = [line for cell in cells for line in cell.split("\n")[1:]]
    return any(
        len(separator.findall(line)) + 1 >= count
        for each, count in ((quoted_lines, min_count), (lines[1:], header_count))
        for line in each
    )
