"""The data of the status page, and the summary of the active model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import AwareDatetime, BaseModel, Field
from sqlalchemy.orm import Session

from monai_bundle.inference.manifest import Finding, Manifest
from plugin import registry
from plugin.audit.access import record_listing
from plugin.database.tables import (
    Delivery,
    IdentityConflict,
    StoredModel,
    Task,
    User,
    get_utc_now,
)
from plugin.delivery.tasks import get_open_tasks
from plugin.monitoring.agreement import (
    Agreement,
    WeeklyRejections,
    compute_agreement,
    count_rejections_by_week,
)
from plugin.monitoring.arrivals import INACTIVITY_THRESHOLD, find_last_arrival
from plugin.monitoring.audit_lag import AuditLag, read_audit_lag
from plugin.monitoring.backlog import (
    Backlog,
    RetryProgress,
    list_failed_deliveries,
    read_backlog,
    read_retry_progress,
)
from plugin.monitoring.refusals import RefusalList, list_refusals
from plugin.pipeline.holds import get_open_holds
from plugin.review.hold_details import (
    HoldDetails,
    ResolvedHold,
    find_resolved_hold,
    read_hold_details,
)
from plugin.runtime.leader_election import list_live_services
from plugin.storage.installation import Installation

MAX_ROWS = 30

_RETRY_POLLING_PERIOD = timedelta(seconds=30)


@dataclass(frozen=True)
class ActiveModelSummary:
    """The active model, if any, and the finding under review. The field names are the API's."""

    hash: str | None
    validated: bool | None
    finding: Finding


class OverviewSelection(BaseModel):
    """The status page's query: the hold to show, and the admin's last action to report on."""

    hold: int | None = Field(default=None, ge=1, lt=2**31)
    resolved_hold: int | None = Field(default=None, ge=1, lt=2**31)
    closed_task: int | None = Field(default=None, ge=1, lt=2**31)
    retried: str | None = None
    """A destination's key. The remaining fields are those of its RetryRequest."""
    requested_at: AwareDatetime | None = Field(
        default=None, ge=datetime(2000, 1, 1, tzinfo=UTC), le=datetime(9000, 1, 1, tzinfo=UTC)
    )
    object_count: int = Field(default=0, ge=0)
    task_count: int = Field(default=0, ge=0)
    moved: bool = False


@dataclass(frozen=True)
class ActionReport:
    """The outcome of the action that an OverviewSelection names."""

    resolved_hold: ResolvedHold | None = None
    closed_task: Task | None = None
    retry_progress: RetryProgress | None = None
    is_retry_running: bool = False


@dataclass(frozen=True)
class ResultsOverview:
    """All that depends on the model's answers, which a blind user must not see.

    Deliveries and tasks do, because a study that the model declines may have no result to send.
    """

    backlog: Backlog
    failed_deliveries: list[Delivery]
    tasks: list[Task]
    agreement: dict[str, Agreement]
    """By model hash."""
    weekly_rejections: list[WeeklyRejections]


@dataclass(frozen=True)
class InstallationOverview:
    """The pending work of an installation, and how its models perform."""

    service_names: list[str]
    destination_keys: list[str]
    """Those in the settings."""
    last_arrival_at: datetime | None
    is_arrival_overdue: bool
    is_spool_full: bool
    queued_image_count: int
    oldest_image_at: datetime | None
    refusal_list: RefusalList
    audit_lag: AuditLag | None
    """None if forwarding is off, and for a blind user."""
    hold_count: int
    holds: list[IdentityConflict]
    selected_hold: HoldDetails | None
    models: list[tuple[StoredModel, Manifest | None]]
    """The manifest is None if the model is damaged."""
    active_hash: str | None
    results: ResultsOverview | None
    """None for a blind user."""
    action: ActionReport


def describe_active_model(installation: Installation) -> ActiveModelSummary:
    """Return the summary of the active model. Without one, only its `finding` is set."""
    with installation.database.begin_read() as session:
        bundle = registry.get_active_bundle(installation, session)
        finding = registry.get_current_finding(installation, session)
    if bundle is None:
        return ActiveModelSummary(hash=None, validated=None, finding=finding)
    return ActiveModelSummary(bundle.hash, bundle.manifest.validated, finding)


@contextmanager
def open_overview(
    installation: Installation, user: User, selection: OverviewSelection
) -> Iterator[InstallationOverview]:
    """Yield what `user` may see, and record the studies that it lists if the block succeeds.

    The read transaction stays open within the block, so that relationships can be loaded.
    """
    is_admin = user.is_admin
    settings = installation.settings
    with installation.database.begin_read() as session:
        backlog, last_arrival_at = read_backlog(installation, session), find_last_arrival(session)
        holds = get_open_holds(session, limit=MAX_ROWS)
        hold = _select_hold(session, holds, selection.hold)
        overview = InstallationOverview(
            service_names=list_live_services(session),
            destination_keys=[each.key for each in settings.destinations],
            last_arrival_at=last_arrival_at,
            is_arrival_overdue=bool(
                last_arrival_at and get_utc_now() - last_arrival_at > INACTIVITY_THRESHOLD
            ),
            is_spool_full=backlog.free_bytes < settings.keep_free_megabytes * 2**20,
            queued_image_count=backlog.image_count,
            oldest_image_at=backlog.oldest_image_at,
            refusal_list=list_refusals(session),
            audit_lag=None if user.blind else read_audit_lag(settings, session),
            hold_count=backlog.hold_count,
            holds=holds,
            selected_hold=read_hold_details(installation, hold, user, with_choices=is_admin)
            if hold
            else None,
            models=[
                (model, registry.find_manifest(installation, model.hash))
                for model in registry.list_models(session)
            ],
            active_hash=registry.get_active_hash(session),
            results=None if user.blind else _read_results(session, backlog),
            action=_read_action(installation, session, selection) if is_admin else ActionReport(),
        )
        yield overview
        study_ids = _get_listed_study_ids(overview)
    if study_ids:
        record_listing(installation, user.principal, sorted(study_ids))


def _select_hold(
    session: Session, holds: list[IdentityConflict], hold_id: int | None
) -> IdentityConflict | None:
    """Return the hold `hold_id` if it is open, and otherwise the first of `holds`."""
    hold = session.get(IdentityConflict, hold_id) if hold_id else None
    return hold if hold and hold.resolution is None else next(iter(holds), None)


def _read_results(session: Session, backlog: Backlog) -> ResultsOverview:
    return ResultsOverview(
        backlog=backlog,
        failed_deliveries=list_failed_deliveries(session, MAX_ROWS),
        tasks=get_open_tasks(session, MAX_ROWS),
        agreement=compute_agreement(session),
        weekly_rejections=count_rejections_by_week(session),
    )


def _read_action(
    installation: Installation, session: Session, selection: OverviewSelection
) -> ActionReport:
    if selection.resolved_hold:
        return ActionReport(find_resolved_hold(installation, session, selection.resolved_hold))
    if selection.closed_task:
        task = session.get(Task, selection.closed_task)
        return ActionReport(closed_task=task if task and task.closed_at else None)
    keys = [destination.key for destination in installation.settings.destinations]
    if not (selection.retried and selection.retried in keys and selection.requested_at):
        return ActionReport()
    progress = read_retry_progress(session, selection.retried, selection.requested_at)
    is_recent = get_utc_now() - selection.requested_at < _RETRY_POLLING_PERIOD
    has_untried = progress.stored_count + progress.failed_count < selection.object_count
    return ActionReport(retry_progress=progress, is_retry_running=is_recent and has_untried)


def _get_listed_study_ids(overview: InstallationOverview) -> set[int]:
    details = overview.selected_hold, overview.action.resolved_hold
    holds = [*overview.holds, *(each.hold for each in details if each)]
    study_ids = {
        study_id for hold in holds for study_id in (hold.first_study_id, hold.second_study_id)
    }
    if results := overview.results:
        study_ids |= {delivery.object.report.study_id for delivery in results.failed_deliveries}
        study_ids |= {task.study_id for task in results.tasks}
    return study_ids
