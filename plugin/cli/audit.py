"""Commands for the audit trail."""

import re
import sys
from datetime import datetime
from typing import Annotated, Literal

import typer

from plugin.cli.context import ConfigOption, get_operator, open_installation
from plugin.cli.output import stdout, strip_control_characters
from plugin.core.errors import ApplicationError

app = typer.Typer()
audit_app = typer.Typer(no_args_is_help=True, help="The audit trail.")
app.add_typer(audit_app, name="audit")

PatientOption = Annotated[str | None, typer.Option(help="A patient ID.")]
StudyOption = Annotated[str | None, typer.Option(help="A study UID.")]


@audit_app.command("show")
def show_history(
    config: ConfigOption, patient: PatientOption = None, study: StudyOption = None
) -> None:
    """Show the history of a patient or a study."""
    from plugin.audit.history import describe_details, open_history

    if patient is None and study is None:
        raise ApplicationError(
            "Give --patient or --study. For everything, use `antrum audit export`."
        )
    with open_history(open_installation(config), get_operator(), patient, study) as entries:
        for entry in entries:
            timestamp = f"{datetime.fromisoformat(entry['at']).astimezone():%Y-%m-%d %H:%M:%S}"
            summary = f"{entry['kind']} by {entry['actor']}"
            details = describe_details(entry["details"])
            line = f"{timestamp}  study {entry['study_id']}  {summary}  {details}"
            print(strip_control_characters(line))


@audit_app.command("export")
def export_events(
    config: ConfigOption,
    output_format: Annotated[Literal["csv", "json"], typer.Option("--format")] = "csv",
    patient: PatientOption = None,
    study: StudyOption = None,
) -> None:
    """Print every event, or those of a patient or a study."""
    from plugin.audit.history import open_history, write_csv, write_json

    with open_history(open_installation(config), get_operator(), patient, study) as entries:
        (write_csv if output_format == "csv" else write_json)(entries, sys.stdout)


@audit_app.command("head")
def print_chain_head(config: ConfigOption) -> None:
    """Print where the chain ends. Keep that elsewhere, for `verify --head`."""
    from plugin.database.tables import ChainHead

    with open_installation(config).database.begin_read() as session:
        head = session.get_one(ChainHead, 1)
        print(f"{head.length}:{head.hash}")


@audit_app.command("verify")
def verify_audit_chain(
    config: ConfigOption,
    head: Annotated[
        str | None, typer.Option(help="From an earlier `antrum audit head`; finds a cut tail.")
    ] = None,
) -> None:
    """Find an edited or removed event."""
    from plugin.database import audit_chain

    recorded_head = None
    if head is not None:
        if not (match := re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{64})", head.strip().lower())):
            raise ApplicationError("--head must be as `antrum audit head` prints it: LENGTH:HASH.")
        recorded_head = int(match[1]), match[2]
    with open_installation(config).database.begin_read() as session:
        verification = audit_chain.verify_chain(session, recorded_head)
    if verification.error:
        raise ApplicationError(f"The audit chain is broken: {verification.error}.")
    stdout.print(
        f"The audit chain is whole: {verification.length} events, ending in {verification.hash}."
    )
