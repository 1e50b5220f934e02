"""A background thread that polls for work."""

import threading
from collections.abc import Callable

import structlog
from sqlalchemy.exc import OperationalError

from plugin.core import metrics
from plugin.runtime.backoff import Backoff
from plugin.runtime.progress_monitor import ProgressMonitor

_POLL_INTERVAL_SECONDS = 1.0  # finds work that another process has queued in the database
_ERROR_BACKOFF = Backoff(initial_seconds=0.5, max_seconds=10)

DATABASE_ERRORS = (OperationalError, TimeoutError)
"""Errors that mean the database is unavailable, and do not count against a work item."""

log = structlog.get_logger()


class PollingLoop:
    """Calls `step` repeatedly on a daemon thread, with backoff after an exception.

    `step` returns the seconds until it has more work, or None if it knows of none. It is called
    again after that delay or the poll interval, whichever is shorter.
    """

    def __init__(
        self, name: str, step: Callable[[], float | None], monitor: ProgressMonitor | None = None
    ) -> None:
        self.name = name
        self._failure_counter = metrics.failure_counter.labels(name)
        self._monitor = monitor
        self._step = step
        self._run_condition: Callable[[], bool] = lambda: True
        self._wake_event = threading.Event()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and not (self._monitor and self._monitor.stalled)

    @property
    def stopping(self) -> bool:
        """Whether `stop` was called. The workers are then killed, which fails any running job."""
        return self._stop_event.is_set()

    def set_run_condition(self, condition: Callable[[], bool]) -> None:
        """Skip the step whenever `condition` returns False."""
        self._run_condition = condition

    def start(self) -> None:
        """Start the thread."""
        self._thread.start()

    def wake(self) -> None:
        """Run the next step without waiting for its delay."""
        self._wake_event.set()

    def stop(self) -> None:
        """Make the thread exit after the current step, without waiting for it."""
        self._stop_event.set()
        self._wake_event.set()

    def join(self, timeout_seconds: float) -> None:
        """Wait at most `timeout_seconds` for the thread to exit."""
        self._thread.join(max(timeout_seconds, 0))

    def _reset_monitor(self) -> None:
        if self._monitor:
            self._monitor.reset()

    def _run(self) -> None:
        failure_count = 0
        while not self.stopping:
            self._wake_event.clear()
            try:
                if self._run_condition():
                    delay_seconds = self._step()
                else:
                    delay_seconds = None
                    self._reset_monitor()
            except Exception as error:  # such as a full disk; the work stays queued in the database
                if isinstance(error, DATABASE_ERRORS):  # /readyz reports that
                    self._reset_monitor()
                failure_count += 1
                if not self.stopping:
                    self._failure_counter.inc()
                    log.exception("step_failed", step=self.name)
                self._stop_event.wait(_ERROR_BACKOFF.get_delay(failure_count).total_seconds())
            else:
                failure_count = 0
                if delay_seconds is None or delay_seconds > _POLL_INTERVAL_SECONDS:
                    delay_seconds = _POLL_INTERVAL_SECONDS
                self._wake_event.wait(delay_seconds)
