"""Logging and auditing the presentation contexts that the listener has refused."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence

import structlog

from dicom_listener.negotiation import RefusedContext
from plugin.core.events import EventType, Principal, PrincipalType
from plugin.database.audit_chain import record_event
from plugin.database.engine import Database

MAX_DAILY_EVENTS_PER_CALLER = 50

_REPEAT_INTERVAL_SECONDS = 86400
_MAX_DESCRIBED_CONTEXTS = 3
_MAX_INTENDED_CLASSES = 20

log = structlog.get_logger()


class RefusedContextRecorder:
    """Logs every refusal, and audits each context once a day for each caller. Thread-safe.

    Many senders propose every class that they know, on each association. Over
    _MAX_INTENDED_CLASSES unsupported classes are only logged, so that they hide no real refusal.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._recent_events: dict[str, list[tuple[float, set[RefusedContext]]]] = defaultdict(list)
        """By calling AE title: the monotonic time and the contexts of each audit event."""

    def record_refusal(
        self, calling_ae_title: str, address: str, contexts: Sequence[RefusedContext]
    ) -> None:
        """Log `contexts`, and audit those that are new for `calling_ae_title`."""
        description = describe_contexts(contexts)
        log.warning(
            "contexts_refused", caller=calling_ae_title, address=address, contexts=description
        )
        if sum(not context.syntax_uids for context in contexts) > _MAX_INTENDED_CLASSES:
            contexts = [context for context in contexts if context.syntax_uids]
        with self._lock:
            now, events = time.monotonic(), self._recent_events[calling_ae_title]
            events[:] = [event for event in events if now - event[0] < _REPEAT_INTERVAL_SECONDS]
            audited_contexts = {context for _, audited in events for context in audited}
            new_contexts = [context for context in contexts if context not in audited_contexts]
            if not new_contexts or len(events) >= MAX_DAILY_EVENTS_PER_CALLER:
                return
            with self._database.begin_write() as session:
                record_event(
                    session,
                    EventType.CONTEXTS_REFUSED,
                    principal=Principal(PrincipalType.SENDER, calling_ae_title),
                    address=address,
                    contexts=new_contexts,
                )
            events.append((now, set(new_contexts)))


def describe_contexts(contexts: Sequence[RefusedContext]) -> str:
    """Return the first contexts by name, and the number of the others."""
    description = "; ".join(map(str, contexts[:_MAX_DESCRIBED_CONTEXTS]))
    omitted_count = len(contexts) - _MAX_DESCRIBED_CONTEXTS
    return f"{description}; and {omitted_count} more" if omitted_count > 0 else description
