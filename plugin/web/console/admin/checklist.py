"""The items of the setup checklist: what is missing, and how to fix it.

In a message, `backticks` enclose a command or a setting.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Literal

from plugin.auth.users import list_users
from plugin.core.settings import DestinationConfig, Settings
from plugin.database.tables import Role, User
from plugin.learning.catalogue import ModelCatalogue, describe_missing_labels, read_catalogue
from plugin.monitoring import checks
from plugin.monitoring.setup_progress import MAX_SEARCHED_EVENTS, SetupProgress, read_setup_progress
from plugin.reports.wording import format_count
from plugin.storage.installation import Installation

_USERS_LINK = ("Users", "/admin/users")
_MODELS_LINK = ("Models", "/admin/models")


@dataclass(frozen=True)
class ChecklistItem:
    """One row of the checklist."""

    title: str
    state: Literal["done", "note", "missing", "untested"]
    message: str
    link: tuple[str, str] | None = None
    """The title and the path of the page that helps."""
    last_event_at: datetime | None = None


def build_checklist(installation: Installation, *, should_connect: bool) -> list[ChecklistItem]:
    """Return the items in the order of setting up. `should_connect` tests the destinations."""
    settings = installation.settings
    progress = read_setup_progress(installation.database)
    catalogue = read_catalogue(installation)
    return [
        *_check_users([user for user in list_users(installation.database) if user.is_enabled]),
        _check_callers(settings),
        *_check_destinations(settings, should_connect),
        _check_images(settings, progress),
        _check_labels(installation, catalogue, progress),
        _check_model(catalogue),
        _check_encryption(settings),
        _check_backup(progress),
    ]


def _check_users(enabled_users: list[User]) -> Iterator[ChecklistItem]:
    admin_count = sum(user.role is Role.ADMIN for user in enabled_users)
    yield ChecklistItem("Admin", "done", f"{format_count(admin_count, 'admin')}.", _USERS_LINK)
    if reviewer_count := len(enabled_users) - admin_count:
        message = f"{format_count(reviewer_count, 'reviewer')}."
        yield ChecklistItem("Reviewers", "done", message, _USERS_LINK)
    else:
        message = "There is none. Add a user for each endoscopist, who signs in their own name."
        yield ChecklistItem("Reviewers", "missing", message, _USERS_LINK)


def _check_callers(settings: Settings) -> ChecklistItem:
    title, callers = "Allowed callers", settings.listener.allowed_callers
    notes = _format_messages(checks.check_listener_settings(settings))
    if not callers:
        remedy = "Put the AE title of your PACS in `allowed_callers` under `[listener]`."
        return ChecklistItem(title, "missing", f"{remedy} {notes}")
    return ChecklistItem(title, "note" if notes else "done", f"{', '.join(callers)}. {notes}")


def _check_destinations(settings: Settings, should_connect: bool) -> list[ChecklistItem]:
    if not settings.destinations:
        message = "There is none, so no result is sent. Add your PACS under `[[destinations]]`."
        return [ChecklistItem("Destination", "missing", message)]
    with ThreadPoolExecutor(len(settings.destinations)) as executor:
        check = partial(_check_destination, settings, should_connect)
        return list(executor.map(check, settings.destinations))


def _check_destination(
    settings: Settings, should_connect: bool, destination: DestinationConfig
) -> ChecklistItem:
    title = f"Destination {destination.key}"
    if not should_connect:
        return ChecklistItem(title, "untested", f"Connecting to {destination.address}…")
    results = list(checks.catch_check_errors(checks.check_destination(settings, destination)))
    levels, message = {level for level, _ in results}, _format_messages(iter(results))
    if "fix" in levels:
        remedy = (
            "Check its entry under `[[destinations]]`, that it is running, and that it accepts "
            f"{settings.listener.ae_title if destination.ae_title else 'Antrum'} as a sender."
        )
        return ChecklistItem(title, "missing", f"{message} {remedy}")
    return ChecklistItem(title, "note" if "note" in levels else "done", message)


def _check_images(settings: Settings, progress: SetupProgress) -> ChecklistItem:
    if progress.last_image_at:
        return ChecklistItem("Images", "done", "Images have arrived.", None, progress.last_image_at)
    message = (
        f"None has arrived. Have your PACS forward gastroscopies to the AE title "
        f"`{settings.listener.ae_title}` on port `{settings.listener.port}` of this machine. "
        "The status page lists refused senders."
    )
    return ChecklistItem("Images", "missing", message, ("Status", "/status"))


def _check_labels(
    installation: Installation, catalogue: ModelCatalogue, progress: SetupProgress
) -> ChecklistItem:
    message = (
        f"{format_count(progress.labelled_patient_count, 'patient')} labelled, "
        f"{progress.held_out_count} held out."
    )
    if missing_labels := describe_missing_labels(installation, catalogue.finding):
        return ChecklistItem(
            "Labels",
            "note" if catalogue.entries else "missing",
            f"{message} {missing_labels} Review more studies.",
            ("Worklist", "/"),
        )
    return ChecklistItem("Labels", "done", f"{message} That is enough to train a candidate.")


def _check_model(catalogue: ModelCatalogue) -> ChecklistItem:
    create_item = partial(ChecklistItem, "Active model", link=_MODELS_LINK)
    if (entry := catalogue.active_entry) is None:
        remedy = "Activate one." if catalogue.entries else "Train one, then activate it."
        return create_item(
            "missing", f"There is none, so images are collected and nothing is reported. {remedy}"
        )
    name = f"Model {entry.model.id}"
    if entry.manifest is None:
        return create_item(
            "missing", f"{name} is damaged. Roll back, or add it again with `antrum model add`."
        )
    if entry.manifest.validated:
        return create_item("done", f"{name} is validated.")
    failures = "; ".join(entry.manifest.validation_failures)
    return create_item(
        "note", f'{name} is active, and its results say "research only": {failures}.'
    )


def _check_encryption(settings: Settings) -> ChecklistItem:
    if notes := _format_messages(checks.check_web_settings(settings)):
        remedy = "It is not needed if this port is reachable only through a TLS proxy or loopback."
        return ChecklistItem("Encryption", "missing", f"{notes} {remedy}")
    message = (
        "The console uses TLS." if settings.web.tls else "The console listens on loopback only."
    )
    return ChecklistItem("Encryption", "done", message)


def _check_backup(progress: SetupProgress) -> ChecklistItem:
    if progress.last_backup_at:
        message = "`antrum backup` has been started. Its exit status says whether it completed."
        return ChecklistItem("Backup", "done", message, None, progress.last_backup_at)
    period = f" in the last {MAX_SEARCHED_EVENTS:,} audit events" * progress.is_search_truncated
    message = f"None is on record{period}. Schedule `antrum backup DIRECTORY` to another disk."
    return ChecklistItem("Backup", "missing", message)


def _format_messages(messages: checks.CheckMessages) -> str:
    """Return the clauses of `antrum check` as sentences. A leading name or URL keeps its case."""
    sentences = []
    for _, message in messages:
        first_word = message.partition(" ")[0].rstrip(",")
        sentence = message[0].upper() + message[1:] if first_word.isalpha() else message
        sentences.append(f"{sentence.removesuffix('.')}.")
    return " ".join(sentences)
