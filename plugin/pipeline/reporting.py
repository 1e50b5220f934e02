"""Concluding each study once its quiet time has ended."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any

import structlog
from sqlalchemy import Select, exists, select, update
from sqlalchemy.orm import Session

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome
from plugin.core import metrics
from plugin.core.errors import ConflictError
from plugin.core.events import SERVICE, EventType
from plugin.core.skip_reasons import SkipReason
from plugin.database.audit_chain import record_event
from plugin.database.engine import run_after_commit
from plugin.database.queries import HAS_UNCOMPARED_RESEND, get_current_images
from plugin.database.tables import (
    Conclusion,
    Image,
    ImageState,
    Report,
    RoutingDecision,
    Study,
    StudyState,
    get_utc_now,
)
from plugin.delivery import outbox
from plugin.pipeline import corrections, sites, versions
from plugin.registry import get_active_hash, get_bundle
from plugin.reports.report_data import ReportData
from plugin.runtime.backoff import CLOCK_TOLERANCE, Backoff
from plugin.runtime.polling_loop import DATABASE_ERRORS, PollingLoop
from plugin.runtime.progress_monitor import ProgressMonitor
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation

_RETRY_BACKOFF = Backoff(1, 600)
_CLOCK_CHECK_SECONDS = 2

log = structlog.get_logger()


class ReportStage:
    """Concludes each study whose quiet time has ended. Calls `on_concluded` after each."""

    def __init__(
        self, installation: Installation, workers: WorkerPool, on_concluded: Callable[[], None]
    ) -> None:
        self._installation = installation
        self._workers = workers
        self._on_concluded = on_concluded
        self._failures: dict[int, int] = {}
        self._next_clock_check = 0.0
        self._job_running = False
        timeout = installation.settings.scoring.timeout_seconds
        self._monitor = ProgressMonitor(timeout, lambda: self._job_running)
        self.loop = PollingLoop("reporting", self._run_step, self._monitor)

    def _run_step(self) -> float | None:
        self._limit_deadlines()
        with self._installation.database.begin_read() as session:
            study = session.scalar(
                _build_next_study_query(scoring=get_active_hash(session) is not None)
            )
            delay_seconds = (
                (study.due_at - get_utc_now()).total_seconds() if study and study.due_at else None
            )
            if study is None or delay_seconds is None or delay_seconds > 0:
                self._monitor.record_idle(partial(_is_any_unreported, session))
                return delay_seconds
        self._job_running = True
        with suppress(ConflictError):
            try:
                self._conclude_study(study)
                self._monitor.record_success()
            except (ConflictError, *DATABASE_ERRORS):
                raise
            except Exception as error:
                if self.loop.stopping:
                    raise
                self._record_failure(study, error)
            finally:
                self._job_running = False
            self._on_concluded()
        return 0

    def _limit_deadlines(self) -> None:
        """Bring forward the deadlines that were set before the wall clock was set back."""
        if time.monotonic() < self._next_clock_check:
            return
        inactivity_timeout = timedelta(seconds=self._installation.settings.listener.quiet_seconds)
        deadline = get_utc_now() + inactivity_timeout
        ahead = select(Study.id, Study.due_at).where(Study.due_at > deadline + CLOCK_TOLERANCE)
        with self._installation.database.begin_read() as session:
            study_ids = [
                study_id
                for study_id, due_at in session.execute(ahead.limit(500))
                if study_id not in self._failures
                or due_at > get_utc_now() + _RETRY_BACKOFF.get_delay(self._failures[study_id])  # type: ignore[operator]
            ]
        if study_ids:
            too_late = update(Study).where(Study.id.in_(study_ids), Study.due_at > deadline)
            with self._installation.database.begin_write() as session:
                session.execute(too_late.values(due_at=deadline))
        self._next_clock_check = time.monotonic() + _CLOCK_CHECK_SECONDS

    def _conclude_study(self, snapshot: Study) -> None:
        with self._installation.database.begin_read() as session:
            study = session.get_one(Study, snapshot.id)
            if study.revision != snapshot.revision:
                raise ConflictError
            images = get_current_images(session, study)
            incomplete = study.reports[-1] if study.state is StudyState.REPORTED else None
            has_reports = bool(study.reports)
            skip_reason = _get_skip_reason(images)
            report_data = None
            if study.signed or not skip_reason:
                report_data = self._describe_version(session, study, images, incomplete)
        if incomplete and report_data:
            return self._record_report(study, report_data, incomplete.id)
        if skip_reason and not study.signed:
            return self._close_study(study, StudyState.SKIPPED, skip_reason)
        if report_data is None:
            return self._close_study(study, StudyState.COLLECTED, "no model is active")
        model_hash = report_data.model_hash
        if outdated := [image for image in images if _is_outdated(image, model_hash)]:
            return self._requeue_images(study, outdated, model_hash)
        if any(image.state is ImageState.WAITING for image in images):  # since it was selected
            raise ConflictError
        says_gastroscopy = any(image.route is RoutingDecision.GASTROSCOPY for image in images)
        is_unidentified = (
            not says_gastroscopy and report_data.conclusion.outcome is Outcome.NOT_ASSESSABLE
        )
        # A result that exists must be replaced, even by one that is not assessable.
        if is_unidentified and not has_reports:
            is_colonoscopy = _is_colonoscopy(report_data)
            reason = SkipReason.COLONOSCOPY if is_colonoscopy else SkipReason.NOT_ASSESSABLE
            return self._close_study(study, StudyState.SKIPPED, reason.value)
        if study.signed:
            with versions.lock_study_revision(self._installation, study) as (session, study):
                _record_conclusion(session, study, report_data, EventType.STUDY_CONCLUDED)
                study.note = skip_reason or ""
            return None
        return self._record_report(study, report_data)

    def _describe_version(
        self, session: Session, study: Study, images: list[Image], incomplete: Report | None
    ) -> ReportData | None:
        """Return the data of the next version, or None if no model is active."""
        model_hash = incomplete.conclusion.model_hash if incomplete else get_active_hash(session)
        if model_hash is None:
            return None
        # An image that retention removed cannot be scored again, so its model is kept.
        pinned_hashes = (i.assessment.model_hash for i in images if i.file is None and i.assessment)
        bundle = get_bundle(self._installation, next(pinned_hashes, model_hash))
        return versions.describe_version(
            self._installation, session, study, images, bundle, incomplete=incomplete
        )

    def _record_report(
        self, study: Study, report_data: ReportData, incomplete_id: int | None = None
    ) -> None:
        """Record a new version, or add the objects that the report `incomplete_id` lacks."""
        objects, errors = versions.build_objects(self._installation, self._workers, report_data)
        details: dict[str, Any] = {
            "version": report_data.version,
            "objects": versions.describe_objects(objects),
        }
        with versions.lock_study_revision(self._installation, study, objects) as (session, study):
            if incomplete_id:
                report = session.get_one(Report, incomplete_id)
                study.due_at, study.note = None, ""
                record_event(session, EventType.REPORT_COMPLETED, study, **details)
            else:
                conclusion = _record_conclusion(
                    session, study, report_data, EventType.STUDY_REPORTED, **details
                )
                report = Report(
                    version=report_data.version,
                    created_at=report_data.created_at,
                    conclusion=conclusion,
                )
                study.reports.append(report)
            report.objects += objects
            report.missing_types = list(errors)
            if study.send_next_report or report.queued:
                outbox.enqueue_report(self._installation, session, report)
            study.send_next_report = False
            if errors:
                self._postpone_study(session, study, versions.describe_errors(errors))
            else:
                self._failures.pop(study.id, None)
        log.info(
            "study_reported",
            study=study.id,
            version=report.version,
            images=len(report_data.sources),
        )

    def _close_study(self, study: Study, state: StudyState, note: str) -> None:
        with versions.lock_study_revision(self._installation, study) as (session, study):
            study.state, study.due_at, study.note = state, None, note
            record_event(
                session,
                EventType(f"study_{state}"),
                study,
                reason=note,
                changed_sites=sites.store_resolved_sites(session, study),
            )
            if state is StudyState.SKIPPED and study.reports:
                corrections.withdraw_results(session, study, SERVICE)
            if state is StudyState.COLLECTED and get_active_hash(session):
                raise ConflictError
        log.info(f"study_{state}", study=study.id, reason=note)

    def _requeue_images(self, study: Study, outdated: list[Image], model_hash: str) -> None:
        """Score `outdated` again with `model_hash`, so that one report never mixes two models."""
        with versions.lock_study_revision(self._installation, study) as (session, study):
            for image in (session.get_one(Image, image.id) for image in outdated):
                image.state, image.required_model_hash = ImageState.WAITING, model_hash
            reason = "the model or its rules have changed"
            record_event(session, EventType.STUDY_REQUEUED, study, reason=reason)

    def _record_failure(self, study: Study, error: Exception) -> None:
        self._monitor.record_failure(study.id)
        log.exception("report_failed", study=study.id)
        with versions.lock_study_revision(self._installation, study) as (session, study):
            missing = " and ".join(study.reports[-1].missing_types) if study.reports else ""
            self._postpone_study(session, study, f"its {missing or 'report'} failed: {error!r}")

    def _postpone_study(self, session: Session, study: Study, note: str) -> None:
        """Retry the study after a backoff, behind the others. `note` says what failed."""
        failures = self._failures[study.id] = self._failures.get(study.id, 0) + 1
        study.due_at = get_utc_now() + _RETRY_BACKOFF.get_delay(failures)
        if note != study.note:
            study.note = note
            record_event(session, EventType.REPORT_FAILED, study, error_message=note)
        metrics.failure_counter.labels("reporting").inc()


@cache  # it runs for every image, and building it takes longer than running it
def _build_next_study_query(*, scoring: bool) -> Select[Study]:
    ready = select(Study).where(Study.due_at.is_not(None), ~Study.held, ~HAS_UNCOMPARED_RESEND)
    if scoring:
        waiting = exists().where(Image.study_id == Study.id, Image.state == ImageState.WAITING)
        ready = ready.where(~waiting)
    return ready.order_by(Study.due_at).limit(1)


def _get_skip_reason(images: list[Image]) -> str | None:
    routes = {image.route for image in images}
    if RoutingDecision.GASTROSCOPY not in routes and RoutingDecision.OTHER_ORGAN in routes:
        return SkipReason.OTHER_ORGAN.value
    return SkipReason.EXCLUDED.value if routes <= {RoutingDecision.IGNORED} else None


def _is_outdated(image: Image, model_hash: str) -> bool:
    """Return whether the image was scored by another model, or by release 0.1.0 without a scope."""
    if image.assessment is None:
        return False
    lacks_scope = image.assessment.scope is None and image.file is not None and image.readable
    return lacks_scope or image.assessment.model_hash != model_hash


def _is_colonoscopy(report_data: ReportData) -> bool:
    """Return whether every frame that has a site shows the colon, which is out of scope."""
    shown_sites = {frame.result.site for frame in report_data.frames} - {None}
    return shown_sites == {Site.COLON} and not report_data.manifest.scope.includes_site(Site.COLON)


def _is_any_unreported(session: Session, study_ids: Collection[int]) -> bool:
    unreported = exists().where(
        Study.id.in_(study_ids), Study.state == StudyState.RECEIVING, ~Study.held
    )
    return bool(session.scalar(select(unreported)))


def _record_conclusion(
    session: Session, study: Study, report_data: ReportData, event_type: EventType, **details: Any
) -> Conclusion:
    study_result = report_data.conclusion
    conclusion = Conclusion(
        study_id=study.id, model_hash=report_data.model_hash, **dict(study_result)
    )
    study.conclusion = conclusion
    study.state, study.due_at, study.note = StudyState.REPORTED, None, ""
    session.flush()
    record_event(
        session,
        event_type,
        study,
        model=report_data.model_hash,
        **study_result.model_dump(mode="json"),
        changed_sites=sites.store_resolved_sites(session, study),
        **details,
    )
    run_after_commit(session, metrics.study_counter.labels(study_result.outcome).inc)
    return conclusion
