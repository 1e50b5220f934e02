"""Audit event types and principals. Their values are stored in the audit log."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum, auto


class PrincipalType(StrEnum):
    """The category of actor that causes an audit event."""

    SERVICE = auto()
    USER = auto()
    TOKEN = auto()
    SHELL = auto()
    """An operating system account that runs a command."""
    SENDER = auto()
    """A DICOM peer by its AE title, or a STOW-RS client by its token's name."""


@dataclass(frozen=True)
class Principal:
    """The actor that caused an audit event."""

    principal_type: PrincipalType
    name: str

    @classmethod
    def from_actor(cls, actor: str) -> Principal:
        """Return the user or shell account whose stored text is `actor`."""
        name = actor.removeprefix("shell:")
        return cls(PrincipalType.USER if name == actor else PrincipalType.SHELL, name)

    def __str__(self) -> str:
        """Return the text that the audit log stores as the event's actor."""
        return f"shell:{self.name}" if self.principal_type is PrincipalType.SHELL else self.name


SERVICE = Principal(PrincipalType.SERVICE, "antrum")

client_address: ContextVar[str] = ContextVar("client_address", default="")
"""The IP address of the client whose request is being handled, or "" outside a request."""


@contextmanager
def set_client_address(address: str) -> Iterator[None]:
    """Add `address` to each audit event that is recorded within the context."""
    token = client_address.set(address)
    try:
        yield
    finally:
        client_address.reset(token)


class EventType(StrEnum):
    """The type of an audit event. Each value is the member's name in lower case."""

    BACKFILL_STARTED = auto()
    BACKUP_RESTORED = auto()
    BACKUP_STARTED = auto()
    CALLER_REFUSED = auto()
    CONTEXTS_REFUSED = auto()
    DATA_SET_EXPORTED = auto()
    DELIVERY_CANCELLED = auto()
    DELIVERY_FAILED = auto()
    DELIVERY_POSTPONED = auto()
    DELIVERY_REPEATED = auto()
    DELIVERY_RETRIED = auto()
    DESTINATION_RENAMED = auto()
    FRAME_LABELLED = auto()
    FRAME_LABEL_UNDONE = auto()
    HISTORY_READ = auto()
    HOLD_DECIDED = auto()
    HOLD_RESOLVED = auto()
    IDENTITY_CORRECTED = auto()
    IMAGE_ADMITTED = auto()
    IMAGE_DEFERRED = auto()
    IMAGE_DISCARDED = auto()
    IMAGE_RECEIVED = auto()
    IMAGE_REJECTED = auto()
    IMAGE_REPEATED = auto()
    IMAGE_REPLACED = auto()
    IMAGE_REROUTED = auto()
    IMAGE_SCORED = auto()
    IMAGES_REMOVED = auto()
    LOGGED_IN = auto()
    LOGGED_OUT = auto()
    LOGIN_FAILED = auto()
    MODEL_ACTIVATED = auto()
    MODEL_ADDED = auto()
    MODEL_ROLLED_BACK = auto()
    MODEL_TESTED = auto()
    OBJECT_DELIVERED = auto()
    OBJECT_IGNORED = auto()
    OBJECT_REFUSED = auto()
    OBJECT_STORED = auto()
    PASSWORD_SET = auto()
    PATHOLOGY_IMPORTED = auto()
    PATIENT_ERASED = auto()
    PATIENT_UPDATE_RECEIVED = auto()
    REJECTION_NOTE_RECEIVED = auto()
    REVIEW_UNDONE = auto()
    REPORT_COMPLETED = auto()
    REPORT_FAILED = auto()
    REPORT_QUEUED = auto()
    SCORING_FAILED = auto()
    SERVICE_STARTED = auto()
    STUDIES_LISTED = auto()
    STUDY_COLLECTED = auto()
    STUDY_CONCLUDED = auto()
    STUDY_HELD = auto()
    STUDY_REPORTED = auto()
    STUDY_REQUEUED = auto()
    STUDY_REVIEWED = auto()
    STUDY_SIGNED = auto()
    STUDY_SKIPPED = auto()
    STUDY_VIEWED = auto()
    STUDY_WITHDRAWN = auto()
    TASK_CLOSED = auto()
    TASK_OPENED = auto()
    TOKEN_CREATED = auto()
    TOKEN_REVOKED = auto()
    TRAINING_STARTED = auto()
    USER_ADDED = auto()
    USER_CHANGED = auto()
    USER_DISABLED = auto()
    USER_ENABLED = auto()
    WITHDRAWAL_QUEUED = auto()
