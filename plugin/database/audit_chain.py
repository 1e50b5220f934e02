"""The audit log, in which each event's hash covers the previous event's."""

import hashlib
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from plugin.core.events import SERVICE, EventType, Principal, client_address
from plugin.database.tables import AuditEvent, ChainHead, EventIdentifiers, Study, get_utc_now

GENESIS_HASH = "0" * 64

_IDENTIFYING_KEYS = ("patient_id", "previous", "corrected", "comment", "error_message")
"""Details that name a patient, or may quote one. They are stored outside the chain."""

_SESSION_INFO_KEY = "audit_transaction"

_LOCK_HEAD = select(ChainHead.length, ChainHead.hash).with_for_update()
_UPDATE_HEAD = update(ChainHead)
_INSERT_EVENTS = insert(AuditEvent)
_INSERT_IDENTIFIERS = insert(EventIdentifiers)


class AuditTransaction:
    """The lock on the chain head and the pending events of one write transaction.

    It bypasses the ORM, because its cost is added to every write.
    """

    def __init__(self, session: Session) -> None:
        self._connection = session.connection()
        self.length, self.hash = self._connection.execute(_LOCK_HEAD).one()
        self.events: list[dict[str, object]] = []
        self.identifiers: list[dict[str, object]] = []
        self.commit_callbacks: list[Callable[[], None]] = []
        session.info[_SESSION_INFO_KEY] = self

    def flush(self) -> None:
        """Insert the pending events and their identifiers, and update the chain head."""
        if self.events:
            self._connection.execute(_INSERT_EVENTS, self.events)
            self._connection.execute(_UPDATE_HEAD, {"length": self.length, "hash": self.hash})
        if self.identifiers:
            self._connection.execute(_INSERT_IDENTIFIERS, self.identifiers)


def get_audit_transaction(session: Session) -> AuditTransaction:
    """Return the AuditTransaction of a session from `Database.begin_write`."""
    transaction: AuditTransaction = session.info[_SESSION_INFO_KEY]
    return transaction


def record_event(
    session: Session,
    event_type: EventType,
    study: Study | None = None,
    /,
    principal: Principal = SERVICE,
    **details: object,
) -> None:
    """Append an event. It is committed with the change that it describes, or not at all."""
    transaction = get_audit_transaction(session)
    if address := client_address.get():
        details.setdefault("address", address)
    if identifiers := {key: details.pop(key) for key in _IDENTIFYING_KEYS if key in details}:
        salt, text = secrets.token_hex(16), json.dumps(identifiers, sort_keys=True)
        transaction.identifiers.append(
            {"id": transaction.length + 1, "salt": salt, "details": text}
        )
        details["identifiers"] = _compute_hash(salt, text)
    event = {
        "id": transaction.length + 1,
        "at": get_utc_now().isoformat(timespec="microseconds"),
        "kind": event_type,
        "actor": str(principal),
        "study_id": study.id if study else None,
        "details": json.dumps(
            details | ({"study_uid": study.uid} if study else {}), sort_keys=True
        ),
    }
    transaction.length += 1
    transaction.hash = _compute_hash(transaction.hash, *event.values())
    transaction.events.append(event | {"hash": transaction.hash})


@dataclass(frozen=True)
class VerificationResult:
    """The length and last hash of the verified part of the chain, and the first error, if any."""

    length: int
    hash: str
    error: str | None = None


def verify_chain(
    session: Session, recorded_head: tuple[int, str] | None = None
) -> VerificationResult:
    """Recompute every event's hash, and return the result.

    `session` must read a consistent snapshot. `recorded_head` is an earlier (length, hash) of the
    chain, which reveals a truncation or a rewrite.
    """
    head = session.get(ChainHead, 1)
    length, last_hash = 0, GENESIS_HASH
    query = select(
        EventIdentifiers.salt,
        EventIdentifiers.details,
        AuditEvent.hash,
        AuditEvent.id,
        AuditEvent.at,
        AuditEvent.event_type,
        AuditEvent.actor,
        AuditEvent.study_id,
        AuditEvent.details,
    ).outerjoin_from(AuditEvent, EventIdentifiers, EventIdentifiers.id == AuditEvent.id)
    for salt, identifiers, stored_hash, *content in session.execute(
        query.order_by(AuditEvent.id).execution_options(yield_per=5000)
    ):
        if content[0] != length + 1:
            return VerificationResult(length, last_hash, f"event {length + 1} is missing")
        details = str(content[-1])
        identifiers_changed = salt is not None and _compute_hash(salt, identifiers) not in details
        if identifiers_changed or stored_hash != _compute_hash(last_hash, *content):
            return VerificationResult(length, last_hash, f"event {length + 1} has been changed")
        length, last_hash = length + 1, stored_hash
        if recorded_head and recorded_head[0] == length and recorded_head[1] != stored_hash:
            return VerificationResult(
                length, last_hash, f"it was rewritten at or before event {length}"
            )
    if recorded_head and recorded_head[0] > length:
        return VerificationResult(
            length, last_hash, f"it was truncated: the recorded head has {recorded_head[0]} events"
        )
    if head is None:
        return VerificationResult(length, last_hash, "the chain head is missing")
    if head.length > length:
        return VerificationResult(
            length, last_hash, f"event {length + 1} is missing, and any after it"
        )
    if (head.length, head.hash) != (length, last_hash):
        return VerificationResult(length, last_hash, "the last event does not match the chain head")
    return VerificationResult(length, last_hash)


def _compute_hash(prefix: str, *content: object) -> str:
    return hashlib.sha256(json.dumps([prefix, *content], default=repr).encode()).hexdigest()
