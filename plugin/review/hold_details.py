"""A hold as the status page shows it."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from plugin.database.tables import IdentityConflict, Report, Study, User, get_deliveries
from plugin.delivery.outbox import is_result
from plugin.pipeline import hold_effects
from plugin.pipeline.hold_sides import HoldSide, describe_sides
from plugin.storage.installation import Installation


@dataclass(frozen=True)
class VersionSummary:
    """One version of a study's result, and where it has been stored."""

    report: Report
    destinations: list[str]


@dataclass(frozen=True)
class HoldDetails:
    """Both sides of an open hold, and the effects of each decision."""

    hold: IdentityConflict
    sides: list[HoldSide]
    versions: dict[int, list[VersionSummary]] | None
    """By study ID. None for a blind user: a study that the model declines may have no result."""
    choices: list[hold_effects.ChoicePreview]
    """Empty unless the user may resolve the hold."""


@dataclass(frozen=True)
class ResolvedHold:
    """A hold that has been decided, and the current state of its studies."""

    hold: IdentityConflict
    effects: list[hold_effects.StudyEffect]
    """Empty while the decision waits for uncompared images."""


def read_hold_details(
    installation: Installation, hold: IdentityConflict, user: User, *, with_choices: bool
) -> HoldDetails:
    """Return what `user` may see of `hold`."""
    studies = hold.first_study, hold.second_study
    return HoldDetails(
        hold=hold,
        sides=describe_sides(hold),
        versions=None if user.blind else {study.id: _list_versions(study) for study in studies},
        choices=hold_effects.preview_choices(installation, hold.id) if with_choices else [],
    )


def find_resolved_hold(
    installation: Installation, session: Session, hold_id: int
) -> ResolvedHold | None:
    """Return the hold with its effects, or None if it does not exist or is undecided."""
    hold = session.get(IdentityConflict, hold_id)
    if hold is None or not (hold.resolution or hold.decision):
        return None
    effects = hold_effects.read_effects(installation, session, hold) if hold.resolution else []
    return ResolvedHold(hold, effects)


def _list_versions(study: Study) -> list[VersionSummary]:
    stored = [d for d in get_deliveries(study) if d.stored_at and is_result(d.object)]
    return [
        VersionSummary(report, sorted({d.destination for d in stored if d.object.report is report}))
        for report in study.reports
    ]
