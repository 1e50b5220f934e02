"""Commands for an installation's models, and for MONAI Label."""

from pathlib import Path
from typing import Annotated

import typer

from monai_bundle.core.errors import BundleError
from plugin.cli.context import ConfigOption, get_operator, open_installation
from plugin.cli.output import print_table, stdout, track_progress

app = typer.Typer()
model_app = typer.Typer(
    no_args_is_help=True, help="The installation's models: compare, activate, roll back."
)
app.add_typer(model_app, name="model")

ModelArgument = Annotated[str, typer.Argument(help="Its number or hash in `antrum model list`.")]


@model_app.command("list")
def list_models(config: ConfigOption) -> None:
    """Show the models, and which is active."""
    from plugin import registry

    installation = open_installation(config)
    with installation.database.begin_read() as session:
        active_hash = registry.get_active_hash(session)
        rows = []
        for model in registry.list_models(session):
            try:
                manifest = registry.get_bundle(installation, model.hash).manifest
                description = (
                    manifest.finding.name,
                    "validated" if manifest.validated else "research only",
                )
            except BundleError:
                description = "", "damaged: add it again"
            added_at = f"{model.created_at.astimezone():%Y-%m-%d %H:%M}"
            state = "active" if model.hash == active_hash else ""
            rows.append((model.id, model.hash[:12], state, *description, added_at, model.origin))
    print_table(("", "hash", "", "finding", "use", "added", "from"), rows)


@model_app.command("add")
def add_model(
    bundle: Annotated[Path, typer.Argument(help="From `antrum train --out`.")], config: ConfigOption
) -> None:
    """Add a bundle as a candidate. It is not activated."""
    from monai_bundle.inference.manifest import Bundle
    from plugin import registry

    loaded_bundle = Bundle.open(bundle)
    registry.reject_demonstration(loaded_bundle)
    model = registry.add_model(
        open_installation(config, create=True),
        loaded_bundle,
        str(loaded_bundle.root),
        get_operator(),
    )
    stdout.print(f"It is model {model.id} ({model.hash[:12]}).")


@model_app.command("compare")
def compare_models(name: ModelArgument, config: ConfigOption) -> None:
    """Test a candidate and the active model on the reviewed patients who are held out."""
    from plugin import registry
    from plugin.learning.comparison import compare_with_active_model

    installation = open_installation(config)
    bundle = registry.find_model(installation, name)
    comparison = compare_with_active_model(installation, bundle, track_progress)
    stdout.print(comparison.summary)
    titles = [
        f"{title} {model_hash[:12]}"
        for title, model_hash in zip(comparison.columns, comparison.models, strict=True)
    ]
    print_table(("", *titles), comparison.rows)
    for warning in comparison.warnings:
        stdout.print(warning, style="yellow")


@model_app.command("activate")
def activate_model(name: ModelArgument, config: ConfigOption) -> None:
    """Make a model the active one. A running service takes it up at once."""
    from plugin import registry
    from plugin.learning import activation
    from plugin.runtime import jobs

    installation = open_installation(config)
    bundle = registry.find_model(installation, name)
    activation.activate_model(installation, bundle.hash, get_operator(), jobs.load_model)
    warning = "" if bundle.manifest.validated else ' Its results say "research only".'
    stdout.print(f"{bundle.hash[:12]} is active.{warning}")


@model_app.command("rollback")
def roll_back_model(config: ConfigOption) -> None:
    """Undo the last activation."""
    from plugin.learning import activation
    from plugin.runtime import jobs

    bundle = activation.roll_back_model(open_installation(config), get_operator(), jobs.load_model)
    stdout.print(f"{bundle.hash[:12]} is active." if bundle else "No model is active.")


@app.command("label")
def launch_monai_label(
    config: ConfigOption,
    port: Annotated[int, typer.Option(min=1, max=65535, help="Where it listens.")] = 8000,
    host: Annotated[
        str, typer.Option(help="Its address. Other than loopback, it needs [web.tls].")
    ] = "127.0.0.1",
    environment: Annotated[
        Path | None, typer.Option(help="Where to install it. [default: monai-label in data_dir]")
    ] = None,
) -> None:
    """Install MONAI Label in an environment of its own, and run it with its review page."""
    from plugin.operations.monai_label_launcher import LabelServerConfig, run_monai_label

    installation = open_installation(config)
    directory = environment or installation.settings.data_dir / "monai-label"
    server_config = LabelServerConfig(directory.absolute(), port, host)
    raise typer.Exit(run_monai_label(installation, server_config, get_operator(), stdout.print))
