"""The FastAPI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from plugin import __version__
from plugin.audit.access import AccessAuditor
from plugin.learning.training_job import TrainingJobRunner
from plugin.web import api, probes, session_api, stow
from plugin.web.client_address import ClientAddressMiddleware
from plugin.web.console import admin, login, single_sign_on, status, study, worklist
from plugin.web.context import ServiceContext
from plugin.web.errors import add_error_handlers
from plugin.web.security import SecurityMiddleware

MAX_BODY_BYTES = 2**20


def create_app(context: ServiceContext) -> FastAPI:
    """Return the application with all routes, middleware and error handlers."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(TrainingJobRunner(context.installation)) as app.state.job_runner:
            yield

    app = FastAPI(
        title="Antrum",
        version=__version__,
        docs_url=None,  # those pages load scripts from another host
        redoc_url=None,
        lifespan=lifespan,
        max_body_size=MAX_BODY_BYTES,
        # Telemetry spans contain URLs, whose queries may name patients.
        telemetry={"auto_configure": False, "tracing": False, "logs": False, "metrics": False},
    )
    app.state.context = context
    app.state.auditor = AccessAuditor(context.installation)
    for module in (probes, stow, api):
        app.include_router(module.router)
    for module in (session_api, login, single_sign_on, worklist, study, status, admin):
        app.include_router(module.router, include_in_schema=False)
    app.mount(
        "/static", StaticFiles(packages=[("plugin.web.console", "static"), ("plugin", "static")])
    )
    app.add_middleware(ClientAddressMiddleware, database=context.installation.database)
    app.add_middleware(
        SecurityMiddleware, timeout_seconds=context.installation.settings.listener.timeout_seconds
    )
    add_error_handlers(app)
    return app
