"""Reading a label sheet, which has one row for each patient or exam."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.label_values import ValueClass, ValueClassifier
from monai_bundle.training.data.labelled_image import format_truncated_list, normalise_text
from monai_bundle.training.data.tables import TableRow, read_table

MAX_LISTED_COUNT = 200
"""A report lists this many items for one reason, and counts the others."""

type ValueList = str | int | Iterable[str | int] | None


@dataclass(frozen=True)
class LabelSheetConfig:
    """A sheet, and the meaning of its columns and values."""

    path: Path
    id_column: str
    label_column: str
    positive: tuple[str, ...]
    negative: tuple[str, ...] = ()
    """If empty, the rest of a known scale is negative, and any other value is an error."""
    patient_column: str | None = None
    worksheet: str | None = None

    @classmethod
    def from_options(
        cls,
        labels: Path | str | None,
        id_column: str | None = None,
        label_column: str | None = None,
        positive: ValueList = None,
        negative: ValueList = None,
        patient_column: str | None = None,
        worksheet: str | None = None,
    ) -> Self | None:
        """Return the config, or None if no option is given. Raises DataError if one is missing.

        `positive` and `negative` are sequences, or comma-separated strings.
        """
        positive_values, negative_values = _split_values(positive), _split_values(negative)
        if labels and id_column and label_column and positive_values:
            return cls(
                Path(labels),
                id_column,
                label_column,
                positive_values,
                negative_values,
                patient_column or None,
                worksheet or None,
            )
        required = {
            "--labels": labels,
            "--id-column": id_column,
            "--label-column": label_column,
            "--positive": positive_values,
        }
        if not any((*required.values(), negative_values, patient_column, worksheet)):
            return None
        missing = [name for name, value in required.items() if not value]
        raise DataError(f"A label sheet also needs {' and '.join(missing)}.")

    @property
    def columns(self) -> list[str]:
        """The columns that the config names."""
        return list(filter(None, (self.id_column, self.label_column, self.patient_column)))


class SheetEntry(NamedTuple):
    """A row that has an ID."""

    row: TableRow
    identifier: str
    value_class: ValueClass

    @property
    def key(self) -> str:
        """The normalised ID."""
        return normalise_text(self.identifier)

    @property
    def is_labelled(self) -> bool:
        return self.value_class in (ValueClass.POSITIVE, ValueClass.NEGATIVE)

    def __str__(self) -> str:
        return f"{self.identifier} ({self.row.location})"


@dataclass(frozen=True)
class LabelSheet:
    """The rows of a sheet, each with its class."""

    config: LabelSheetConfig
    entries: list[SheetEntry]
    rows_without_id: list[TableRow]

    def describe_values(self) -> list[str]:
        """Return lines that state each value's class and number of rows."""
        column = self.config.label_column
        counts = Counter((entry.value_class, entry.row[column]) for entry in self.entries)
        lines = [f"Values of {column!r} in {self.config.path.name}:"]
        for value_class in ValueClass:
            values = {text: count for (each, text), count in counts.items() if each is value_class}
            if values:
                items = [f"{text!r} ({count})" for text, count in sorted(values.items())]
                listing = format_truncated_list(items, MAX_LISTED_COUNT)
                lines.append(f"  {value_class}: {sum(values.values())} in all: {listing}")
        if self.rows_without_id:
            locations = [row.location for row in self.rows_without_id]
            lines.append(format_listing("Left out, rows without an ID", locations))
        return lines


def read_label_sheet(config: LabelSheetConfig, extra_columns: Sequence[str] = ()) -> LabelSheet:
    """Return the sheet's rows. Raises DataError, naming the cell, for a value without a class."""
    classifier = ValueClassifier(config.positive, config.negative)
    entries, rows_without_id = [], []
    unclassified: dict[str, TableRow] = {}
    for row in read_table(config.path, [*config.columns, *extra_columns], config.worksheet):
        if not (identifier := row.get_identifier(config.id_column)):
            rows_without_id.append(row)
            continue
        row.check_intact(config.label_column)
        if value_class := classifier.classify_value(row[config.label_column]):
            entries.append(SheetEntry(row, identifier, value_class))
        else:
            unclassified.setdefault(row[config.label_column], row)
    if unclassified:
        raise _build_value_error(config.label_column, list(unclassified.values()))
    if not entries:
        raise DataError(f"{config.path} has no row with an ID in {config.id_column!r}.")
    return LabelSheet(config, entries, rows_without_id)


def format_listing(title: str, items: Sequence[object]) -> str:
    """Return a line of a report: `title`, the number of `items`, and the items."""
    listing = format_truncated_list(items, MAX_LISTED_COUNT)
    return f"{title} ({len(items)}): {''.join(filter(str.isprintable, listing))}"


def _split_values(values: ValueList) -> tuple[str, ...]:
    if values is None:
        return ()
    items = str(values).split(",") if isinstance(values, str | int) else map(str, values)
    return tuple(filter(None, map(str.strip, items)))


def _build_value_error(column: str, rows: Sequence[TableRow]) -> DataError:
    message = "which is neither in --positive nor a lower value of the same scale."
    if others := [f"{row[column]!r} (cell {row.get_cell_name(column)})" for row in rows[1:]]:
        message += f" The same applies to {format_truncated_list(others, 20)}."
    return rows[0].build_error(
        column,
        f"{message} Correct the cell, add the value to --positive, or list the normal values "
        "with --negative: rows with any other value are then left out.",
    )
