"""Opening holds. Both sides of a conflict are kept, and nothing is sent for either."""

from collections.abc import Sequence

from sqlalchemy import and_, or_, select
from sqlalchemy.orm import Session, joinedload

from plugin.core.events import EventType
from plugin.core.identity import has_same_identity
from plugin.database.audit_chain import record_event
from plugin.database.queries import build_hold_condition
from plugin.database.status import update_status
from plugin.database.tables import (
    CURRENT_STATES,
    IdentityConflict,
    Image,
    PatientUpdate,
    Study,
    StudyState,
    WithdrawalCause,
)

IS_OPEN = IdentityConflict.resolution.is_(None)

_RESENT_REASON = "a withdrawn study was sent again"


def get_open_holds(
    session: Session, study: Study | None = None, limit: int | None = None
) -> list[IdentityConflict]:
    """Return the open holds, or those that involve `study`, oldest first."""
    query = select(IdentityConflict).where(IS_OPEN).order_by(IdentityConflict.id)
    if study:
        query = query.where(build_hold_condition([study.id]))
    return list(session.scalars(query.limit(limit)))


def hold_shared_study_uid(session: Session, study: Study) -> None:
    """Hold `study` against every other study that has its UID and is not withdrawn."""
    others = select(Study).where(
        Study.uid == study.uid, Study.id != study.id, Study.state != StudyState.WITHDRAWN
    )
    for other in session.scalars(others).all():
        _open_hold(session, "one study UID under two patients", other, study)


def hold_resent_study(session: Session, study: Study) -> None:
    """Hold a study that was declared to be of the wrong patient, and has arrived again."""
    hold_shared_study_uid(session, study)
    if not study.held:
        _open_hold(session, _RESENT_REASON, study, study)
    for first, second in find_pixel_copies(session, study.images):
        hold_copy(session, first, second)


def hold_copies_of_withdrawn(session: Session, images: Sequence[Image]) -> None:
    """Hold a study that brings back, under the same patient, what was declared not to be theirs."""
    live = [image for image in images if image.identifying and _is_in_live_study(image)]
    query = (
        select(Image.pixel_digest, Study)
        .join(Study)
        .where(
            Image.pixel_digest.in_([image.pixel_digest for image in live]),
            Study.withdrawal_cause == WithdrawalCause.WRONG_PATIENT,
        )
    )
    studies = {
        image.study
        for digest, withdrawn in session.execute(query)
        for image in live
        if image.pixel_digest == digest
        and has_same_identity(
            withdrawn.patient_study_attributes, image.study.patient_study_attributes
        )
    }
    for study in studies:
        decided = select(IdentityConflict.id).filter_by(
            first_study_id=study.id, second_study_id=study.id, first_image_id=None, update_id=None
        )
        if session.scalar(decided.limit(1)) is None:
            _open_hold(session, _RESENT_REASON, study, study)


def hold_images(session: Session, first: Image, second: Image, reason: str) -> None:
    """Hold the studies of two conflicting images. `second` arrived last."""
    _open_hold(session, reason, first.study, second.study, first, second)


def hold_copy(session: Session, first: Image, second: Image) -> None:
    """Hold the studies of two equal images. `second` arrived last."""
    hold_images(session, first, second, "the same images under two patients")


def hold_update(session: Session, study: Study, update: PatientUpdate, reason: str) -> None:
    """Hold a study until an administrator accepts or declines an ADT message's `update`."""
    session.flush()
    hold = IdentityConflict(
        reason=reason, first_study=study, second_study=study, update_id=update.id
    )
    _add_hold(session, hold)


def find_pixel_copies(session: Session, images: Sequence[Image]) -> list[tuple[Image, Image]]:
    """Return each identifying image with its copies under another identity, as (older, newer)."""
    by_digest: dict[str | None, list[Image]] = {}
    for image in images:
        if image.identifying and _is_in_live_study(image):
            by_digest.setdefault(image.pixel_digest, []).append(image)
    query = select(Image).where(Image.pixel_digest.in_(by_digest)).options(joinedload(Image.study))
    copies = session.scalars(query.order_by(Image.id)).all() if by_digest else []
    common_digests = {copy.pixel_digest for copy in copies if not copy.identifying}
    return [
        (copy, image) if copy.id < image.id else (image, copy)
        for copy in copies
        if _is_in_live_study(copy) and copy.pixel_digest not in common_digests
        for image in by_digest[copy.pixel_digest]
        if not has_same_identity(
            copy.study.patient_study_attributes, image.study.patient_study_attributes
        )
    ]


def record_arrival(session: Session, study: Study, resent: Image | None = None) -> None:
    """Keep `second` the side that arrived last. `resent` is an image that came again."""
    for hold in get_open_holds(session, study) if study.held else ():
        if hold.first_study is hold.second_study:
            arrived_first = resent is not None and hold.first_image is resent
        else:
            arrived_first = hold.first_study is study
        if hold.decision == ("second" if arrived_first else "first"):
            hold.decision = None  # the side that was about to lose has been sent again
        if arrived_first:
            hold.first_study, hold.second_study = hold.second_study, hold.first_study
            hold.first_image, hold.second_image = hold.second_image, hold.first_image
            hold.swap_count += 1
            if hold.decision == "first":
                hold.decision = "second"


def _is_in_live_study(image: Image) -> bool:
    return image.state in CURRENT_STATES and image.study.state is not StudyState.WITHDRAWN


def _open_hold(
    session: Session,
    reason: str,
    first: Study,
    second: Study,
    first_image: Image | None = None,
    second_image: Image | None = None,
) -> None:
    """A pair of studies has one hold, however many images it concerns."""
    pair = or_(
        and_(
            IdentityConflict.first_study_id == first.id,
            IdentityConflict.second_study_id == second.id,
        ),
        and_(
            IdentityConflict.first_study_id == second.id,
            IdentityConflict.second_study_id == first.id,
        ),
    )
    for earlier in session.scalars(
        select(IdentityConflict).where(
            pair,
            IdentityConflict.update_id.is_(None),
            or_(IS_OPEN, IdentityConflict.resolution == "both"),
        )
    ):
        if earlier.resolution is None:
            # Within one study, a resend after withdrawal and a conflict of pixels are separate.
            if first is not second or bool(earlier.first_image_id) == bool(first_image):
                return
        elif second_image and second_image.id <= (earlier.last_image_id or 0):
            return
    hold = IdentityConflict(
        reason=reason,
        first_study=first,
        second_study=second,
        first_image=first_image,
        second_image=second_image,
    )
    _add_hold(session, hold)


def _add_hold(session: Session, hold: IdentityConflict) -> None:
    session.add(hold)
    session.flush()
    for study in dict.fromkeys((hold.first_study, hold.second_study)):
        update_status(session, study)
        study.held = True
        record_event(session, EventType.STUDY_HELD, study, hold=hold.id, reason=hold.reason)
