"""Commands that administer an installation: status, backup and restore."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from plugin.cli.context import ConfigOption, get_operator, open_installation
from plugin.cli.output import print_table, stderr, stdout, strip_control_characters, track_progress
from plugin.core.errors import ApplicationError

if TYPE_CHECKING:
    from plugin.operations.backup import CopyResult

app = typer.Typer()


@app.command("status")
def show_status(
    config: ConfigOption, limit: Annotated[int, typer.Option(min=1, max=10000)] = 20
) -> None:
    """Show the state of the latest studies, and what was recently refused."""
    from plugin.monitoring.refusals import list_refusals
    from plugin.review.worklist import list_recent_studies

    with open_installation(config).database.begin_read() as session:
        studies = list_recent_studies(session, limit + 1)
        refusal_list = list_refusals(session)
    print_table(
        ("received", "patient", "accession", "images", "state", "result", "note"),
        (
            (
                f"{study.received_at.astimezone():%Y-%m-%d %H:%M}",
                study.patient_id,
                study.accession_number,
                study.images,
                study.state,
                study.outcome,
                study.note,
            )
            for study in studies[:limit]
        ),
    )
    if len(studies) > limit:
        stdout.print(f"Only the latest {limit} are shown. For more, raise --limit.")
    for refusal in refusal_list.refusals:
        line = (
            f"{refusal.last_refused_at.astimezone():%Y-%m-%d %H:%M} Refused {refusal.subject} of "
            f"{refusal.calling_ae_title}: {refusal.reason}"
        )
        stdout.print(strip_control_characters(line), style="yellow")
    if omitted_count := refusal_list.total_count - len(refusal_list.refusals):
        stdout.print(f"Older refusals that are not shown: {omitted_count}.", style="yellow")


@app.command("backup")
def back_up_installation(
    directory: Annotated[Path, typer.Argument(help="A new directory.")], config: ConfigOption
) -> None:
    """Copy the database, images, results and models. The service can keep running."""
    from plugin.operations.backup import create_backup

    _print_copy_result(
        create_backup(open_installation(config), directory, get_operator(), track_progress),
        f"Backed up to {directory}",
    )


@app.command("restore")
def restore_installation(
    directory: Annotated[Path, typer.Argument(help="From `antrum backup`.")], config: ConfigOption
) -> None:
    """Fill an empty installation from a backup, on SQLite or PostgreSQL."""
    from plugin.core.logging import configure_logging
    from plugin.core.settings import load_settings
    from plugin.operations.backup import restore_backup

    configure_logging()
    _print_copy_result(
        restore_backup(directory, load_settings(config), get_operator(), track_progress), "Restored"
    )


def _print_copy_result(result: CopyResult, title: str) -> None:
    stdout.print(f"{title}: {result.event_count} events and {result.file_count} files.")
    for warning in result.warnings:
        stderr.print(f"Warning: {warning}", style="yellow")
    if result.errors:
        raise ApplicationError(" ".join(result.errors))
