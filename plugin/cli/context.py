"""The option and helpers that are common to the commands that open an installation."""

import getpass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from plugin.core.events import Principal, PrincipalType

if TYPE_CHECKING:
    from plugin.storage.installation import Installation

ConfigOption = Annotated[Path, typer.Option(envvar="ANTRUM_CONFIG", help="The settings file.")]


def open_installation(config: Path, *, create: bool = False) -> Installation:
    """Configure logging, and return the installation of the settings file `config`."""
    from plugin.core.logging import configure_logging
    from plugin.core.settings import load_settings
    from plugin.storage.installation import Installation

    configure_logging()
    return Installation.open(load_settings(config), create=create)


def get_operator() -> Principal:
    """Return the operating system account that runs the command, as an audit principal."""
    return Principal(PrincipalType.SHELL, getpass.getuser())
