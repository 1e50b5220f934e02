"""The service's objects, as dependencies of route handlers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Path, Request

from plugin.audit.access import AccessAuditor
from plugin.learning.training_job import TrainingJobRunner
from plugin.pipeline.ingest import Ingestor
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation


@dataclass(frozen=True)
class ServiceContext:
    """The parts of the running service that route handlers use."""

    installation: Installation
    ingestor: Ingestor
    workers: WorkerPool
    is_healthy: Callable[[], bool]
    wake_pipeline: Callable[[], None]
    """To be called after a request has queued work for the pipeline."""


async def _get_context(request: Request) -> ServiceContext:
    context: ServiceContext = request.app.state.context
    return context


ContextDependency = Annotated[ServiceContext, Depends(_get_context)]


async def _get_installation(context: ContextDependency) -> Installation:
    return context.installation


async def _get_auditor(request: Request) -> AccessAuditor:
    auditor: AccessAuditor = request.app.state.auditor
    return auditor


async def _get_job_runner(request: Request) -> TrainingJobRunner:
    job_runner: TrainingJobRunner = request.app.state.job_runner
    return job_runner


InstallationDependency = Annotated[Installation, Depends(_get_installation)]
AuditorDependency = Annotated[AccessAuditor, Depends(_get_auditor)]
JobRunnerDependency = Annotated[TrainingJobRunner, Depends(_get_job_runner)]
RowId = Annotated[int, Path(ge=1, lt=2**31)]


def get_client_address(request: Request) -> str:
    """Return the client's IP address, or "" if it is unknown."""
    return request.client.host if request.client else ""
