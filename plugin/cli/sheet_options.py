"""The options that describe a label sheet. `LabelSheetConfig.from_options` takes their values."""

from pathlib import Path
from typing import Annotated

import typer

LabelsOption = Annotated[
    Path | None,
    typer.Option("--labels", help="A CSV or .xlsx sheet with one row for each patient or exam."),
]
IdColumnOption = Annotated[
    str | None, typer.Option("--id-column", help="The sheet's column of exam or patient IDs.")
]
LabelColumnOption = Annotated[
    str | None, typer.Option("--label-column", help="The sheet's column of diagnoses.")
]
PositiveOption = Annotated[
    str | None,
    typer.Option("--positive", help="The values that mean the finding, such as II,III,IV."),
]
NegativeOption = Annotated[
    str | None,
    typer.Option(
        "--negative",
        help="The values that mean normal; rows with any other are then left out. "
        "[default: the rest of a known scale]",
    ),
]
PatientColumnOption = Annotated[
    str | None,
    typer.Option("--patient-column", help="The column of patient IDs, if rows are exams."),
]
WorksheetOption = Annotated[
    str | None, typer.Option("--worksheet", help="The worksheet, if several have the columns.")
]
