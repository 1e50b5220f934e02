"""Making a received image part of its study, and repairing the study when one is sent again."""

from datetime import datetime, timedelta

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from plugin.core.events import EventType
from plugin.core.settings import Settings
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import (
    CURRENT_STATES,
    Image,
    ImageState,
    RoutingDecision,
    StudyState,
    WithdrawalCause,
    get_utc_now,
)
from plugin.delivery import outbox
from plugin.pipeline import corrections, holds
from plugin.storage.installation import Installation

_ANALYSED_ROUTES = (RoutingDecision.GASTROSCOPY, RoutingDecision.UNSTATED)


def get_inactivity_deadline(settings: Settings) -> datetime:
    """Return when a study that changes now is concluded, unless it changes again."""
    return get_utc_now() + timedelta(seconds=settings.listener.quiet_seconds)


def admit_image(session: Session, image: Image, settings: Settings) -> None:
    """Make the image part of its study, whose quiet time starts again."""
    study, due_at = image.study, get_inactivity_deadline(settings)
    image.state = image.initial_state
    if study.withdrawal_cause is WithdrawalCause.WRONG_PATIENT:
        return  # it arrived before the decision, which covers it
    update_status(session, study)
    study.send_next_report |= image.send_results
    revived = study.state is StudyState.WITHDRAWN
    study.mark_content_changed(due_at)
    if image.patient_study_attributes != study.patient_study_attributes:
        corrections.refresh_study_attributes(session, study, image.sender, due_at)
    if revived:
        holds.hold_shared_study_uid(session, study)
    _stop_results_for_other_organ(session, image)


def repair_study(installation: Installation, session: Session, image: Image, resent: Image) -> None:
    """Do what is still missing for `image`, which has just been sent again as `resent`."""
    study, route = image.study, resent.route
    if study.state is StudyState.WITHDRAWN:
        return
    update_status(session, study)
    due_at = get_inactivity_deadline(installation.settings)
    # A rule that ignores one sender must not exclude an image that another sender supplied.
    if route is not image.route and (
        resent.calling_ae_title == image.calling_ae_title or route in _ANALYSED_ROUTES
    ):
        _reroute_image(session, image, route, due_at)
    if image.state is ImageState.SCORED and not image.readable:
        image.state = ImageState.WAITING
    if image.pixel_digest is None:
        image.identifying = None
    if study.state in (StudyState.SKIPPED, StudyState.COLLECTED):
        study.reopen(due_at)
    if resent.send_results:
        study.send_next_report = True
        outbox.request_delivery(installation, session, study)


def _reroute_image(
    session: Session, image: Image, route: RoutingDecision, due_at: datetime
) -> None:
    study, was_analysed = image.study, image.route in _ANALYSED_ROUTES
    image.route = route
    record_event(session, EventType.IMAGE_REROUTED, study, instance_uid=image.uid, route=route)
    if was_analysed and route in _ANALYSED_ROUTES:
        return
    image.state = image.initial_state
    if was_analysed:
        image.assessment = None
        corrections.invalidate_results(session, study, image.sender)
    study.mark_content_changed(due_at)
    _stop_results_for_other_organ(session, image)


def _stop_results_for_other_organ(session: Session, image: Image) -> None:
    """Results must not leave during the quiet time of a study that is about to be skipped."""
    study = image.study
    if image.route is not RoutingDecision.OTHER_ORGAN or not study.reports:
        return
    gastroscopy = exists().where(
        Image.study_id == study.id,
        Image.state.in_(CURRENT_STATES),
        Image.route == RoutingDecision.GASTROSCOPY,
    )
    if not session.scalar(select(gastroscopy)):
        corrections.invalidate_results(session, study, image.sender)
