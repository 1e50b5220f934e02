"""Removing images, and the summary images and PDFs that show them, after `retention_days`."""

import time
from datetime import datetime, timedelta
from itertools import batched

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.events import EventType
from plugin.core.result_types import TYPES_WITH_FRAMES
from plugin.database.audit_chain import record_event
from plugin.database.tables import (
    AuditEvent,
    Image,
    ImageState,
    Label,
    Report,
    ResultObject,
    Study,
    StudyState,
    get_deliveries,
    get_utc_now,
)
from plugin.runtime.polling_loop import PollingLoop
from plugin.storage.installation import Installation
from plugin.storage.transactions import find_unreferenced_files

_PASS_INTERVAL = timedelta(hours=1)
_BATCH_SIZE = 200
_SHOWS_FRAMES = ResultObject.object_type.in_(TYPES_WITH_FRAMES) & ~ResultObject.file_removed


class RetentionStage:
    """Removes the image files of studies whose last image is more than `days` old."""

    def __init__(self, installation: Installation, days: float) -> None:
        self._installation = installation
        self._retention_period = timedelta(days=days)
        self._next_pass = 0.0
        self._after_id = 0
        self.loop = PollingLoop("retention", self._run_step)

    def _run_step(self) -> float | None:
        """Expire one batch of studies, so that ingestion never waits long for the write lock."""
        if time.monotonic() < self._next_pass:
            return None
        cutoff = get_utc_now() - self._retention_period
        has_images = Study.images.any(Image.file.is_not(None))
        query = select(Study.id).where(
            Study.id > self._after_id,
            Study.created_at < cutoff,
            has_images | Study.reports.any(Report.objects.any(_SHOWS_FRAMES)),
            Study.review_id.is_(None),
        )
        with self._installation.database.begin_read() as session:
            study_ids = session.scalars(query.order_by(Study.id).limit(_BATCH_SIZE)).all()
        for study_id in study_ids:
            self._after_id = study_id  # first, so that a study that fails does not stop the rest
            self._expire_study(study_id, cutoff)
        if not study_ids:
            self._remove_orphan_files(cutoff)
            self._after_id = 0
            self._next_pass = (
                time.monotonic() + min(_PASS_INTERVAL, self._retention_period).total_seconds()
            )
        return 0

    def _expire_study(self, study_id: int, cutoff: datetime) -> None:
        with self._installation.database.begin_write() as session:
            study = session.get_one(Study, study_id)
            if _is_still_needed(session, study) or any(
                i.received_at >= cutoff for i in study.images
            ):
                return
            files = [image.file for image in study.images if image.file]
            for image in study.images:
                image.file = None
            query = select(ResultObject).join(Report).where(Report.study_id == study_id)
            summary_images = session.scalars(query.where(_SHOWS_FRAMES)).all()
            for summary_image in summary_images:
                summary_image.file_removed = True
            record_event(
                session,
                EventType.IMAGES_REMOVED,
                study,
                reason="retention",
                images=len(files),
                summary_images=len(summary_images),
            )
        # After the commit; a crash here leaves orphan files, which a later pass removes.
        for file in (*files, *(summary_image.file for summary_image in summary_images)):
            self._installation.spool.remove_file(file)

    def _remove_orphan_files(self, cutoff: datetime) -> None:
        """Remove files that no row refers to, except those older than the database itself."""
        spool = self._installation.spool
        with self._installation.database.begin_read() as session:
            database_created_at = datetime.fromisoformat(
                session.get_one(AuditEvent, 1).at
            ).timestamp()
        for batch in batched(spool.iter_names(), _BATCH_SIZE, strict=False):
            with self._installation.database.begin_read() as session:
                orphans = find_unreferenced_files(session, batch)
            for name in orphans:
                if (
                    database_created_at
                    < spool.get_path(name).stat().st_mtime
                    < min(cutoff, get_utc_now() - _PASS_INTERVAL).timestamp()
                ):
                    spool.remove_file(name)


def _is_still_needed(session: Session, study: Study) -> bool:
    return bool(
        study.held
        or study.state is StudyState.RECEIVING
        or study.review_id
        or any(image.state is ImageState.COMPARING for image in study.images)
        or session.scalars(select(Label).where(Label.study_id == study.id).limit(1)).first()
        or any(delivery.due_at for delivery in get_deliveries(study))
    )
