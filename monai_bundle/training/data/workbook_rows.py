"""Reading one worksheet of an .xlsx workbook as rows of text."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.worksheet.cell_range import CellRange

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.labelled_image import normalise_text
from monai_bundle.training.data.table_header import MAX_HEADER_ROW, TableHeader, find_header

MAX_UNPACKED_BYTES = 100_000_000
MAX_COLUMN_COUNT = 1000
UNCALCULATED_FORMULA = "#UNCALCULATED"
"""Stands for a formula whose result the workbook does not store."""

_MAX_EXACT_NUMBER = 10**15  # Excel keeps 15 significant digits
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def read_workbook_rows(
    path: Path, required_columns: Sequence[str], worksheet_name: str | None
) -> tuple[TableHeader, Iterator[tuple[int, list[str]]]]:
    """Return the header, and an iterator over every row's number and cells.

    Without `worksheet_name`, exactly one visible worksheet must have `required_columns`.
    """
    try:
        _check_size(path)
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and unsupported extensions
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            worksheets = _list_worksheets(path, values.worksheets, worksheet_name)
            tables = {each.title: _iter_rows(each, formulas[each.title]) for each in worksheets}
            first_rows = {name: list(islice(rows, MAX_HEADER_ROW)) for name, rows in tables.items()}
            name, header = _select_header(path, first_rows, required_columns)
            rows = first_rows[name] + list(tables[name])
    except DataError, PermissionError:
        raise
    except Exception as error:  # openpyxl lets the errors of its ZIP and XML parsers through
        raise DataError(
            f"{path} cannot be read as an .xlsx workbook ({error}). "
            "Save it again as .xlsx without a password, or as CSV UTF-8."
        ) from error
    return header, enumerate(rows, 1)


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > MAX_UNPACKED_BYTES:
        raise DataError(
            f"{path} unpacks to {size // 10**6} MB; the limit is {MAX_UNPACKED_BYTES // 10**6} MB. "
            "Save the worksheet as CSV UTF-8."
        )


def _list_worksheets(path: Path, worksheets: Sequence[Any], name: str | None) -> list[Any]:
    if name is None:
        return [each for each in worksheets if each.sheet_state == "visible"]
    if named := [each for each in worksheets if normalise_text(each.title) == normalise_text(name)]:
        return named
    titles = ", ".join(repr(each.title) for each in worksheets)
    raise DataError(f"{path} has no worksheet {name!r}. It has {titles}.")


def _select_header(
    path: Path, first_rows: dict[str, list[list[str]]], columns: Sequence[str]
) -> tuple[str, TableHeader]:
    """Return the name and the header of the only worksheet that has `columns`."""
    headers = {name: find_header(rows, columns) for name, rows in first_rows.items()}
    complete = [name for name, header in headers.items() if all(each in header for each in columns)]
    if len(complete) > 1:
        raise DataError(
            f"{path} has the columns in several worksheets: {', '.join(map(repr, complete))}. "
            "Name one with --worksheet, or save it as a file of its own."
        )
    name = max(headers, key=lambda each: headers[each].rank_match(columns))
    headers[name].check_columns(path, columns)
    return name, headers[name]


def _iter_rows(values: Any, formulas: Any) -> Iterator[list[str]]:
    """Yield each row of a worksheet, which is opened once for its results and once for formulas.

    A merged cell's value is repeated in every row of its range, in the range's first column.
    """
    merged_ranges = _read_merged_ranges(values)
    merged_cells: dict[int, tuple[int, str]] = {}  # by column index: last row number and value
    for worksheet in (values, formulas):
        worksheet.reset_dimensions()  # some programs store a size that is too small
    for number, cells in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        row = list(islice(map(_format_cell, *cells, strict=True), MAX_COLUMN_COUNT))
        for index, last_number in merged_ranges.get(number, ()):
            merged_cells[index] = last_number, row[index] if index < len(row) else ""
        merged_cells = {index: cell for index, cell in merged_cells.items() if cell[0] >= number}
        for index, (_, value) in merged_cells.items():
            row += [""] * (index + 1 - len(row))
            row[index] = value
        yield row


def _read_merged_ranges(worksheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return each range's first column index and last row number, by its first row number."""
    # A read-only worksheet has no `merged_cells`, and a writable one keeps every cell in memory.
    with worksheet._get_source() as source:
        references = _MERGED_RANGE.findall(source.read())
    ranges: dict[int, list[tuple[int, int]]] = {}
    for reference in references:
        cells = CellRange(reference.decode())
        if cells.min_col <= MAX_COLUMN_COUNT:
            ranges.setdefault(cells.min_row, []).append((cells.min_col - 1, cells.max_row))
    return ranges


def _format_cell(cell: Any, formula_cell: Any) -> str:
    """Return the cell's value as text, with dates in ISO 8601 and whole numbers as displayed."""
    match value := cell.value:
        case None:  # a formula whose result is empty text has the type "str"
            is_uncalculated = formula_cell.data_type == "f" and cell.data_type == "n"
            return UNCALCULATED_FORMULA if is_uncalculated else ""
        case bool():
            return str(value).upper()
        case int() | float() if abs(value) >= _MAX_EXACT_NUMBER:
            return f"{value:.14E}"
        case int() | float() if value.is_integer():
            is_padded = re.fullmatch("0+", cell.number_format or "")
            return str(int(value)).zfill(len(cell.number_format) if is_padded else 0)
        case datetime() if value.time() == time.min:
            return value.date().isoformat()
    return str(value)
