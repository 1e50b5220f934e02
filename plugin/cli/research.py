"""Commands that take patient data out of an installation: export and erase."""

from pathlib import Path
from typing import Annotated

import typer

from plugin.cli.context import ConfigOption, get_operator, open_installation
from plugin.cli.output import stdout, strip_control_characters, track_progress

app = typer.Typer()


@app.command("export")
def export_data_set(
    directory: Annotated[Path, typer.Argument(help="A new directory.")],
    config: ConfigOption,
    held_out: Annotated[
        bool | None,
        typer.Option(
            "--held-out/--training",
            help="Only the patients who are held out of training, or only the others.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Write the reviewed cases as a pseudonymised data set, which `antrum train` reads."""
    installation = open_installation(config)

    from plugin.operations import export

    result = export.export_data_set(
        installation, directory, get_operator(), held_out=held_out, progress=track_progress
    )
    stdout.print(
        f"Wrote {result.frame_count} frames of {result.patient_count} patients, and "
        f"{directory / export.LABELS_NAME}. Text was masked in {result.masked_count} frames."
    )
    for reason, count in result.omissions.most_common():
        stdout.print(f"Left out ({reason}): {count}")
    stdout.print(
        f"The masking can miss text. Before you share the data, look at every contact sheet "
        f"({result.page_count}): {directory / 'contact-sheet-*.jpg'}",
        style="yellow",
    )


@app.command("erase")
def erase_patient(
    patient: Annotated[str, typer.Option(help="The patient ID.")],
    config: ConfigOption,
    issuer: Annotated[str | None, typer.Option(help="The issuer of that ID.")] = None,
    study: Annotated[
        list[str] | None, typer.Option(help="Only this Study Instance UID. May be repeated.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it removes.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Erase without asking.")] = False,
) -> None:
    """Remove a patient's images, results, reviews, labels and search entries, permanently."""
    from plugin.operations import erasure
    from plugin.operations.erasure_selection import PatientSelector

    installation = open_installation(config)
    selector = PatientSelector(patient.strip(), issuer, study or ())
    plan = erasure.plan_erasure(installation, selector)
    lines = [*plan.studies, ", ".join(f"{name}: {count}" for name, count in plan.counts.items())]
    lines += [f"In exports, this patient is {pseudonym}." for pseudonym in plan.pseudonyms]
    if plan.remaining_count:
        lines.append(f"Other studies with this ID, which stay: {plan.remaining_count}")
    for line in lines:
        stdout.print(strip_control_characters(line))
    if dry_run:
        stdout.print("Dry run: nothing was erased.")
        return
    if not yes:
        typer.confirm("Erase these permanently?", abort=True)
    erasure.erase_patient(installation, selector, get_operator(), plan)
    stdout.print("Erased. The PACS, backups, exports and trained models are unchanged.")
    if not installation.database.truncate_journal():
        stdout.print(
            "The database's write-ahead log is in use, and keeps old rows until Antrum next stops.",
            style="yellow",
        )
