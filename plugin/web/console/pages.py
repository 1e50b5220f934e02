"""Rendering templates, and their filters."""

import re
from datetime import datetime
from http import HTTPStatus

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from plugin.audit.history import describe_details
from plugin.reports.wording import format_count, format_percent, format_person_name, format_warning


def _format_timestamp(timestamp: datetime | str, with_seconds: bool = False) -> str:
    """Return a datetime or ISO 8601 string as local time, to the minute or the second."""
    if isinstance(timestamp, str):
        timestamp = datetime.fromisoformat(timestamp)
    local_time = timestamp.astimezone()
    return f"{local_time:%Y-%m-%d %H:%M}" + (f":{local_time:%S}" if with_seconds else "")


_environment = Environment(
    loader=PackageLoader("plugin.web.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters.update(
    format_timestamp=_format_timestamp,
    format_date=lambda date: re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", date),
    format_percent=format_percent,
    format_person_name=format_person_name,
    format_count=format_count,
    format_warning=format_warning,
    describe_details=describe_details,
    format_identifier=lambda name: name.replace("_", " ").capitalize(),
)


def render_page(
    request: Request, template_name: str, status_code: int = 200, /, **variables: object
) -> HTMLResponse:
    """Return the template rendered with `variables`.

    Every template also gets `user_session` (None without a login), `is_admin` and `request_path`.
    """
    user_session = getattr(request.state, "user_session", None)
    user = user_session and user_session.user
    common_variables = {
        "user_session": user_session,
        "is_admin": bool(user and user.is_admin),
        "request_path": request.url.path,
    }
    html = _environment.get_template(template_name).render(common_variables | variables)
    return HTMLResponse(html, status_code)


def redirect_to(path: str) -> RedirectResponse:
    """Return a 303 redirect to `path`."""
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)
