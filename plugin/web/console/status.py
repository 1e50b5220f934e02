"""The status page, and the actions that it offers an admin."""

from dataclasses import asdict
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Path, Query, Request, Response
from fastapi.responses import FileResponse

from plugin.database.tables import CURRENT_STATES, get_utc_now
from plugin.delivery import destinations, tasks
from plugin.monitoring.refusals import LISTING_DAYS
from plugin.pipeline import resolution
from plugin.review.annotator import Annotator
from plugin.review.overview import OverviewSelection, open_overview
from plugin.web.authorisation import AdminSession, CurrentSession
from plugin.web.console.model_card import get_card_image_path, render_model_card
from plugin.web.console.pages import redirect_to, render_page
from plugin.web.context import ContextDependency, InstallationDependency, RowId

router = APIRouter()


@router.get("/status")
def show_status(
    request: Request,
    installation: InstallationDependency,
    user_session: CurrentSession,
    selection: Annotated[OverviewSelection, Query()],
) -> Response:
    """Return the status page."""
    with open_overview(installation, user_session.user, selection) as overview:
        # A card has figures on the reviewed studies, so it is hidden with the other results.
        model_hash = overview.active_hash if overview.results else None
        return render_page(
            request,
            "status.html",
            **vars(overview),
            selection=selection,
            listener=installation.settings.listener,
            current_time=get_utc_now(),
            current_states=CURRENT_STATES,
            refusal_days=LISTING_DAYS,
            model_card=model_hash and render_model_card(installation.models_directory / model_hash),
            describe_task=tasks.describe_task,
        )


@router.get("/models/{model}/{name}.png")
def get_card_image(
    installation: InstallationDependency,
    user_session: CurrentSession,
    model: Annotated[str, Path(pattern=r"^[0-9a-f]{64}$")],
    name: Annotated[str, Path(pattern=r"^[a-z_]{1,32}$")],
) -> Response:
    """Return an image from the card of the model whose hash is `model`."""
    Annotator.from_user(user_session.user).require_unblinded("model cards")
    return FileResponse(get_card_image_path(installation.models_directory / model, name))


@router.post("/status/retry")
def retry_deliveries(
    context: ContextDependency,
    user_session: AdminSession,
    destination: Annotated[str, Form(pattern=r"^[^\x00]+$")],
    target: Annotated[str | None, Form()] = None,
) -> Response:
    """Retry the deliveries to `destination` now, or move them to `target`."""
    principal = user_session.user.principal
    retry = destinations.retry_deliveries(context.installation, destination, principal, target)
    context.wake_pipeline()
    query = asdict(retry)
    query["retried"] = query.pop("destination")
    return redirect_to(f"/status?{urlencode(query)}")


@router.post("/status/holds/{hold_id}")
def resolve_hold(
    context: ContextDependency,
    user_session: AdminSession,
    hold_id: RowId,
    decision: Annotated[resolution.ConflictResolution, Form(alias="keep")],
    swap_count: Annotated[int | None, Form()] = None,
) -> Response:
    """Resolve a hold. `swap_count` is the value that the hold had when the page showed it."""
    principal = user_session.user.principal
    resolution.resolve_hold(context.installation, hold_id, decision, principal, swap_count)
    context.wake_pipeline()
    return redirect_to(f"/status?resolved_hold={hold_id}")


@router.post("/status/tasks/{task_id}")
def close_task(
    installation: InstallationDependency, user_session: AdminSession, task_id: RowId
) -> Response:
    """Close a task manually."""
    tasks.close_task_manually(installation, task_id, user_session.user.principal)
    return redirect_to(f"/status?closed_task={task_id}")
