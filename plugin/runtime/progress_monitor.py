"""Detecting a pipeline stage that has work to do and makes no progress, for /healthz."""

import time
from collections.abc import Callable, Collection

STALL_TIMEOUT_SECONDS = 30.0


class ProgressMonitor:
    """A stage is stalled if it has neither succeeded nor been idle for STALL_TIMEOUT_SECONDS.

    An item that keeps failing counts as work only until another item succeeds, which shows that
    the stage itself works.
    """

    def __init__(self, job_timeout_seconds: float, is_job_running: Callable[[], bool]) -> None:
        self._job_timeout_seconds = job_timeout_seconds
        self._is_job_running = is_job_running
        self._failing_ids: set[int] = set()
        self._ignored_ids: set[int] = set()
        self.reset()

    @property
    def stalled(self) -> bool:
        timeout_seconds = STALL_TIMEOUT_SECONDS + (
            self._job_timeout_seconds if self._is_job_running() else 0
        )
        return time.monotonic() - self._last_progress_time > timeout_seconds

    def reset(self) -> None:
        """Restart the stall timeout."""
        self._last_progress_time = time.monotonic()

    def record_success(self) -> None:
        """Restart the stall timeout, and ignore further failures of the items now failing."""
        self._ignored_ids |= self._failing_ids
        self._failing_ids = set()
        self.reset()

    def record_failure(self, item_id: int) -> None:
        """Count the item as pending work, unless its failures are ignored."""
        if item_id not in self._ignored_ids:
            self._failing_ids.add(item_id)

    def record_idle(self, is_unfinished: Callable[[Collection[int]], bool]) -> None:
        """Restart the stall timeout, unless `is_unfinished` is True for the failing items' IDs."""
        if not (self._failing_ids and is_unfinished(sorted(self._failing_ids)[-500:])):
            self._failing_ids = set()
            self.reset()
