"""Closing holds, and an administrator's withdrawal of a study."""

from collections import defaultdict
from collections.abc import Iterable
from enum import StrEnum

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from plugin.core.errors import ApplicationError, ConflictError, NotFoundError
from plugin.core.events import SERVICE, EventType, Principal
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import (
    CURRENT_STATES,
    IdentityConflict,
    Image,
    ImageState,
    PatientUpdate,
    Study,
    StudyState,
    WithdrawalCause,
    get_utc_now,
)
from plugin.delivery import tasks
from plugin.pipeline import corrections, updated_identity
from plugin.pipeline.holds import get_open_holds
from plugin.storage.installation import Installation


class ConflictResolution(StrEnum):
    """The side of a hold that is kept."""

    FIRST = "first"
    SECOND = "second"
    BOTH = "both"


def list_choices(hold: IdentityConflict) -> list[ConflictResolution]:
    """Return the valid decisions. A hold within one study cannot keep both sides."""
    if hold.first_study is hold.second_study:
        return [ConflictResolution.FIRST, ConflictResolution.SECOND]
    return list(ConflictResolution)


def resolve_hold(
    installation: Installation,
    hold_id: int,
    keep: ConflictResolution,
    principal: Principal,
    swap_count: int | None = None,
) -> bool:
    """Decide a hold. Return False if the decision waits for images that are being compared.

    `swap_count` is that of the hold as the administrator saw it; by default, as it was last listed.
    """
    with installation.database.begin_write() as session:
        hold = session.get(IdentityConflict, hold_id)
        if hold is None or hold.resolution:
            raise ApplicationError(f"There is no open hold {hold_id}. It may be resolved already.")
        if keep not in list_choices(hold):
            conflict = (
                "have two images with one UID" if hold.first_image else "be withdrawn and kept"
            )
            if hold.update_id:
                conflict = "have two identities"
            raise ApplicationError(f"One study cannot {conflict}. Keep the first or the second.")
        shown_count = hold.listed_swap_count if swap_count is None else swap_count
        if (
            keep is not ConflictResolution.BOTH
            and shown_count is not None
            and (hold.swap_count - shown_count) % 2
        ):
            raise ConflictError(
                f"The first side of hold {hold_id} has arrived again, and is now the second. "
                "Look at the hold again."
            )
        hold.decision, hold.decided_by = keep, str(principal)
        settle_holds(session, [hold.first_study], principal)
        if hold.resolution is None:
            record_event(
                session,
                EventType.HOLD_DECIDED,
                hold.second_study,
                principal=principal,
                hold=hold.id,
                kept=keep,
            )
        return hold.resolution is not None


def simulate_decision(session: Session, hold: IdentityConflict, keep: ConflictResolution) -> bool:
    """Apply `keep` to the images compared so far. The caller must roll `session` back.

    Returns whether a real decision would wait for uncompared images.
    """
    hold.decision, studies = keep, [hold.first_study, hold.second_study]
    settle_holds(session, studies)
    is_deferred = hold.resolution is None
    if is_deferred and get_conflicting_images(hold)[0]:
        _apply_decision(session, hold, keep, SERVICE)
        settle_holds(session, studies)
    return is_deferred


def withdraw_by_uid(
    installation: Installation, study_uid: str, patient_id: str | None, principal: Principal
) -> Study:
    """Withdraw a study as being of the wrong patient, and return it."""
    with installation.database.begin_write() as session:
        query = select(Study).where(Study.uid == study_uid.strip())
        if patient_id is not None:
            query = query.where(Study.patient_id == patient_id.strip())
        studies = session.scalars(query).all()
        candidates = [study for study in studies if study.state is not StudyState.WITHDRAWN]
        if not studies:
            patient = "" if patient_id is None else " and that patient ID"
            raise NotFoundError(f"No study on record has the UID {study_uid}{patient}.")
        if not candidates:
            raise ApplicationError(f"Study {study_uid} is already withdrawn.")
        if len(candidates) > 1:
            raise ApplicationError(
                f"{len(candidates)} patients have a study with the UID {study_uid}. Name one with "
                "--patient, or resolve their hold."
            )
        corrections.withdraw_study(session, candidates[0], WithdrawalCause.WRONG_PATIENT, principal)
        settle_holds(session, candidates, principal)
        return candidates[0]


def settle_holds(
    session: Session, studies: Iterable[Study], principal: Principal = SERVICE
) -> None:
    """Close the holds of `studies` that are decided, or no longer in conflict."""
    pending = [study for study in dict.fromkeys(studies) if study.held]
    while pending:
        for hold in get_open_holds(session, pending.pop()):
            if hold.resolution is None and _settle_hold(session, hold, principal):
                pending += [hold.first_study, hold.second_study]  # it may settle their others


def get_conflicting_images(hold: IdentityConflict) -> tuple[list[Image], list[Image]]:
    """Return the images of the first and of the second side that the hold is about."""
    first, second = hold.first_study, hold.second_study
    if hold.first_image is None:
        return _get_current_images(first), _get_current_images(second)
    if first is not second:
        return _get_shared_images(first, second), _get_shared_images(second, first)
    versions = _get_instance_versions(first)
    return [images[0] for images in versions], [images[-1] for images in versions]


def _get_decider(hold: IdentityConflict) -> Principal:
    return Principal.from_actor(hold.decided_by or str(SERVICE))


def _settle_hold(session: Session, hold: IdentityConflict, principal: Principal) -> bool:
    """Close the hold if that is possible now, and return whether it is closed."""
    first, second = hold.first_study, hold.second_study
    if StudyState.WITHDRAWN in (first.state, second.state):
        keeps_first = first is second or first.state is not StudyState.WITHDRAWN
        resolution = ConflictResolution.FIRST if keeps_first else ConflictResolution.SECOND
        close_hold(session, hold, resolution, principal)
    elif hold.decision and (hold.first_image is None or hold.decision == ConflictResolution.BOTH):
        _apply_decision(session, hold, ConflictResolution(hold.decision), _get_decider(hold))
    elif _has_uncompared_images(session, hold):
        return False
    elif hold.first_image and not get_conflicting_images(hold)[0]:
        resolution = (
            ConflictResolution.FIRST
            if hold.first_image.state in CURRENT_STATES
            else ConflictResolution.SECOND
        )
        close_hold(session, hold, resolution, principal)
    elif hold.decision:
        _apply_decision(session, hold, ConflictResolution(hold.decision), _get_decider(hold))
    return hold.resolution is not None


def _apply_decision(
    session: Session, hold: IdentityConflict, keep: ConflictResolution, principal: Principal
) -> None:
    close_hold(session, hold, keep, principal)
    loser, winner = hold.first_study, hold.second_study
    if keep is ConflictResolution.FIRST:
        loser, winner = winner, loser
    # While the winner is still arriving, more of the loser's images may prove to have moved.
    due_at = max(study.due_at or get_utc_now() for study in (loser, winner))
    if keep is ConflictResolution.BOTH:
        _allow_common_image(hold)
    elif hold.update_id:
        if keep is ConflictResolution.SECOND:
            held_update = session.get_one(PatientUpdate, hold.update_id)
            update = updated_identity.add_update(
                session, winner, held_update, held_update.corrected
            )
            updated_identity.apply_update(session, winner, update, principal)
    elif hold.first_image is None:
        if loser is not winner or keep is ConflictResolution.FIRST:
            corrections.withdraw_study(session, loser, WithdrawalCause.WRONG_PATIENT, principal)
    elif loser is winner:
        losing_versions = slice(1, None) if keep is ConflictResolution.FIRST else slice(-1)
        images = [
            image
            for versions in _get_instance_versions(loser)
            for image in versions[losing_versions]
        ]
        corrections.remove_images(session, images, ImageState.DISCARDED, principal, due_at)
    else:
        is_complete_copy = _contains_study(winner, loser)
        images = (
            _get_current_images(loser) if is_complete_copy else _get_shared_images(loser, winner)
        )
        corrections.remove_images(session, images, ImageState.DISCARDED, principal, due_at)
    if loser is not winner:
        corrections.link_successor(loser, winner)
        tasks.open_copied_results_tasks(session, loser, winner)


def close_hold(
    session: Session, hold: IdentityConflict, resolution: ConflictResolution, principal: Principal
) -> None:
    """Record `resolution` without applying it, and release the studies that have no other hold."""
    hold.resolution, hold.decision = resolution, None
    hold.last_image_id = session.scalar(select(func.max(Image.id)))
    for study in dict.fromkeys((hold.first_study, hold.second_study)):
        update_status(session, study)
        study.held = bool(get_open_holds(session, study))
        record_event(
            session,
            EventType.HOLD_RESOLVED,
            study,
            principal=principal,
            hold=hold.id,
            kept=resolution,
        )


def _allow_common_image(hold: IdentityConflict) -> None:
    """Mark a single image that two patients share, such as a title image, as non-identifying."""
    first_images, second_images = get_conflicting_images(hold)
    if hold.first_image and len(first_images) == 1 < len(_get_current_images(hold.second_study)):
        for image in (*first_images, *second_images):
            image.identifying = False


def _has_uncompared_images(session: Session, hold: IdentityConflict) -> bool:
    uncompared = Image.state == ImageState.COMPARING
    if hold.first_study is not hold.second_study:
        analysed = Image.state.in_((ImageState.WAITING, ImageState.SCORED))
        uncompared |= analysed & Image.identifying.is_(None)
    in_hold = Image.study_id.in_((hold.first_study_id, hold.second_study_id))
    return session.scalar(select(Image.id).where(in_hold, uncompared).limit(1)) is not None


def _contains_study(container: Study, study: Study) -> bool:
    """Return whether `container` has every image of `study` that was analysed and readable."""
    images = _get_current_images(container)
    uids, digests = {i.uid for i in images}, {i.pixel_digest for i in images} - {None}
    return all(
        image.uid in uids or image.pixel_digest in digests
        for image in _get_current_images(study)
        if image.pixel_digest or (image.assessment and image.readable)
    )


def _get_current_images(study: Study) -> list[Image]:
    return [image for image in study.images if image.state in CURRENT_STATES]


def _get_shared_images(study: Study, other: Study) -> list[Image]:
    images = _get_current_images(other)
    uids, digests = {i.uid for i in images}, {i.pixel_digest for i in images if i.identifying}
    return [i for i in _get_current_images(study) if i.uid in uids or i.pixel_digest in digests]


def _get_instance_versions(study: Study) -> list[list[Image]]:
    """Return the versions of each instance that has several, in order of their last arrival."""
    last_arrival = {image.original_id or image.id: image.id for image in study.images}
    versions = defaultdict(list)
    for image in sorted(_get_current_images(study), key=lambda image: last_arrival[image.id]):
        versions[image.uid].append(image)
    return [images for images in versions.values() if len(images) > 1]
