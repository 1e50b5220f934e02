"""The list of models and the page of each: training, comparison, activation and rollback.

A bundle contains code, so no route accepts one.
"""

from concurrent.futures import BrokenExecutor
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from monai_bundle.core.errors import ModelError
from monai_bundle.training.config import TrainingConfig
from plugin.core.errors import ApplicationError
from plugin.learning import activation
from plugin.learning.background_job import JobProgress
from plugin.learning.catalogue import describe_missing_labels, read_catalogue
from plugin.learning.training_job import TrainingJobRunner
from plugin.storage.installation import Installation
from plugin.web.authorisation import AdminSession, AdminViewSession
from plugin.web.console.admin.forms import TextField, render_form_page
from plugin.web.console.model_card import render_model_card
from plugin.web.console.pages import redirect_to
from plugin.web.context import ContextDependency, InstallationDependency, JobRunnerDependency, RowId

_ActivationIdField = Annotated[int, Form()]
"""The latest activation when the page was opened, on which its confirmation was based."""

_ACTIVATION_ERRORS = (ApplicationError, ModelError, BrokenExecutor)

router = APIRouter(prefix="/admin/models")


@router.get("")
def show_models(
    request: Request,
    installation: InstallationDependency,
    job_runner: JobRunnerDependency,
    _: AdminViewSession,
) -> Response:
    """Return the list of models, with the state of training."""
    return _render_models(request, installation, job_runner)


@router.get("/progress")
def get_progress(
    job_runner: JobRunnerDependency, _: AdminViewSession, job: Literal["training", "comparison"]
) -> JobProgress | None:
    """Return the progress of `job`, or null if it is not running."""
    status = job_runner.find_status() if job == "training" else job_runner.find_comparison_status()
    return status.progress if status else None


@router.post("/train")
def start_training(
    request: Request,
    installation: InstallationDependency,
    job_runner: JobRunnerDependency,
    user_session: AdminSession,
    sites: TextField = "",
    light: TextField = "",
) -> Response:
    """Start training a candidate. An empty `sites` or `light` means the default scope's."""
    config = TrainingConfig(sites=sites.strip() or None, light=light or None)
    try:
        config.get_scope(read_catalogue(installation).finding)  # raises for an invalid option
        job_runner.start_job(user_session.user.principal, config)
    except (ApplicationError, ModelError) as error:
        return _render_models(request, installation, job_runner, error, sites=sites, light=light)
    return redirect_to("/admin/models")


@router.post("/rollback")
def roll_back_model(
    request: Request,
    context: ContextDependency,
    job_runner: JobRunnerDependency,
    user_session: AdminSession,
    activation_id: _ActivationIdField,
) -> Response:
    """Undo the last activation."""
    installation, principal = context.installation, user_session.user.principal
    try:
        activation.roll_back_model(
            installation, principal, context.workers.load_model, activation_id
        )
    except _ACTIVATION_ERRORS as error:
        return _render_models(request, installation, job_runner, error)
    context.wake_pipeline()
    return redirect_to("/admin/models?done=rollback")


@router.get("/{model_id}")
def show_model(
    request: Request,
    installation: InstallationDependency,
    job_runner: JobRunnerDependency,
    _: AdminViewSession,
    model_id: RowId,
) -> Response:
    """Return the page of one model, with its card and its latest comparison."""
    return _render_model(request, installation, job_runner, model_id)


@router.post("/{model_id}/compare")
def start_comparison(
    request: Request,
    installation: InstallationDependency,
    job_runner: JobRunnerDependency,
    _: AdminSession,
    model_id: RowId,
) -> Response:
    """Start comparing a model with the active one."""
    model = read_catalogue(installation).get_entry(model_id).model
    try:
        job_runner.start_comparison(model.hash)
    except ApplicationError as error:
        return _render_model(request, installation, job_runner, model_id, error)
    return redirect_to(f"/admin/models/{model_id}")


@router.post("/{model_id}/activate")
def activate_model(
    request: Request,
    context: ContextDependency,
    job_runner: JobRunnerDependency,
    user_session: AdminSession,
    model_id: RowId,
    activation_id: _ActivationIdField,
) -> Response:
    """Make a model the active one."""
    installation, principal = context.installation, user_session.user.principal
    model = read_catalogue(installation).get_entry(model_id).model
    try:
        activation.activate_model(
            installation, model.hash, principal, context.workers.load_model, activation_id
        )
    except _ACTIVATION_ERRORS as error:
        return _render_model(request, installation, job_runner, model_id, error)
    context.wake_pipeline()
    return redirect_to("/admin/models?done=activation")


def _render_models(
    request: Request,
    installation: Installation,
    job_runner: TrainingJobRunner,
    error: Exception | None = None,
    **form: str,
) -> Response:
    training = job_runner.find_status()  # before the catalogue, which must include its candidate
    catalogue = read_catalogue(installation)
    manifest = catalogue.active_entry.manifest if catalogue.active_entry else None
    return render_form_page(
        request,
        "models.html",
        error,
        catalogue=catalogue,
        training=training,
        default_scope=manifest.scope if manifest else catalogue.finding.default_scope,
        missing_labels=describe_missing_labels(installation, catalogue.finding),
        form=form,
    )


def _render_model(
    request: Request,
    installation: Installation,
    job_runner: TrainingJobRunner,
    model_id: int,
    error: Exception | None = None,
) -> Response:
    catalogue = read_catalogue(installation)
    entry = catalogue.get_entry(model_id)
    return render_form_page(
        request,
        "model.html",
        error,
        catalogue=catalogue,
        entry=entry,
        comparison_status=job_runner.find_latest_comparison(entry.model.hash),
        model_card=render_model_card(installation.models_directory / entry.model.hash),
    )
