"""Choosing the next frame to label, and leasing its image so that nobody else is given it."""

import random
from datetime import timedelta
from enum import StrEnum

from pydantic import BaseModel
from sqlalchemy import Select, delete, exists, select, text
from sqlalchemy.orm import Session

from monai_bundle.core.anatomy import Site
from plugin import registry
from plugin.auth.sessions import release_leases
from plugin.core.annotations import FrameLabel
from plugin.core.events import Principal, PrincipalType
from plugin.database.status import compute_uncertainty
from plugin.database.tables import Image, Lease, Study, StudyState, get_utc_now
from plugin.database.tables.studies import QUEUE_CONDITION, generate_shuffle_key
from plugin.review.annotator import Annotator
from plugin.review.frame_queue import FrameItem
from plugin.review.labels import (
    FrameId,
    get_frame_results,
    get_image,
    get_own_labels,
    require_reviewable,
)
from plugin.storage.installation import Installation

LEASE_DURATION = timedelta(minutes=10)
SKIP_DURATION = timedelta(hours=12)


class SamplingStrategy(StrEnum):
    """The order in which unlabelled frames are offered. The values are those of the API."""

    UNCERTAINTY = "doubt"
    RANDOM = "random"
    SITE_BALANCED = "site_balanced"


class SampleRequest(BaseModel, extra="forbid"):
    """A request for the next frame. The field names are those of the API."""

    strategy: SamplingStrategy = SamplingStrategy.UNCERTAINTY
    skip: str | None = None
    """The ID of a frame that is not offered to this annotator again for SKIP_DURATION."""
    restore_skipped: bool = False


class Sample(FrameItem):
    """A leased frame."""

    own_label: FrameLabel
    """The annotator's current label, which may hold a site or regions. An undo restores it."""


class LeaseStatus(Sample):
    """The current state of a frame that an annotator is viewing."""

    held: bool
    """Whether its study is held, and so is left out of training."""
    leased_to_other: bool
    """Whether someone else has leased its image, in which case the lease was not renewed."""


def lease_next_frame(
    installation: Installation, annotator: Annotator, request: SampleRequest
) -> Sample | None:
    """Lease the next unlabelled frame to `annotator`. Return None if none is available.

    A user's earlier leases are released. A token keeps them, because a program may prefetch frames.
    """
    principal = annotator.principal
    if request.strategy is SamplingStrategy.UNCERTAINTY:
        annotator.require_unblinded("uncertainty sampling")
    # Write transactions are serialised, so concurrent requests cannot choose the same image.
    with installation.database.begin_write() as session:
        session.execute(delete(Lease).where(Lease.expires_at <= get_utc_now()))
        if request.restore_skipped:
            session.execute(delete(Lease).filter_by(holder=principal.name, skipped=True))
        if request.skip is not None:
            lease_image(session, FrameId.from_string(request.skip).image_id, principal, skip=True)
        image = _choose_image(installation, session, principal, request.strategy)
        if image is None:
            return None
        if principal.principal_type is PrincipalType.USER:
            release_leases(session, principal.name)
        lease_image(session, image.id, principal)
        frame_id = (
            _get_most_uncertain_frame_id(image)
            if request.strategy is SamplingStrategy.UNCERTAINTY
            else random.choice(list(get_frame_results(image)))
        )
        return _build_sample(installation, session, principal, image, frame_id)


def renew_lease(installation: Installation, holder: Principal, frame_id: FrameId) -> LeaseStatus:
    """Lease the frame's image anew, unless `holder` has skipped it or someone else has leased it.

    Raise NotFoundError if the frame has been removed, or ApplicationError if it is withdrawn.
    """
    with installation.database.begin_write() as session:
        image = get_image(session, frame_id)
        require_reviewable(image.study)
        leases = session.scalars(
            select(Lease).where(Lease.image_id == image.id, Lease.expires_at > get_utc_now())
        ).all()
        is_skipped = any(lease.skipped and lease.holder == holder.name for lease in leases)
        leased_to_other = any(not lease.skipped and lease.holder != holder.name for lease in leases)
        if not is_skipped and not leased_to_other:
            lease_image(session, image.id, holder)
        sample = _build_sample(installation, session, holder, image, frame_id)
        return LeaseStatus(**dict(sample), held=image.study.held, leased_to_other=leased_to_other)


def find_most_uncertain_frame(installation: Installation, annotator: Annotator) -> FrameItem | None:
    """Return the available frame with the highest uncertainty, or None, without leasing it."""
    annotator.require_unblinded("uncertainty sampling")
    with installation.database.begin_read() as session:
        image = _choose_image(
            installation, session, annotator.principal, SamplingStrategy.UNCERTAINTY
        )
        return FrameItem.from_image(image, _get_most_uncertain_frame_id(image)) if image else None


def lease_image(session: Session, image_id: int, holder: Principal, *, skip: bool = False) -> None:
    """Replace the holder's lease on the image with a new one or, with `skip`, with a skip."""
    session.execute(delete(Lease).filter_by(image_id=image_id, holder=holder.name))
    expires_at = get_utc_now() + (SKIP_DURATION if skip else LEASE_DURATION)
    session.add(Lease(image_id=image_id, holder=holder.name, skipped=skip, expires_at=expires_at))


def _build_sample(
    installation: Installation, session: Session, holder: Principal, image: Image, frame_id: FrameId
) -> Sample:
    finding = registry.get_current_finding(installation, session).label
    own_labels = get_own_labels(session, image.study_id, finding, holder.name)
    item = FrameItem.from_image(image, frame_id)
    return Sample(**dict(item), own_label=own_labels.get(frame_id, FrameLabel()))


def _choose_image(
    installation: Installation, session: Session, holder: Principal, strategy: SamplingStrategy
) -> Image | None:
    query = _select_available_images(holder)
    if strategy is SamplingStrategy.UNCERTAINTY:
        return session.scalar(query.order_by(Image.uncertainty.desc()).limit(1))
    if strategy is SamplingStrategy.SITE_BALANCED:
        for site in _list_sites_in_turn(installation, session, holder):
            if image := _choose_random_image(session, query.where(Image.site == site)):
                return image
    return _choose_random_image(session, query)


def _select_available_images(holder: Principal) -> Select[Image]:
    """Select the unlabelled images that nobody else has leased and `holder` has not skipped."""
    return select(Image).where(
        text(QUEUE_CONDITION),
        Image.labelled.is_(False),
        exists().where(
            Study.id == Image.study_id,
            Study.state.not_in((StudyState.SKIPPED, StudyState.WITHDRAWN)),
            ~Study.held,
        ),
        ~exists().where(
            Lease.image_id == Image.id,
            Lease.expires_at > get_utc_now(),
            Lease.skipped == (Lease.holder == holder.name),
        ),
    )


def _choose_random_image(session: Session, query: Select[Image]) -> Image | None:
    """Return the image after a random shuffle key. ORDER BY random() would read every row."""
    query = query.order_by(Image.shuffle_key).limit(1)
    image = session.scalar(query.where(Image.shuffle_key >= generate_shuffle_key()))
    return image or session.scalar(query)


def _list_sites_in_turn(
    installation: Installation, session: Session, holder: Principal
) -> list[Site]:
    """Return the sites in scope in round-robin order, with that of the holder's last lease last."""
    bundle = registry.get_active_bundle(installation, session)
    finding = registry.get_current_finding(installation, session)
    sites = list((bundle.manifest.scope if bundle else finding.default_scope).sites or Site)
    last_site = session.scalar(
        select(Image.site)
        .join(Lease, Lease.image_id == Image.id)
        .where(Lease.holder == holder.name)
        .order_by(Lease.id.desc())
        .limit(1)
    )
    start_index = sites.index(last_site) + 1 if last_site and last_site in sites else 0
    return sites[start_index:] + sites[:start_index]


def _get_most_uncertain_frame_id(image: Image) -> FrameId:
    uncertainties = {
        frame_id: compute_uncertainty(result.probability) if result and result.probability else -1
        for frame_id, result in get_frame_results(image).items()
    }
    return max(uncertainties, key=uncertainties.__getitem__)
