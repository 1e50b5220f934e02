"""Reading the pathology results and exam dates of a label sheet."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from monai_bundle.training.data.label_sheet import LabelSheetConfig, SheetEntry
from monai_bundle.training.data.label_values import Scale, ScaleValue, ValueClass, parse_value
from monai_bundle.training.data.labelled_image import normalise_text
from monai_bundle.training.data.tables import BLANK_VALUES, TableRow, read_table
from plugin.core.annotations import STAGES, Histology
from plugin.core.errors import ApplicationError
from plugin.core.text import normalise_date

_TIME_OF_DAY = re.compile(r"[ ,t]+\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?$")
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_MAX_VALUE_LENGTH = 200


@dataclass(frozen=True)
class PathologyColumns:
    """A sheet's optional columns for an import."""

    date: str | None = None
    """If given, the ID column holds patient IDs. Otherwise it holds accession numbers."""
    date_format: str | None = None
    """A `strptime` format for the dates that are not in ISO 8601."""
    olga_stage: str | None = None
    olgim_stage: str | None = None
    metaplasia: str | None = None
    h_pylori: str | None = None

    @property
    def names(self) -> list[str]:
        """The columns that are given."""
        columns = self.date, self.olga_stage, self.olgim_stage, self.metaplasia, self.h_pylori
        return list(filter(None, columns))


def read_results(
    entry: SheetEntry, config: LabelSheetConfig, columns: PathologyColumns
) -> dict[str, object]:
    """Return the StudyAnnotation fields that the sheet has a column for, from a labelled row."""
    row, is_positive = entry.row, entry.value_class is ValueClass.POSITIVE
    results: dict[str, object] = {
        "histology": Histology.POSITIVE if is_positive else Histology.NEGATIVE,
        "comment": f"{config.label_column}: {row[config.label_column][:_MAX_VALUE_LENGTH]}",
    }
    for name in ("olga_stage", "olgim_stage"):
        if column := getattr(columns, name):
            results[name] = _read_stage(row, column)
    for name in ("metaplasia", "h_pylori"):
        if column := getattr(columns, name):
            results[name] = _read_answer(row, column)
    # A stored stage above 0 means atrophy, so one below the user's cut-off stays in the comment.
    is_label = normalise_text(columns.olga_stage or "") == normalise_text(config.label_column)
    if is_label and not is_positive and results["olga_stage"] != "0":
        results["olga_stage"] = ""
    return results


def read_date(row: TableRow, column: str, date_format: str | None) -> str:
    """Return the cell's date as YYYYMMDD, or "" if it is blank. Raises DataError if ambiguous."""
    text = normalise_text(row[column])
    if text in BLANK_VALUES:
        return ""
    text = _TIME_OF_DAY.sub("", text)
    spaced = " ".join(re.findall(r"[^\W_]+", text))
    if date_format:  # a workbook's date cells are in ISO 8601, whatever they display
        candidates = [(text, date_format), (row[column], date_format), (text, "%Y-%m-%d")]
    elif normalised := normalise_date(text):
        return normalised
    else:
        candidates = [(spaced, each) for each in _UNAMBIGUOUS_FORMATS]
    for candidate in candidates:
        with suppress(ValueError):
            return f"{datetime.strptime(*candidate):%Y%m%d}"
    raise row.build_error(
        column,
        f"which is no date in the format {date_format}."
        if date_format
        else "which is no date, or an ambiguous one. Write it as 2024-01-31, or give "
        "--date-format, such as %d/%m/%Y or %m/%d/%Y.",
    )


def read_accession_numbers(path: Path, column: str, worksheet: str | None) -> list[str]:
    """Return the distinct values of `column`, in the order of their rows."""
    numbers = (row.get_identifier(column) for row in read_table(path, [column], worksheet))
    if distinct := list(dict.fromkeys(filter(None, numbers))):
        return distinct
    raise ApplicationError(f"{path} has no accession number in {column!r}.")


def _read_stage(row: TableRow, column: str) -> str:
    match parse_value(row[column]):
        case ScaleValue(Scale.STAGE, rank):
            return str(STAGES[rank])
        case text if text in BLANK_VALUES:
            return ""
    raise row.build_error(column, "which is no stage from 0 to IV. Correct or empty the cell.")


def _read_answer(row: TableRow, column: str) -> Histology | None:
    match parse_value(row[column]):
        case ScaleValue(Scale.ANSWER | Scale.STAGE, 0):
            return Histology.NEGATIVE
        case ScaleValue(Scale.ANSWER | Scale.STAGE, 1):
            return Histology.POSITIVE
        case text if text in BLANK_VALUES:
            return None
    raise row.build_error(
        column, "which is none of yes/no, positive/negative and 1/0. Correct or empty the cell."
    )
