"""Commands that connect to a PACS: demo, serve, check, backfill."""

import gc
import os
import signal
import sys
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from monai_bundle.training.config import TrainingConfig
from plugin.cli.context import ConfigOption, get_operator, open_installation
from plugin.cli.model import LightOption, SitesOption
from plugin.cli.output import stdout, track_progress
from plugin.cli.sheet_options import IdColumnOption, LabelsOption, WorksheetOption
from plugin.core.errors import ApplicationError

app = typer.Typer()

_MAX_PRINTED_ERRORS = 20
_DATE_FORMATS = ["%Y-%m-%d", "%Y%m%d"]
_STYLES_BY_LEVEL = {"ok": "green", "note": "yellow", "fix": "red"}


@app.command("demo")
def start_demo(
    images: Annotated[
        Path | None, typer.Option(help="Labelled images to use, in place of drawn ones.")
    ] = None,
    directory: Annotated[
        Path, typer.Option("--out", help="Where the demonstration is saved.")
    ] = Path("antrum-demo"),
    console: Annotated[
        bool, typer.Option("--console", help="Then leave the console running on its studies.")
    ] = False,
    label: Annotated[
        bool, typer.Option("--label", help="As --console, with MONAI Label's review page too.")
    ] = False,
    environment: Annotated[
        Path | None,
        typer.Option(help="Where --label installs MONAI Label. [default: monai-label in --out]"),
    ] = None,
    sites: SitesOption = None,
    light: LightOption = None,
) -> None:
    """Run the whole path against a PACS of its own, on this machine."""
    from plugin.demo.run import ENVIRONMENT_NAME, run_demo

    config = TrainingConfig(sites=sites, light=light)
    wait_for_stop = _wait_for_signal if console or label else None
    label_environment = (environment or directory / ENVIRONMENT_NAME) if label else None
    run_demo(
        images, config, directory, stdout.print, track_progress, wait_for_stop, label_environment
    )


@app.command("serve")
def run_service(config: ConfigOption) -> None:
    """Receive images and send results, until stopped."""
    from plugin.service import Service, open_configured_bundle

    installation = open_installation(config, create=True)
    service = Service(installation, open_configured_bundle(installation.settings))
    _exit_on_signals()
    try:
        with service.run():
            # Both reduce C-STORE latency: a full garbage collection would traverse every library's
            # objects, and by default a thread waits 5 ms each time that it reacquires the GIL.
            gc.freeze()
            sys.setswitchinterval(0.001)
            _sleep_forever()
    except SystemExit:
        # The service has stopped, but Python would join a pynetdicom thread blocked on a peer.
        exit_timer = threading.Timer(1, os._exit, [0])
        exit_timer.daemon = True
        exit_timer.start()
        installation.database.close()  # SQLite then checkpoints its write-ahead log
        raise


def _exit_on_signals() -> None:
    """Raise SystemExit on SIGTERM and SIGINT, which also aborts start-up with a clean shutdown."""
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: sys.exit(0))


def _wait_for_signal() -> None:
    _exit_on_signals()
    _sleep_forever()


def _sleep_forever() -> None:
    """Sleep in short intervals: Python runs signal handlers only when the main thread wakes."""
    while True:
        time.sleep(0.2)


@app.command("check")
def check_installation(config: ConfigOption) -> None:
    """Try the settings, the bundle, the database and every destination."""
    from plugin.core.logging import configure_logging
    from plugin.core.settings import load_settings
    from plugin.operations.check import run_checks

    configure_logging()
    levels = set()
    for result in run_checks(load_settings(config)):
        stdout.print(
            f"{result.level:4}  {result.component}: {result.message}",
            style=_STYLES_BY_LEVEL[result.level],
        )
        levels.add(result.level)
    raise typer.Exit(1 if "fix" in levels else 0)


@app.command("backfill")
def backfill_studies(
    config: ConfigOption,
    since: Annotated[
        datetime | None, typer.Option(formats=_DATE_FORMATS, help="The first study date.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=_DATE_FORMATS, help="The last one. [default: today]")
    ] = None,
    accession: Annotated[
        list[str] | None, typer.Option(help="An accession number; may be repeated.")
    ] = None,
    labels: LabelsOption = None,
    id_column: IdColumnOption = None,
    worksheet: WorksheetOption = None,
    source: Annotated[
        str | None, typer.Option(help="The destination to fetch from, if there are several.")
    ] = None,
    send: Annotated[bool, typer.Option("--send", help="Send the results too.")] = False,
    move: Annotated[
        bool, typer.Option("--move", help="Use C-MOVE to the running service, not C-GET.")
    ] = False,
) -> None:
    """Fetch studies that Antrum has not seen. Run it again to resume."""
    from plugin.operations.backfill import Backfill, build_queries
    from plugin.operations.pathology_sheet import read_accession_numbers

    if bool(accession or labels) == bool(since) or (until and not since):
        raise ApplicationError(
            "Give either --since, with or without --until, or --accession or --labels."
        )
    if labels and id_column:
        accession = [*(accession or ()), *read_accession_numbers(labels, id_column, worksheet)]
    elif labels or id_column or worksheet:
        raise ApplicationError("A sheet of accession numbers needs --labels and --id-column.")
    for number in accession or ():
        if not number.strip() or set(number) & set("*?\\"):
            raise ApplicationError(
                f"An accession number cannot be empty, or hold *, ? or a backslash: {number!r}."
            )
    queries = build_queries(
        since.date() if since else None, until.date() if until else None, accession or ()
    )
    if not queries:
        raise ApplicationError("--since is after the last day to search.")
    installation = open_installation(config, create=True)
    destinations = [each for each in installation.settings.destinations if not each.is_record]
    sources = [destination for destination in destinations if source in (None, destination.key)]
    if len(sources) != 1:
        names = ", ".join(destination.key for destination in destinations) or "none is set"
        raise ApplicationError(f"Name one of the destinations with --source: {names}.")

    job = Backfill(installation, sources[0], get_operator(), send=send, move=move)
    result = job.run(queries, track_progress)
    stdout.print(
        f"Studies found: {result.study_count}. New images fetched: {result.fetched_count}. "
        "`antrum serve` scores them behind live work."
    )
    for message in result.warnings:
        stdout.print(f"Warning: {message}", markup=False)
    if result.queued_count:
        stdout.print(
            f"Images requested that have not arrived yet: {result.queued_count}. If they do not "
            "follow, check the address that the PACS has for Antrum."
        )
    if not send:
        stdout.print(
            "Their results are recorded but not sent; to send them, run this again with --send."
        )
    if errors := result.errors:
        lines = "".join(f"\n  {message}" for message in errors[:_MAX_PRINTED_ERRORS])
        raise ApplicationError(
            f"The backfill is incomplete; run this again to resume. Errors: {len(errors)}.{lines}"
        )
