"""Commands for users and tokens."""

import sys
from typing import Annotated, Literal

import typer

from plugin.cli.context import ConfigOption, get_operator, open_installation
from plugin.cli.output import print_table, stdout

app = typer.Typer()
user_app = typer.Typer(no_args_is_help=True, help="People who log in to the console.")
token_app = typer.Typer(no_args_is_help=True, help="Tokens for STOW-RS, the API and MONAI Label.")
app.add_typer(user_app, name="user")
app.add_typer(token_app, name="token")


_RoleName = Literal["reviewer", "admin"]

_FULL_NAME_HELP = "As signed reports name them, such as Family^Given."
_ROLE_HELP = "An admin also manages users, tokens, models, holds and deliveries."
_BLIND_HELP = "Never show them the model's answers."


@user_app.command("add")
def add_user(
    name: str,
    config: ConfigOption,
    full_name: Annotated[str, typer.Option(help=_FULL_NAME_HELP)] = "",
    role: Annotated[
        _RoleName | None,
        typer.Option(help=_ROLE_HELP, show_default="admin for the first user, then reviewer"),
    ] = None,
    blind: Annotated[bool, typer.Option("--blind", help=_BLIND_HELP)] = False,
) -> None:
    """Add a user. Asks for the password, or reads it from a pipe."""
    from plugin.auth import users
    from plugin.database.tables import Role

    user = users.add_user(
        open_installation(config, create=True).database,
        name,
        _read_password(),
        get_operator(),
        full_name=full_name,
        role=Role(role) if role else None,
        blind=blind,
    )
    stdout.print(f"Added {user.name}. Role: {user.access_level}.")


@user_app.command("enable")
def enable_user(name: str, config: ConfigOption) -> None:
    """Enable a disabled user of single sign-on. For a local user, set a password."""
    from plugin.auth import users

    users.enable_external_user(open_installation(config).database, name, get_operator())
    stdout.print(f"{name} is enabled.")


@user_app.command("change")
def change_user(
    name: str,
    config: ConfigOption,
    full_name: Annotated[str | None, typer.Option(help=_FULL_NAME_HELP)] = None,
    role: Annotated[_RoleName | None, typer.Option(help=_ROLE_HELP)] = None,
    blind: Annotated[bool | None, typer.Option("--blind/--no-blind", help=_BLIND_HELP)] = None,
) -> None:
    """Change a user's role, blinding or full name. It applies to their open sessions too."""
    from plugin.auth import users
    from plugin.database.tables import Role

    if (full_name, role, blind) == (None, None, None):
        raise typer.BadParameter("Give --role, --blind, --no-blind or --full-name.")
    user = users.update_user(
        open_installation(config).database,
        name,
        get_operator(),
        full_name=full_name,
        role=Role(role) if role else None,
        blind=blind,
    )
    stdout.print(f"Saved {user.name} ({user.full_name}). Role: {user.access_level}.")


@user_app.command("password")
def set_password(name: str, config: ConfigOption) -> None:
    """Set a new password. That also lifts a lockout, and enables a disabled user."""
    from plugin.auth import users

    users.set_password(open_installation(config).database, name, _read_password(), get_operator())
    stdout.print(f"{name} has a new password, and is logged out everywhere.")


@user_app.command("disable")
def disable_user(name: str, config: ConfigOption) -> None:
    """End a user's access at once. Their reviews stay."""
    from plugin.auth import users

    users.set_password(open_installation(config).database, name, None, get_operator())
    stdout.print(f"Disabled {name}.")


@user_app.command("list")
def list_users(config: ConfigOption) -> None:
    """Show the users."""
    from plugin.auth import users

    rows = [
        (user.name, user.full_name, user.access_level, "" if user.is_enabled else "disabled")
        for user in users.list_users(open_installation(config).database)
    ]
    print_table(("name", "full name", "role", ""), rows)


@token_app.command("create")
def create_token(
    name: Annotated[
        str, typer.Argument(help="Names the caller in the audit trail and in routing rules.")
    ],
    config: ConfigOption,
    read: Annotated[
        bool, typer.Option("--read", help="Let it list studies too, and not only send.")
    ] = False,
    label: Annotated[
        bool, typer.Option("--label", help="Let it also fetch frames, label them and train.")
    ] = False,
) -> None:
    """Print a new token. It cannot be shown again."""
    from plugin.auth import tokens
    from plugin.database.tables import TokenScope

    scope = TokenScope.LABEL if label else TokenScope.READ if read else TokenScope.SEND
    database = open_installation(config, create=True).database
    print(tokens.create_token(database, name, scope, get_operator()))


@token_app.command("list")
def list_tokens(config: ConfigOption) -> None:
    """Show the tokens' names."""
    from plugin.auth import tokens

    rows = [
        (token.name, token.scope, f"{token.created_at:%Y-%m-%d}")
        for token in tokens.list_tokens(open_installation(config).database)
    ]
    print_table(("name", "may", "created"), rows)


@token_app.command("revoke")
def revoke_token(name: str, config: ConfigOption) -> None:
    """End a token at once."""
    from plugin.auth import tokens

    tokens.revoke_token(open_installation(config).database, name, get_operator())
    stdout.print(f"Revoked {name}.")


def _read_password() -> str:
    """Return the password from a prompt or stdin. An option would show in the process list."""
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))
    return sys.stdin.readline().rstrip("\r\n")
