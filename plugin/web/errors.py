"""Turning exceptions into responses: JSON on the paths for programs, and otherwise a page."""

from http import HTTPStatus

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from monai_bundle.core.errors import BundleError, ResourceError
from plugin.core.errors import ApplicationError, ConflictError, NotFoundError, PermissionDeniedError
from plugin.core.http import SECURITY_HEADERS
from plugin.runtime.polling_loop import DATABASE_ERRORS
from plugin.web.console.errors import describe_validation_error, render_error_page
from plugin.web.console.login import render_login_form

_ERROR_STATUS_CODES = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    PermissionDeniedError: HTTPStatus.FORBIDDEN,
}
_JSON_PATH_PREFIXES = ("/api/", "/dicom-web/", "/metrics", "/healthz", "/readyz")

log = structlog.get_logger()


def add_error_handlers(app: FastAPI) -> None:
    """Register the handlers for expected and for unexpected exceptions."""
    for error_type in (
        HTTPException,
        RequestValidationError,
        ApplicationError,
        *DATABASE_ERRORS,
        OSError,
        BundleError,
        ResourceError,
    ):
        app.add_exception_handler(error_type, _handle_expected_error)
    app.add_exception_handler(Exception, _handle_unexpected_error)


def _handle_expected_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = _render_error(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        describe = _list_field_errors if _expects_json(request) else describe_validation_error
        return _render_error(request, HTTPStatus.UNPROCESSABLE_CONTENT, describe(error))
    if isinstance(error, ApplicationError):
        status_code = _ERROR_STATUS_CODES.get(type(error), HTTPStatus.BAD_REQUEST)
        return _render_error(request, status_code, str(error))
    if isinstance(error, BundleError | ResourceError):
        return _render_error(request, HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    log.error("request_failed", exc_info=(type(error), error, None))
    message = "The database or the disk is not available. Try again shortly."
    return _render_error(request, HTTPStatus.SERVICE_UNAVAILABLE, message)


def _handle_unexpected_error(request: Request, _: Exception) -> Response:
    """Runs outside SecurityMiddleware. Uvicorn then logs the error and closes the connection."""
    message = (
        "Antrum had an unexpected error, which is in its log. Check whether your last action "
        "took effect, and tell an administrator if the error recurs."
    )
    response = _render_error(request, HTTPStatus.INTERNAL_SERVER_ERROR, message)
    response.headers.update(SECURITY_HEADERS | {"Connection": "close"})
    return response


def _render_error(request: Request, status_code: int, message: str) -> Response:
    if _expects_json(request):
        return JSONResponse({"detail": message}, status_code)
    if status_code == HTTPStatus.UNAUTHORIZED:
        return render_login_form(request, status_code)
    return render_error_page(request, status_code, message)


def _expects_json(request: Request) -> bool:
    return request.url.path.startswith(_JSON_PATH_PREFIXES)


def _list_field_errors(error: RequestValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, detail['loc'][1:]))}: {detail['msg']}" for detail in error.errors()
    )
