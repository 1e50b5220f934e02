"""Queries and conditions that several layers share."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import Session, aliased, joinedload

from plugin.database.tables import (
    CURRENT_STATES,
    IdentityConflict,
    Image,
    ImageState,
    Study,
    WithdrawalCause,
)

_resent_image = aliased(Image)
_original_image = aliased(Image)

IS_NOT_ERASED = Study.withdrawal_cause.is_distinct_from(WithdrawalCause.ERASED)

HAS_UNCOMPARED_RESEND: ColumnElement[bool] = Study.id.in_(
    select(_original_image.study_id)
    .join_from(_resent_image, _original_image, _original_image.uid == _resent_image.uid)
    .where(_resent_image.state == ImageState.COMPARING)
)
"""An instance of the study was resent, and may correct the study or move to another patient."""


def get_current_images(session: Session, study: Study) -> list[Image]:
    """Return the study's images in CURRENT_STATES, in order of arrival, with their assessments."""
    query = select(Image).where(Image.study_id == study.id, Image.state.in_(CURRENT_STATES))
    return list(session.scalars(query.order_by(Image.id).options(joinedload(Image.assessment))))


def build_hold_condition(study_ids: Collection[int]) -> ColumnElement[bool]:
    """Return the condition that either side of a hold is one of `study_ids`."""
    return or_(
        IdentityConflict.first_study_id.in_(study_ids),
        IdentityConflict.second_study_id.in_(study_ids),
    )
