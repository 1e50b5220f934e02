"""Leader election among the services that share a database.

Each service scores the images that it ingested. The leader does all other work, including that of
dead services. Two services may briefly both lead, which is safe: every step checks, in its
transaction, that its work is still pending.
"""

import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from weakref import WeakKeyDictionary

from sqlalchemy import ColumnElement, Pool, delete, or_, select
from sqlalchemy.orm import Session

from plugin.database.tables import Heartbeat, Image, get_utc_now
from plugin.runtime.polling_loop import PollingLoop
from plugin.storage.installation import Installation

_HEARTBEAT_INTERVAL_SECONDS = 3
_HEARTBEAT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class _Observation:
    """A service's heartbeat value, and when this process first read that value."""

    heartbeat_at: datetime
    monotonic_time: float
    indicates_liveness: bool

    @property
    def expired(self) -> bool:
        return time.monotonic() - self.monotonic_time > _HEARTBEAT_TIMEOUT_SECONDS


# By connection pool, so by open database, and then by service name.
_observations: WeakKeyDictionary[Pool, dict[str, _Observation]] = WeakKeyDictionary()
_observations_lock = threading.Lock()


class LeaderElection:
    """This service's heartbeat. The live service whose name sorts first is the leader."""

    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        listener = installation.settings.listener
        # Stable across restarts, so that a service need not wait for its old heartbeat to expire.
        self.name = f"{socket.gethostname()}/{listener.host}:{listener.port}"
        self._other_names: list[str] = []
        self._next_heartbeat_time = time.monotonic()
        self.loop = PollingLoop("heartbeat", self.send_heartbeat)

    @property
    def is_leader(self) -> bool:
        return all(self.name < other for other in self._other_names)

    @property
    def own_images_condition(self) -> ColumnElement[bool]:
        """The SQL condition for the images that this service scores."""
        if self.is_leader:
            return or_(Image.service.is_(None), Image.service.not_in(self._other_names))
        return Image.service == self.name

    def send_heartbeat(self) -> None:
        """If a heartbeat is due, write it, delete expired ones, and refresh the live services."""
        if time.monotonic() < self._next_heartbeat_time:
            return
        with self._installation.database.begin_write() as session:
            expired_names = [
                name
                for name, observation in _observe_heartbeats(session).items()
                if observation.expired
            ]
            self._other_names = [name for name in list_live_services(session) if name != self.name]
            _delete_heartbeats(session, [self.name, *expired_names])
            session.add(Heartbeat(service=self.name, at=get_utc_now()))
        self._next_heartbeat_time = time.monotonic() + _HEARTBEAT_INTERVAL_SECONDS

    def resign(self) -> None:
        """Delete this service's heartbeat, waiting at most 1 s for the database.

        If the database is unavailable, the other services see the heartbeat expire instead.
        """

        def delete_heartbeat() -> None:
            with suppress(Exception), self._installation.database.begin_write() as session:
                _delete_heartbeats(session, [self.name])

        thread = threading.Thread(target=delete_heartbeat, daemon=True)
        thread.start()
        thread.join(1)


def list_live_services(session: Session) -> list[str]:
    """Return the sorted names of the services whose heartbeat changed within the timeout."""
    observations = _observe_heartbeats(session).items()
    return sorted(
        name
        for name, observation in observations
        if observation.indicates_liveness and not observation.expired
    )


def _observe_heartbeats(session: Session) -> dict[str, _Observation]:
    """Read the heartbeats, and return this process's observation of each, by service name.

    Wall clocks step and differ between hosts, so a heartbeat is compared with its previous value.
    Only one without a previous value is compared with the wall clock.
    """
    rows = session.execute(select(Heartbeat.service, Heartbeat.at)).all()
    pool = session.get_bind().engine.pool
    with _observations_lock:
        previous, current = _observations.get(pool, {}), {}
        for name, heartbeat_at in rows:
            if name in previous and previous[name].heartbeat_at == heartbeat_at:
                current[name] = previous[name]
            else:
                is_recent = (
                    abs(get_utc_now() - heartbeat_at).total_seconds() <= _HEARTBEAT_TIMEOUT_SECONDS
                )
                indicates_liveness = name in previous or is_recent
                current[name] = _Observation(heartbeat_at, time.monotonic(), indicates_liveness)
        _observations[pool] = current
    return current


def _delete_heartbeats(session: Session, names: list[str]) -> None:
    session.execute(delete(Heartbeat).where(Heartbeat.service.in_(names)))
