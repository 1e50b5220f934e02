"""Health, readiness and metrics."""

from http import HTTPStatus

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST

from plugin.monitoring.exposition import render_metrics
from plugin.monitoring.readiness import can_accept_images
from plugin.web.authorisation import AnyToken
from plugin.web.context import ContextDependency, InstallationDependency

router = APIRouter()


@router.get("/healthz")
async def check_health(context: ContextDependency) -> dict[str, str]:
    """Return 200, or 503 if a component has stopped, or has overdue work and makes no progress."""
    if not context.is_healthy():
        raise HTTPException(
            HTTPStatus.SERVICE_UNAVAILABLE,
            "A part of the service has stopped, or makes no progress.",
        )
    return {"status": "ok"}


@router.get("/readyz")
def check_readiness(installation: InstallationDependency) -> dict[str, str]:
    """Return 200 if an image would be accepted now, and otherwise 503."""
    if not can_accept_images(installation):
        raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, "The spool's disk is nearly full.")
    return {"status": "ready"}


@router.get("/metrics")
def get_metrics(installation: InstallationDependency, _: AnyToken) -> Response:
    """Return the metrics in the Prometheus text format."""
    return Response(render_metrics(installation), media_type=CONTENT_TYPE_LATEST)
