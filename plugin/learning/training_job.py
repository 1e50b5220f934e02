"""The service's jobs that train a candidate and compare a model with the active one."""

import threading
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from monai_bundle.core.progress import ProgressCallback
from monai_bundle.training.config import TrainingConfig
from plugin import registry
from plugin.core.errors import ConflictError, NotFoundError
from plugin.core.events import EventType, Principal
from plugin.core.settings import Settings
from plugin.database.audit_chain import record_event
from plugin.learning.background_job import EXPECTED_ERRORS, BackgroundJob, JobProgress
from plugin.learning.comparison import ModelComparison, compare_with_active_model
from plugin.storage.installation import Installation


class TrainingStatus(BaseModel):
    """The state of a training job. The field names are those of the API."""

    state: Literal["running", "done", "failed"]
    model: str | None = None
    """The candidate's hash, once the job is done."""
    number: int | None = None
    """The candidate's number in `antrum model list`."""
    validated: bool | None = None
    active: bool = False
    """Whether the candidate has since been activated, and is the active model."""
    message: str = ""
    comparison: ModelComparison | None = None
    started_by: str | None = None
    started_at: datetime | None = None
    progress: JobProgress | None = None
    """The current stage, while the job is running."""


@dataclass(frozen=True)
class ComparisonStatus:
    """The state of a comparison job."""

    model_hash: str
    started_at: datetime
    progress: JobProgress | None
    """None once the job has ended."""
    comparison: ModelComparison | None = None
    error_message: str = ""


class TrainingJobRunner:
    """Runs one training job and one comparison at a time, and keeps the last result of each."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._lock = threading.Lock()
        self._training: tuple[Principal, BackgroundJob[TrainingStatus]] | None = None
        self._comparison: tuple[str, BackgroundJob[ModelComparison]] | None = None

    def start_job(
        self, principal: Principal, config: TrainingConfig | None = None
    ) -> TrainingStatus:
        """Start training and return its status. Raise ConflictError if training is running."""
        config = config or TrainingConfig()
        with self._lock:
            if self._training and self._training[1].is_running:
                raise ConflictError("Another candidate is being trained.")
            with self._installation.database.begin_write() as session:
                record_event(session, EventType.TRAINING_STARTED, principal=principal)
            job = BackgroundJob(_run_training_job, self._installation.settings, principal, config)
            self._training = principal, job
        return self.get_status()

    def get_status(self) -> TrainingStatus:
        """Return the status of the latest training job. Raise NotFoundError if there is none."""
        if status := self.find_status():
            return status
        raise NotFoundError("Nothing has been trained since the service started.")

    def find_status(self) -> TrainingStatus | None:
        """Return the status of the latest training job, or None if there has been none."""
        if self._training is None:
            return None
        principal, job = self._training
        if job.is_running:
            status = TrainingStatus(state="running", progress=job.get_progress())
        elif error_message := job.get_error_message():
            status = TrainingStatus(state="failed", message=error_message)
        elif (status := job.get_result()).model == self._get_active_hash():
            message = f"Candidate {status.number} is the active model."
            status = status.model_copy(update={"active": True, "message": message})
        return status.model_copy(
            update={"started_by": principal.name, "started_at": job.started_at}
        )

    def start_comparison(self, model_hash: str) -> None:
        """Start comparing a model with the active one. Raise ConflictError if that is running."""
        with self._lock:
            if self._comparison and self._comparison[1].is_running:
                raise ConflictError("Another comparison is running. Wait for it to end.")
            job = BackgroundJob(_run_comparison_job, self._installation.settings, model_hash)
            self._comparison = model_hash, job

    def find_comparison_status(self) -> ComparisonStatus | None:
        """Return the status of the latest comparison, or None if there has been none."""
        if self._comparison is None:
            return None
        model_hash, job = self._comparison
        if job.is_running:
            return ComparisonStatus(model_hash, job.started_at, job.get_progress())
        if error_message := job.get_error_message():
            return ComparisonStatus(model_hash, job.started_at, None, error_message=error_message)
        return ComparisonStatus(model_hash, job.started_at, None, job.get_result())

    def find_latest_comparison(self, model_hash: str) -> ComparisonStatus | None:
        """Return the model's comparison job, or else the comparison that followed its training."""
        status = self.find_comparison_status()
        if status and status.model_hash == model_hash:
            return status
        training = self.find_status()
        if training and training.model == model_hash and training.started_at:
            return ComparisonStatus(model_hash, training.started_at, None, training.comparison)
        return None

    def close(self) -> None:
        """Kill the processes of running jobs."""
        if self._training:
            self._training[1].kill_process()
        if self._comparison:
            self._comparison[1].kill_process()

    def _get_active_hash(self) -> str | None:
        with self._installation.database.begin_read() as session:
            return registry.get_active_hash(session)


def _run_training_job(
    progress: ProgressCallback, settings: Settings, principal: Principal, config: TrainingConfig
) -> TrainingStatus:
    from plugin.learning.candidates import train_candidate

    installation = Installation.open(settings)
    model, evaluation = train_candidate(installation, principal, config, progress=progress)
    try:
        bundle = registry.get_bundle(installation, model.hash)
        comparison = compare_with_active_model(installation, bundle, progress)
    except EXPECTED_ERRORS as error:  # the candidate is already stored
        comparison = ModelComparison(summary=str(error))
    return TrainingStatus(
        state="done",
        model=model.hash,
        number=model.id,
        validated=evaluation.validated,
        message=f"Candidate {model.id} is not active. See `antrum model compare {model.id}`.",
        comparison=comparison,
    )


def _run_comparison_job(
    progress: ProgressCallback, settings: Settings, model_hash: str
) -> ModelComparison:
    installation = Installation.open(settings)
    bundle = registry.get_bundle(installation, model_hash)
    return compare_with_active_model(installation, bundle, progress)
