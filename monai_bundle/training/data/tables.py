"""Reading a CSV or .xlsx table as people keep one, with titles and empty rows."""

import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from openpyxl.utils import get_column_letter

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.csv_rows import read_csv_rows
from monai_bundle.training.data.labelled_image import normalise_text
from monai_bundle.training.data.table_header import TableHeader
from monai_bundle.training.data.workbook_rows import UNCALCULATED_FORMULA, read_workbook_rows

ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst")
BLANK_VALUES = {"", "-", "--", "?", "n/a", "na", "<na>", "#n/a", "nan", "null"}
"""What people and programs write for a missing value, after `normalise_text`."""
MISSING_VALUES = BLANK_VALUES | {"none"}
"""The same for a column of identifiers. As a diagnosis, "none" is a value."""

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# What a spreadsheet leaves of a value: an error in any language, a column that was too narrow, or
# a long number that was rounded to scientific notation.
_DESTROYED_VALUE = re.compile(r"#\D*|#.*[!?]|err:\d+|\d([.,]\d+)?e\+\d+|\d[.,]\d+e\d+")
_FORMULA_ESCAPE = re.compile(r"^'(?=\s*[=+@-])")  # as `monai_bundle.core.csv_files` writes it

_UNPACK_ADVICE = "is an archive. Unpack it first, and give the directory or the label file in it"
_SPREADSHEET_ADVICE = "is a spreadsheet. Save it as CSV UTF-8 or as .xlsx"
_ADVICE_BY_SUFFIX = {
    **dict.fromkeys(ARCHIVE_SUFFIXES, _UNPACK_ADVICE),
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers"), _SPREADSHEET_ADVICE),
}


@dataclass(frozen=True)
class TableRow:
    """A data row. Indexing it with a column's title gives the cell's text."""

    path: Path
    header: TableHeader
    cells: Sequence[str]
    number: int
    """The row number that a spreadsheet shows."""
    location: str
    """Such as "line 7" in a CSV file, or "row 7" in a workbook."""

    def __getitem__(self, column: str) -> str:
        return self.cells[self.header.get_index(column)]

    def get_optional(self, column: str | None) -> str:
        """Return the cell's text, or "" if the table has no such column."""
        return self[column] if column and column in self.header else ""

    def get_cell_name(self, column: str) -> str:
        """Return the cell's reference, such as "C7"."""
        return f"{get_column_letter(self.header.get_index(column) + 1)}{self.number}"

    def get_attributes(self, used_columns: Collection[str]) -> tuple[tuple[str, str], ...]:
        """Return (title, text) for each column that has a title and is not in `used_columns`."""
        excluded_names = {"", *map(normalise_text, used_columns)}
        columns = zip(self.header.names, self.header.titles, self.cells, strict=False)
        return tuple((title, cell) for name, title, cell in columns if name not in excluded_names)

    def build_error(self, column: str, message: str) -> DataError:
        """Return an error that names the cell and its value, followed by `message`."""
        return DataError(
            f"{self.path}, {self.location}: the {column} is {self[column]!r} "
            f"(cell {self.get_cell_name(column)}), {message}"
        )

    def check_intact(self, column: str) -> None:
        """Raise DataError if the cell holds an error or a rounded number, in place of its value."""
        value = normalise_text(self[column])
        if self[column] == UNCALCULATED_FORMULA:
            raise self.build_error(
                column, "a formula without a stored result. Open the file in Excel, and save it."
            )
        if value not in BLANK_VALUES and _DESTROYED_VALUE.fullmatch(value):
            raise self.build_error(
                column,
                "so a spreadsheet has destroyed it. Export the column again, formatted as text.",
            )

    def get_identifier(self, column: str) -> str:
        """Return the cell as an ID in its own letter case, or "" if it is missing."""
        self.check_intact(column)
        if normalise_text(self[column]) in MISSING_VALUES:
            return ""
        text = "".join(filter(str.isprintable, " ".join(self[column].split()))).strip()
        # pandas writes a whole number as 12.0, and exports protect an ID as ="0012" or '0012.
        match = re.fullmatch(r"""(\d+)[.,]0|="(.+)"|'(\d+)""", text)
        return next(filter(None, match.groups())) if match else text


def read_table(
    path: Path, required_columns: Sequence[str], worksheet: str | None = None
) -> Iterator[TableRow]:
    """Yield the rows below the header, without empty ones and repetitions of the header."""
    if not path.is_file():
        raise DataError(f"{path} does not exist, or is not a file.")
    if advice := _ADVICE_BY_SUFFIX.get(path.suffix.lower()):
        raise DataError(f"{path} {advice}.")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        unit, (header, rows) = "row", read_workbook_rows(path, required_columns, worksheet)
    elif zipfile.is_zipfile(path):
        raise DataError(
            f"{path} is an archive or a spreadsheet. Unpack it, or save it as CSV UTF-8 or .xlsx."
        )
    elif worksheet:
        raise DataError(f"{path} is not an .xlsx file, so it has no worksheet {worksheet!r}.")
    else:
        unit, (header, rows) = "line", read_csv_rows(path, required_columns)
    indices = [header.get_index(column) for column in required_columns]
    is_below_header = False
    for number, (position, cells) in enumerate(rows, 1):
        if not any(cell.strip() for cell in cells):
            continue
        values = [_FORMULA_ESCAPE.sub("", cell.strip()) for cell in cells]
        values += [""] * (len(header.names) - len(values))
        if all(normalise_text(values[index]) == header.names[index] for index in indices):
            is_below_header = True
        elif is_below_header:
            yield TableRow(path, header, values, number, f"{unit} {position}")
