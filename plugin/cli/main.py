"""The `antrum` command, assembled from the command groups."""

import sys
from typing import Annotated

import typer

from dicom_listener.errors import DicomError
from monai_bundle.core.errors import ModelError
from plugin import __version__
from plugin.cli import (
    access,
    admin,
    audit,
    identity,
    label_import,
    learning,
    model,
    prediction,
    pretrain,
    research,
    service,
)
from plugin.cli.output import stderr
from plugin.core.errors import ApplicationError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (
    service.app,
    model.app,
    prediction.app,
    pretrain.app,
    learning.app,
    label_import.app,
    research.app,
    admin.app,
    identity.app,
    access.app,
    audit.app,
):
    app.add_typer(group)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"antrum {__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Gastroscopy analysis for a hospital's PACS. Not a certified medical device."""


def main() -> None:
    """Run the command line. An expected error is printed, and gives exit status 1."""
    try:
        app(prog_name="antrum")
    except (ApplicationError, DicomError, ModelError, OSError) as error:
        stderr.print(f"Error: {error}", style="red")
        sys.exit(1)
