"""What resolving a hold sends and withdraws.

A preview applies the decision in a transaction that is rolled back, and reads the resulting rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy.orm import Session

from plugin.core.identity import PatientStudyAttributes
from plugin.database.tables import (
    CURRENT_STATES,
    IdentityConflict,
    RoutingDecision,
    Study,
    StudyState,
    TaskType,
    get_deliveries,
)
from plugin.delivery import outbox, tasks
from plugin.delivery.recipients import list_destinations
from plugin.pipeline import resolution
from plugin.pipeline.resolution import ConflictResolution
from plugin.registry import get_active_hash
from plugin.reports.wording import format_count
from plugin.storage.installation import Installation


@dataclass(frozen=True)
class StudyEffect:
    """The state of one study after a decision, and the work that follows from it."""

    study_id: int
    patient_study_attributes: PatientStudyAttributes
    is_withdrawn: bool
    send_to: list[str]
    """The destinations that get a result."""
    withdraw_from: list[str]
    """The destinations whose results are withdrawn."""
    description: str


@dataclass(frozen=True)
class ChoicePreview:
    """The effects of one way to resolve a hold."""

    keep: ConflictResolution
    effects: list[StudyEffect]
    is_deferred: bool
    """Whether the decision waits for uncompared images, which can add to its effects."""


class _PreviewFinishedError(Exception):
    """Rolls back the transaction of a preview."""


def preview_choices(installation: Installation, hold_id: int) -> list[ChoicePreview]:
    """Return the effects of each valid decision, without changing anything.

    The list is empty unless the hold is open.
    """
    previews = []
    for keep in ConflictResolution:
        try:
            with installation.database.begin_write() as session:
                hold = session.get(IdentityConflict, hold_id)
                if hold and not hold.resolution and keep in resolution.list_choices(hold):
                    previews.append(_preview_choice(installation, session, hold, keep))
                raise _PreviewFinishedError
        except _PreviewFinishedError:
            continue
    return previews


def read_effects(
    installation: Installation, session: Session, hold: IdentityConflict
) -> list[StudyEffect]:
    """Return the current state of each study of a resolved hold."""
    return [_read_effect(installation, session, study) for study in _get_studies(hold)]


def _preview_choice(
    installation: Installation, session: Session, hold: IdentityConflict, keep: ConflictResolution
) -> ChoicePreview:
    previous_counts = {
        study: (_count_images(study), _count_unsent_objects(study)) for study in _get_studies(hold)
    }
    is_deferred = resolution.simulate_decision(session, hold, keep)
    effects = [
        _read_effect(
            installation,
            session,
            study,
            removed_count=image_count - _count_images(study),
            cancelled_count=unsent_count - _count_unsent_objects(study),
        )
        for study, (image_count, unsent_count) in previous_counts.items()
    ]
    return ChoicePreview(keep, effects, is_deferred)


def _read_effect(
    installation: Installation,
    session: Session,
    study: Study,
    removed_count: int = 0,
    cancelled_count: int = 0,
) -> StudyEffect:
    is_withdrawn = study.state is StudyState.WITHDRAWN
    sentences, send_to, withdraw_from = [], list[str](), []
    if is_withdrawn:
        sentences.append("The study is withdrawn.")
    else:
        remaining = format_count(_count_images(study), "image")
        loss = f"loses {format_count(removed_count, 'image')} and " if removed_count else ""
        sentences.append(f"The study {loss}keeps {remaining}.")
    if cancelled_count:
        sentences.append(f"Antrum cancels {format_count(cancelled_count, 'unsent object')}.")
    if is_withdrawn:
        if withdraw_from := tasks.list_task_destinations(session, study, TaskType.WITHDRAWAL):
            sentences.append(
                f"Antrum withdraws or replaces its results at {_join_names(withdraw_from)}; "
                "a task remains if it cannot."
            )
        if copied_at := tasks.list_task_destinations(session, study, TaskType.COPIED_RESULTS):
            sentences.append(
                f"Antrum checks {_join_names(copied_at)} for results copied to this patient."
            )
        sentences.append("No new result is sent.")
    else:
        task_keys = tasks.list_task_destinations(session, study, TaskType.WITHDRAWAL)
        record_keys = {each.key for each in installation.settings.destinations if each.is_record}
        if withdraw_from := sorted(record_keys.intersection(task_keys)):
            sentences.append(f"Antrum withdraws its results at {_join_names(withdraw_from)}.")
        send_to, sentence = _describe_sending(installation, session, study, withdraw_from)
        sentences.append(sentence)
    return StudyEffect(
        study.id,
        study.patient_study_attributes,
        is_withdrawn,
        send_to,
        withdraw_from,
        " ".join(sentences),
    )


def _describe_sending(
    installation: Installation, session: Session, study: Study, withdraw_from: list[str]
) -> tuple[list[str], str]:
    """Return the destinations that get a result of a study that is kept, and a sentence."""
    if study.held:
        return [], "It is still held, so nothing is sent yet."
    results = [d for d in get_deliveries(study) if outbox.is_result(d.object)]
    if study.state is StudyState.RECEIVING:
        if study.signed and not any(delivery.due_at for delivery in results):
            if withdraw_from:
                return [], "No new result is sent, and any others stay, until it is signed again."
            return [], "Nothing is sent, and earlier results stay, until it is signed again."
        if get_active_hash(session) is None:
            return [], "Nothing is sent, because no model is active."
        destinations = list_destinations(installation, session, study, is_signed=False)
        keys = [each.key for each in destinations]
        if keys and study.send_next_report and not study.signed:
            has_earlier = any(d.stored_at and d.destination in keys for d in results)
            replacement = ", replacing the earlier one" if has_earlier else ""
            routes = {image.route for image in study.images if image.state in CURRENT_STATES}
            condition = "" if RoutingDecision.GASTROSCOPY in routes else ", if it is a gastroscopy"
            return keys, f"A new result is sent to {_join_names(keys)}{replacement}{condition}."
    if keys := sorted({delivery.destination for delivery in results if delivery.due_at}):
        return keys, f"Its waiting result is sent to {_join_names(keys)}."
    valid_at = {d.destination for d in results if d.stored_at and not d.object.report.obsolete}
    if valid_at:
        return [], f"Its result stays at {_join_names(valid_at)}, and nothing more is sent."
    return [], "Nothing is sent."


def _get_studies(hold: IdentityConflict) -> list[Study]:
    return list(dict.fromkeys((hold.first_study, hold.second_study)))


def _count_images(study: Study) -> int:
    return sum(image.state in CURRENT_STATES for image in study.images)


def _count_unsent_objects(study: Study) -> int:
    return sum(bool(d.due_at and not d.stored_at) for d in get_deliveries(study))


def _join_names(names: Iterable[str]) -> str:
    return " and ".join(sorted(names))
