"""Recording who has viewed or listed studies."""

import json
import threading
import time
from collections.abc import Iterable

from sqlalchemy import select
from sqlalchemy.orm import Session

from plugin.core.events import EventType, Principal, client_address
from plugin.database.audit_chain import record_event
from plugin.database.tables import AuditEvent, Study
from plugin.storage.installation import Installation

_VIEW_EXPIRY_SECONDS = 600


class AccessAuditor:
    """Records views of studies, each event in a write transaction of its own."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._view_times: dict[tuple[Principal, str, int], float] = {}
        """The monotonic time of the last recorded view, by principal, address and study ID."""
        self._lock = threading.Lock()

    def record_view(
        self, principal: Principal, study: Study, resource: str, *, prediction_visible: bool = False
    ) -> None:
        """Record that `principal` has viewed `resource`, a part of `study` such as "page"."""
        with self._installation.database.begin_write() as session:
            record_event(
                session,
                EventType.STUDY_VIEWED,
                session.get_one(Study, study.id),
                principal=principal,
                what=resource,
                saw_machine=prediction_visible,
            )
        with self._lock:
            cutoff = time.monotonic() - _VIEW_EXPIRY_SECONDS
            self._view_times = {
                key: view_time for key, view_time in self._view_times.items() if view_time > cutoff
            }
            self._view_times[principal, client_address.get(), study.id] = time.monotonic()

    def record_image_view(self, principal: Principal, study: Study) -> None:
        """Record a view of the study's images, unless a recent view of the study covers it.

        So a page and the images on it are one event.
        """
        view_time = self._view_times.get((principal, client_address.get(), study.id))
        if view_time is None or time.monotonic() - view_time > _VIEW_EXPIRY_SECONDS:
            self.record_view(principal, study, "pictures")


def record_listing(
    installation: Installation, principal: Principal, study_ids: Iterable[int]
) -> None:
    """Record that `principal` has been shown a list of these studies."""
    with installation.database.begin_write() as session:
        record_event(
            session, EventType.STUDIES_LISTED, principal=principal, studies=list(study_ids)
        )


def has_viewed_prediction(session: Session, principal: Principal, study_id: int) -> bool:
    """Return whether `principal` has been shown the model's prediction for any frame of a study.

    Any frame counts, because the predictions within a study are correlated.
    """
    query = select(AuditEvent.details).filter_by(
        study_id=study_id, event_type=EventType.STUDY_VIEWED, actor=str(principal)
    )
    return any(json.loads(details)["saw_machine"] for details in session.scalars(query))
