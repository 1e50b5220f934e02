"""Applying a received ADT message in one transaction, and answering it."""

from collections.abc import Callable

import structlog

from plugin.adt.changes import read_changes
from plugin.adt.message import (
    ErrorCondition,
    MessageError,
    Segment,
    build_acknowledgement,
    parse_header,
    parse_segments,
)
from plugin.core import metrics
from plugin.core.events import EventType, Principal, PrincipalType, set_client_address
from plugin.core.interface_settings import AdtConfig
from plugin.database.audit_chain import record_event
from plugin.database.engine import Database
from plugin.pipeline.patient_updates import apply_change

SENDER = Principal(PrincipalType.SENDER, "HL7 ADT")
"""The actor of every message. MSH-3 is not used, as a malformed message may have anything there."""

log = structlog.get_logger()


class AdtReceiver:
    """Handles messages. `on_updated` is called after a commit that concerns a study."""

    def __init__(
        self, database: Database, config: AdtConfig, on_updated: Callable[[], None] = lambda: None
    ) -> None:
        self._database = database
        self._config = config
        self._on_updated = on_updated

    def handle_message(self, content: bytes, address: str, framing_error: str = "") -> bytes:
        """Return the acknowledgement of `content`, after any change has been committed.

        With a `framing_error`, `content` is only the start of a message, which is refused.
        """
        header = None
        with set_client_address(address):
            try:
                try:
                    header = parse_header(content, self._config.character_set)
                    if framing_error:
                        raise MessageError(ErrorCondition.DATA_TYPE, framing_error)
                    self._apply_message(content, header)
                except MessageError as error:
                    self._record_refusal(error, address)
                    return build_acknowledgement(header, error)
            except Exception as error:
                # Without its text or traceback, which could quote an unknown patient.
                log.error("adt_message_failed", address=address, cause=type(error).__name__)
                metrics.adt_counter.labels("failed").inc()
                text = f"nothing was stored because of {type(error).__name__}; send it again"
                return build_acknowledgement(header, MessageError(ErrorCondition.INTERNAL, text))
        return build_acknowledgement(header)

    def _apply_message(self, content: bytes, header: Segment) -> None:
        outcomes = []
        if changes := read_changes(header, parse_segments(content, header), self._config):
            with self._database.begin_write() as session:
                for change in changes:
                    outcomes += apply_change(session, change, self._config.dicom_issuers, SENDER)
        metrics.adt_counter.labels("matched" if outcomes else "ignored").inc()
        if outcomes:
            self._on_updated()

    def _record_refusal(self, error: MessageError, address: str) -> None:
        log.warning("adt_message_refused", address=address, reason=str(error))
        with self._database.begin_write() as session:
            record_event(session, EventType.OBJECT_REFUSED, principal=SENDER, reason=str(error))
        metrics.adt_counter.labels("refused").inc()
