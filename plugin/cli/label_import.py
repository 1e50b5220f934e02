"""The command that imports pathology results: import-labels."""

from pathlib import Path
from typing import Annotated

import typer

from plugin.cli.context import ConfigOption, get_operator, open_installation
from plugin.cli.output import stdout
from plugin.cli.sheet_options import (
    IdColumnOption,
    LabelColumnOption,
    NegativeOption,
    PatientColumnOption,
    PositiveOption,
    WorksheetOption,
)
from plugin.core.errors import ApplicationError

app = typer.Typer()


@app.command("import-labels")
def import_labels(
    file: Annotated[Path, typer.Argument(help="A CSV or .xlsx sheet with one row for each exam.")],
    config: ConfigOption,
    id_column: IdColumnOption = None,
    label_column: LabelColumnOption = None,
    positive: PositiveOption = None,
    negative: NegativeOption = None,
    patient_column: PatientColumnOption = None,
    worksheet: WorksheetOption = None,
    date_column: Annotated[
        str | None,
        typer.Option(help="The exam's date. The IDs are then patient IDs, not accession numbers."),
    ] = None,
    date_format: Annotated[
        str | None, typer.Option(help="For ambiguous dates, such as %d/%m/%Y.")
    ] = None,
    olga_column: Annotated[str | None, typer.Option(help="The OLGA stage.")] = None,
    olgim_column: Annotated[str | None, typer.Option(help="The OLGIM stage.")] = None,
    metaplasia_column: Annotated[str | None, typer.Option(help="Metaplasia: yes or no.")] = None,
    h_pylori_column: Annotated[str | None, typer.Option(help="H. pylori: yes or no.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Import without asking.")] = False,
) -> None:
    """Add a sheet's pathology results to stored studies. It shows what it would do first."""
    from monai_bundle.training.data.label_sheet import LabelSheetConfig, format_listing
    from plugin.operations.label_import import RowStatus, apply_import, plan_import
    from plugin.operations.pathology_sheet import PathologyColumns

    sheet = LabelSheetConfig.from_options(
        file, id_column, label_column, positive, negative, patient_column, worksheet
    )
    assert sheet
    columns = PathologyColumns(
        date_column, date_format, olga_column, olgim_column, metaplasia_column, h_pylori_column
    )
    installation = open_installation(config)
    plan = plan_import(installation, sheet, columns)
    for line in plan.describe_rows():
        stdout.print(line)
    if set(plan.rows) == {RowStatus.NO_STUDY}:
        raise ApplicationError(
            "No row matches a stored study. The IDs must be accession numbers or, with "
            "--date-column, patient IDs. `antrum backfill` fetches studies from the PACS."
        )
    if not plan.changes:
        stdout.print("There is nothing to import.")
    elif yes or _ask_confirmation(f"Studies to change: {len(plan.changes)}. Import?"):
        outdated_rows = apply_import(installation, plan, get_operator())
        stdout.print(f"Imported: {len(plan.changes) - len(outdated_rows)}.")
        if outdated_rows:
            listing = format_listing("Left out, the study has changed meanwhile", outdated_rows)
            raise ApplicationError(f"{listing}. Run this again.")
    else:
        stdout.print("Nothing was changed. To import without a question, give --yes.")


def _ask_confirmation(question: str) -> bool:
    """Return whether the user answers yes. The end of the input means no."""
    try:
        return typer.confirm(question)
    except typer.Abort:
        stdout.print()
        return False
