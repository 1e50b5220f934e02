"""Which studies a user's worklist has, and in which order."""

from datetime import date, datetime, time, timedelta
from typing import Annotated

from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Select, case, exists, select
from sqlalchemy.orm import Session

from monai_bundle.core.results import Outcome
from plugin.core.endoscopists import is_same_endoscopist
from plugin.database.queries import IS_NOT_ERASED
from plugin.database.search import build_search_condition
from plugin.database.tables import Review, Study, StudyState, StudyStatus, User
from plugin.review.blinding import UNREVIEWED, VisibleStatus, build_visible_status

ArrivalDate = Annotated[date | None, Field(ge=date(1970, 1, 2), le=date(9000, 1, 1))]

_BLIND_RANKS = {
    StudyStatus.REOPENED.value: 0,
    UNREVIEWED: 1,
    StudyStatus.RECEIVING.value: 2,
    StudyStatus.HELD.value: 2,
}


class WorklistFilters(BaseModel):
    """The worklist's filters and page. `since` and `until` are inclusive local dates of arrival."""

    search: str = Field(default="", max_length=200)
    state: VisibleStatus | None = None
    outcome: Outcome | None = None
    since: ArrivalDate = None
    until: ArrivalDate = None
    mine: bool = False
    """Only the exams that the user has performed or reviewed."""
    unsigned: bool = False
    """Only the gastroscopies without a current signature."""
    page: int = Field(default=1, ge=1, le=10**6)

    @property
    def is_filtering(self) -> bool:
        return bool(self.model_dump(exclude={"page"}, exclude_defaults=True))

    def restrict_to_user(self, user: User) -> WorklistFilters:
        """Return a copy without the filters that `user` cannot use."""
        if user.blind:  # these depend on the model's answer, or on a colleague's
            return self.model_copy(update={"outcome": None, "unsigned": False})
        return self.model_copy(update={"state": None}) if self.state == UNREVIEWED else self


def select_studies(session: Session, filters: WorklistFilters, user: User) -> Select[Study]:
    """Return the query for the studies that match every filter, in the order for `user`."""
    filters = filters.restrict_to_user(user)
    query = select(Study).where(IS_NOT_ERASED, build_search_condition(filters.search))
    if filters.state:
        query = query.where(build_visible_status(user) == str(filters.state))
    if filters.outcome:
        query = query.where(Study.outcome == filters.outcome)
    query = query.where(*build_arrival_conditions(filters.since, filters.until))
    if filters.mine:
        performed = Study.endoscopists.in_(_find_own_endoscopist_values(session, user))
        query = query.where(performed | build_reviewed_condition(user))
    if filters.unsigned:
        query = query.where(
            ~Study.signed | Study.signature_outdated,
            Study.state.not_in((StudyState.SKIPPED, StudyState.WITHDRAWN)),
        )
    if user.blind:  # the priority is derived from the model's answer
        rank = case(_BLIND_RANKS, value=build_visible_status(user), else_=len(_BLIND_RANKS))
        return query.order_by(rank, Study.id.desc())
    return query.order_by(Study.priority.desc(), Study.id.desc())


def build_arrival_conditions(since: date | None, until: date | None) -> list[ColumnElement[bool]]:
    """Return the SQL conditions that a study arrived between two inclusive local dates."""
    conditions = [Study.created_at >= _get_local_midnight(since)] if since else []
    if until:
        conditions.append(Study.created_at < _get_local_midnight(until + timedelta(1)))
    return conditions


def build_reviewed_condition(user: User) -> ColumnElement[bool]:
    """Return the SQL condition that `user` has saved a review of a study."""
    return exists().where(Review.study_id == Study.id, Review.reviewer == user.name)


def _find_own_endoscopist_values(session: Session, user: User) -> list[str]:
    """Return the distinct values of `Study.endoscopists` that name `user`."""
    values = session.scalars(select(Study.endoscopists).distinct()).all()
    names = {name for value in values for name in value.splitlines()}
    own_names = {name for name in names if is_same_endoscopist(user.full_name, name)}
    return [value for value in values if not own_names.isdisjoint(value.splitlines())]


def _get_local_midnight(day: date) -> datetime:
    return datetime.combine(day, time()).astimezone()
