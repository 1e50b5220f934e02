"""The review page's files, login and lease renewal. All else comes from MONAI Label's endpoints."""

from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Form, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from plugin.core.http import SESSION_COOKIE, set_session_cookie
from plugin.monai_label.client import get_json, send_request
from plugin.monai_label.datastore import build_frame_path

_TextField = Annotated[str, Form()]

router = APIRouter()


def create_page_app() -> FastAPI:
    """Return the application that serves `/` and `/review/`."""
    app = FastAPI(openapi_url=None)
    app.include_router(router)
    packages = [("plugin.monai_label", "static"), ("plugin", "static")]
    app.mount("/review/static", StaticFiles(packages=[*packages]))
    return app


@router.get("/")
async def show_page() -> Response:
    """Return the page. It contains no data, and shows the login form until there is a session."""
    return FileResponse(Path(__file__).with_name("review.html"))


@router.post("/review/session")
def log_in(request: Request, name: _TextField = "", password: _TextField = "") -> Response:
    """Verify the password through Antrum's API, and set the console's session cookie."""
    address = request.client.host if request.client else ""
    login = {"name": name, "password": password, "address": address}
    secret = send_request("POST", "session", json=login).json()["secret"]
    response = Response(status_code=HTTPStatus.NO_CONTENT)
    set_session_cookie(response, request, secret)
    return response


@router.get("/review/session")
def get_session() -> Any:
    """Return the user, their permissions and the CSRF token."""
    return get_json("session")


@router.delete("/review/session")
def log_out() -> Response:
    """End the session, in the console too."""
    send_request("DELETE", "session")
    response = Response(status_code=HTTPStatus.NO_CONTENT)
    response.delete_cookie(SESSION_COOKIE)
    return response


@router.post("/review/lease")
def renew_lease(image: str) -> Any:
    """Renew the user's lease on the frame `image`, and return the frame's current state."""
    return send_request("POST", f"{build_frame_path(image)}/lease").json()
