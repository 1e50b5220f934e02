"""Commands for patient identity: holds, withdrawal, and the tasks that follow from them."""

from typing import Annotated, Literal

import typer

from plugin.cli.context import ConfigOption, get_operator, open_installation
from plugin.cli.output import stdout, strip_control_characters

app = typer.Typer()
holds_app = typer.Typer(
    no_args_is_help=True, help="Studies whose patient or images are in conflict."
)
tasks_app = typer.Typer(no_args_is_help=True, help="Repair tasks at destinations.")
app.add_typer(holds_app, name="holds")
app.add_typer(tasks_app, name="tasks")

IdArgument = Annotated[
    int, typer.Argument(min=1, max=2**31 - 1, help="The number that `list` shows.")
]

_WITHDRAWAL_HINT = (
    "`antrum serve` replaces or withdraws wrong results that were already sent; "
    "`antrum tasks list` shows what is left to do."
)


@holds_app.command("list")
def list_holds(config: ConfigOption) -> None:
    """Show both sides of each hold, and what was already sent. The second arrived last."""
    from plugin.database.tables import get_deliveries
    from plugin.pipeline.hold_sides import describe_sides
    from plugin.pipeline.holds import get_open_holds

    lines = []
    with open_installation(config).database.begin_write() as session:
        for hold in get_open_holds(session):
            hold.listed_swap_count = hold.swap_count
            decision_note = f" (keeps the {hold.decision} once compared)" if hold.decision else ""
            lines.append(f"Hold {hold.id}: {hold.reason}{decision_note}")
            for side in describe_sides(hold):
                details = (
                    side.patient_study_attributes[key]
                    for key in ("PatientName", "PatientBirthDate")
                )
                lines.append(
                    f"  {side.name}: patient {side.patient_study_attributes['PatientID']} "
                    f"({', '.join(filter(None, details))}), study {side.study.uid}, "
                    f"{side.summary}, received {side.received_at.astimezone():%Y-%m-%d %H:%M:%S}"
                )
                if side.image:
                    lines[-1] += f", such as {side.image.uid} (spool file {side.image.file})"
            lines += [
                f"  already sent for {study.patient_id} to {delivery.destination}: "
                f"{delivery.object.object_type}, version {delivery.object.report.version}, "
                f"{delivery.object.uid}"
                for study in dict.fromkeys((hold.first_study, hold.second_study))
                for delivery in get_deliveries(study)
                if delivery.stored_at
            ]
    for line in lines:
        stdout.print(strip_control_characters(line))
    hint = "Resolve with: antrum holds resolve HOLD --keep first|second|both"
    stdout.print(hint if lines else "Nothing is held.")


@holds_app.command("resolve")
def resolve_hold(
    hold: IdArgument,
    keep: Annotated[
        Literal["first", "second", "both"], typer.Option(help="The side that is right.")
    ],
    config: ConfigOption,
) -> None:
    """Resolve a hold by choosing the correct side. The other is no longer reported."""
    from plugin.pipeline import resolution

    decision = resolution.ConflictResolution(keep)
    if resolution.resolve_hold(open_installation(config), hold, decision, get_operator()):
        stdout.print(f"Hold {hold} is resolved. {_WITHDRAWAL_HINT}")
    else:
        stdout.print(
            f"Hold {hold} is decided, and ends once `antrum serve` has compared its images."
        )


@app.command("withdraw")
def withdraw_study(
    study: Annotated[str, typer.Option(help="The Study Instance UID.")],
    config: ConfigOption,
    patient: Annotated[
        str | None, typer.Option(help="The patient ID, if several patients have that UID.")
    ] = None,
) -> None:
    """Withdraw a study that is filed under the wrong patient, with its results."""
    from plugin.pipeline.resolution import withdraw_by_uid

    withdrawn = withdraw_by_uid(open_installation(config), study, patient, get_operator())
    stdout.print(
        strip_control_characters(
            f"The study of patient {withdrawn.patient_id} is withdrawn. {_WITHDRAWAL_HINT}"
        )
    )


@tasks_app.command("list")
def list_tasks(config: ConfigOption) -> None:
    """Show the open tasks, and the wrong results that each is about."""
    from plugin.delivery.tasks import describe_task, get_open_tasks, get_wrong_results

    installation = open_installation(config)
    destination_keys = [destination.key for destination in installation.settings.destinations]
    with installation.database.begin_read() as session:
        open_tasks = get_open_tasks(session)
        for task in open_tasks:
            study = task.study
            stdout.print(
                strip_control_characters(
                    f"Task {task.id}: patient {study.patient_id}, study {study.uid}"
                )
            )
            stdout.print(strip_control_characters(f"  {describe_task(task, destination_keys)}"))
            for result in (
                delivery.object for delivery in get_wrong_results(study, task.destination)
            ):
                stdout.print(
                    f"  {result.object_type}, version {result.report.version}, {result.uid}"
                )
    stdout.print("Close with: antrum tasks close TASK" if open_tasks else "No task is open.")


@tasks_app.command("close")
def close_task(task: IdArgument, config: ConfigOption) -> None:
    """Close a task that you have completed. Antrum then does nothing more about it."""
    from plugin.delivery.tasks import close_task_manually

    close_task_manually(open_installation(config), task, get_operator())
    stdout.print(f"Task {task} is closed.")
