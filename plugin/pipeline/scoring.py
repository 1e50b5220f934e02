"""Submitting waiting images to the workers, and recording their results."""

from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol

import structlog
from sqlalchemy import exists, select
from sqlalchemy.orm import Session, joinedload

from monai_bundle.core.errors import BundleError, ResourceError
from monai_bundle.core.results import Fingerprint, FrameResult
from monai_bundle.inference.manifest import Bundle
from plugin.core import metrics
from plugin.core.events import EventType
from plugin.core.spool_file import SpoolFile
from plugin.database.audit_chain import record_event
from plugin.database.engine import run_after_commit
from plugin.database.status import compute_max_uncertainty, update_status
from plugin.database.tables import Assessment, Image, ImageState, StudyState, get_utc_now
from plugin.pipeline import retries
from plugin.pipeline.admission import get_inactivity_deadline
from plugin.pipeline.fingerprinting import MAX_CRASHES, record_fingerprints
from plugin.registry import get_active_hash, get_bundle
from plugin.runtime.jobs import ScoredFile
from plugin.runtime.leader_election import LeaderElection
from plugin.runtime.polling_loop import PollingLoop
from plugin.runtime.progress_monitor import ProgressMonitor
from plugin.storage.installation import Installation

_JOBS_PER_WORKER = 10

log = structlog.get_logger()


class ScoringExecutor(Protocol):
    """Where images are scored: the local worker pool, or a Dask cluster."""

    @property
    def worker_count(self) -> int: ...

    def load_model(self, bundle: Bundle) -> None: ...

    def submit_scoring(self, bundle: Bundle, file: SpoolFile) -> Future[ScoredFile]: ...

    def is_crash(self, error: BaseException) -> bool:
        """Return whether the error may have been caused by the image."""


class _ScoringJob(NamedTuple):
    model_hash: str
    is_active_model: bool
    file_name: str | None
    future: Future[ScoredFile]


class ScoringStage:
    """Scores waiting images, live ones first. Calls `on_scored` after each batch."""

    def __init__(
        self,
        installation: Installation,
        executor: ScoringExecutor,
        election: LeaderElection,
        on_scored: Callable[[], None],
    ) -> None:
        self._installation = installation
        self._executor = executor
        self._election = election
        self._on_scored = on_scored
        self._running_jobs: dict[int, _ScoringJob] = {}
        self._is_retry_running = False
        timeout = installation.settings.scoring.timeout_seconds
        self._monitor = ProgressMonitor(timeout, lambda: bool(self._running_jobs))
        self.loop = PollingLoop("scoring", self._run_step, self._monitor)

    def _run_step(self) -> None:
        if not self._running_jobs and self._is_idle():
            return
        # While the workers are busy, finished jobs accumulate, so that they share one transaction.
        workers = self._executor.worker_count
        if sum(not job.future.done() for job in self._running_jobs.values()) <= 2 * workers:
            self._record_finished_jobs()
            self._submit_waiting_images(_JOBS_PER_WORKER * workers - len(self._running_jobs))

    def _is_idle(self) -> bool:
        due = exists().where(
            Image.state == ImageState.WAITING,
            self._election.own_images_condition,
            retries.build_image_due_condition(),
        )
        with self._installation.database.begin_read() as session:
            if get_active_hash(session) is None:
                self._monitor.reset()
            elif session.scalar(select(due)):
                return False
            else:
                self._monitor.record_idle(partial(_is_any_waiting, session))
        return True

    def _record_finished_jobs(self) -> None:
        finished = {
            image_id: job for image_id, job in self._running_jobs.items() if job.future.done()
        }
        if not finished:
            return
        for image_id in finished:
            del self._running_jobs[image_id]
        waiting = select(Image).where(Image.id.in_(finished), Image.state == ImageState.WAITING)
        fingerprints: dict[Image, Fingerprint | None] = {}
        stage_error = None
        with self._installation.database.begin_write() as session:
            for image in session.scalars(waiting.options(joinedload(Image.study))).all():
                job = finished[image.id]
                if image.file != job.file_name:  # a resend has replaced it, so it is scored again
                    continue
                if (error := job.future.exception()) is None:
                    scored: ScoredFile | None = job.future.result()
                elif self._is_failure_of_image(error, job):
                    scored = self._record_failure(session, image, error)
                else:
                    scored, stage_error = None, error
                if scored:
                    self._record_results(session, image, job.model_hash, scored)
                    fingerprints[image] = scored.fingerprint
            record_fingerprints(session, fingerprints)
        if fingerprints:
            self._monitor.record_success()
        self._on_scored()
        if stage_error:
            raise stage_error

    def _submit_waiting_images(self, capacity: int) -> None:
        """Submit at most `capacity` images, so that live work never queues behind a backfill."""
        if capacity <= 0 or (self._is_retry_running and self._running_jobs):
            return
        with self._installation.database.begin_read() as session:
            waiting = session.execute(
                select(
                    Image.id, Image.file, Image.sha256, Image.crash_count, Image.required_model_hash
                )
                .where(Image.state == ImageState.WAITING, Image.id.not_in(self._running_jobs))
                .where(self._election.own_images_condition, retries.build_image_due_condition())
                .order_by(Image.backfilled, Image.id)
                .limit(capacity)
            ).all()
            if not waiting or (active := get_active_hash(session)) is None:
                return
        for image_id, name, sha256, crashes, required_model_hash in waiting:
            # Another image may have exhausted the memory, so after a crash each is retried alone.
            if crashes and self._running_jobs:
                return
            model_hash = required_model_hash or active
            file = SpoolFile(self._installation.spool.get_path(name or "removed/removed"), sha256)
            future = self._submit_job(model_hash, file, after_crash=crashes > 0)
            self._running_jobs[image_id] = _ScoringJob(
                model_hash, model_hash == active, name, future
            )
            self._is_retry_running = crashes > 0
            future.add_done_callback(lambda _: self.loop.wake())
            if crashes:
                return

    def _submit_job(
        self, model_hash: str, file: SpoolFile, *, after_crash: bool
    ) -> Future[ScoredFile]:
        try:
            bundle = get_bundle(self._installation, model_hash)
            if after_crash:  # a worker that dies while it starts is not this image's fault
                self._executor.load_model(bundle)
            return self._executor.submit_scoring(bundle, file)
        except BundleError as error:
            failed: Future[ScoredFile] = Future()
            failed.set_exception(error)
            return failed

    def _is_failure_of_image(self, error: BaseException, job: _ScoringJob) -> bool:
        """Return False for an error of the stage: a damaged active model, or a lost cluster."""
        if isinstance(error, BundleError):
            return not job.is_active_model
        return isinstance(error, ResourceError) or self._executor.is_crash(error)

    def _record_failure(
        self, session: Session, image: Image, error: BaseException
    ) -> ScoredFile | None:
        """Return a final result, or None if the image is to be tried again."""
        error_message = type(error).__name__
        metrics.failure_counter.labels("scoring").inc()
        self._monitor.record_failure(image.id)
        if isinstance(error, ResourceError | BundleError):
            log.warning("scoring_deferred", image=image.id, cause=str(error))
            retries.defer_image(session, image, str(error))
            return None
        image.crash_count += 1
        log.warning("scoring_failed", image=image.id, cause=error_message, tries=image.crash_count)
        record_event(
            session,
            EventType.SCORING_FAILED,
            image.study,
            instance_uid=image.uid,
            cause=error_message,
        )
        if image.crash_count < MAX_CRASHES:
            return None
        reason = f"it was set aside after {MAX_CRASHES} failed tries"
        return ScoredFile([FrameResult.from_read_error(reason)])

    def _record_results(
        self, session: Session, image: Image, model_hash: str, scored: ScoredFile
    ) -> None:
        study = image.study
        image.state, image.required_model_hash = ImageState.SCORED, None
        retries.clear_retries(session, image)
        if image.file is None:
            reason = "retention removed it before there was a model"
            scored = ScoredFile([FrameResult.from_read_error(reason)])
        if not image.readable:  # it has been sent again, or its study has another model now
            if scored.raw_results[0].readable and study.state is not StudyState.WITHDRAWN:
                update_status(session, study)
                study.mark_content_changed(
                    study.due_at or get_inactivity_deadline(self._installation.settings)
                )
            elif study.state is not StudyState.RECEIVING:
                return  # nothing has changed
        image.classifications = dict(scored.classifications)
        image.assessment = Assessment(
            instance_uid=image.uid,
            model_hash=model_hash,
            frames=[result.model_dump(mode="json") for result in scored.raw_results],
            scope=get_bundle(self._installation, model_hash).manifest.scope,
        )
        results = image.results  # of each frame alone, until its study is concluded
        image.uncertainty = compute_max_uncertainty(results)
        record_event(
            session,
            EventType.IMAGE_SCORED,
            study,
            instance_uid=image.uid,
            model=model_hash,
            frames=[result.model_dump(mode="json", exclude={"regions"}) for result in results],
        )
        for result in results:
            run_after_commit(session, metrics.frame_counter.labels(result.outcome).inc)
        if not image.backfilled:
            elapsed_seconds = (get_utc_now() - image.received_at).total_seconds()
            run_after_commit(session, partial(metrics.scoring_seconds.observe, elapsed_seconds))


def _is_any_waiting(session: Session, image_ids: Collection[int]) -> bool:
    waiting = exists().where(Image.id.in_(image_ids), Image.state == ImageState.WAITING)
    return bool(session.scalar(select(waiting)))
