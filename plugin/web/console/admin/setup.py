"""The setup checklist's page."""

from fastapi import APIRouter, Request, Response

from plugin.web.authorisation import AdminSession, AdminViewSession
from plugin.web.console.admin.checklist import build_checklist
from plugin.web.console.admin.forms import render_form_page
from plugin.web.context import InstallationDependency

router = APIRouter(prefix="/admin/setup")


@router.get("")
def show_checklist(
    request: Request, installation: InstallationDependency, _: AdminViewSession
) -> Response:
    """Return the checklist without waiting for destinations, which its script then tests."""
    items = build_checklist(installation, should_connect=False)
    return render_form_page(request, "setup.html", None, items=items)


@router.post("")
def run_checks(request: Request, installation: InstallationDependency, _: AdminSession) -> Response:
    """Connect to each destination, and return the checklist with the results."""
    items = build_checklist(installation, should_connect=True)
    return render_form_page(request, "setup.html", None, items=items)
