"""A long job in its own process with a low CPU priority, which reports its progress."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, Concatenate

import structlog

from monai_bundle.core.errors import ModelError
from monai_bundle.core.progress import ProgressCallback
from plugin.core.errors import ApplicationError
from plugin.database.tables import get_utc_now
from plugin.runtime.worker_pool import get_forkserver_context, initialise_worker

EXPECTED_ERRORS = (ApplicationError, ModelError, OSError)
"""The errors whose messages are meant for the user."""

_MAX_STAGE_BYTES = 100

log = structlog.get_logger()


@dataclass(frozen=True)
class JobProgress:
    """The current stage of a job. `total` is 0 before the first stage."""

    stage: str
    completed: int
    total: int


class _SharedProgress(ctypes.Structure):
    """JobProgress in shared memory. It has no lock, which a killed process could leave held."""

    _fields_ = (
        ("stage", ctypes.c_char * _MAX_STAGE_BYTES),
        ("completed", ctypes.c_long),
        ("total", ctypes.c_long),
    )


_shared_progress: _SharedProgress
"""Set in the job's process only."""


class BackgroundJob[T]:
    """Calls `function` in a new process, with a ProgressCallback followed by `arguments`."""

    def __init__(
        self, function: Callable[Concatenate[ProgressCallback, ...], T], *arguments: Any
    ) -> None:
        self.started_at = get_utc_now()
        context = get_forkserver_context()
        self._progress = context.RawValue(_SharedProgress, b"Starting")
        self._pool = ProcessPoolExecutor(
            1, context, initializer=_initialise_process, initargs=(self._progress,)
        )
        self._future = self._pool.submit(function, _track_progress, *arguments)
        self._future.add_done_callback(self._finish_job)

    @property
    def is_running(self) -> bool:
        return not self._future.done()

    def get_progress(self) -> JobProgress:
        """Return the progress that the job last reported."""
        progress = self._progress
        stage = progress.stage.decode(errors="replace")
        return JobProgress(stage, progress.completed, progress.total)

    def get_error_message(self) -> str | None:
        """Return why the ended job failed, or None if it succeeded."""
        match error := self._future.exception():
            case None:
                return None
            case BrokenExecutor() | MemoryError():
                return "Its process ended unexpectedly. The usual cause is a lack of memory."
            case _ if isinstance(error, EXPECTED_ERRORS):
                return str(error)
        return f"It ended with {type(error).__name__}. See job_failed in the service's log."

    def get_result(self) -> T:
        """Return the result of the job, which must have succeeded."""
        return self._future.result()

    def kill_process(self) -> None:
        """Kill the job's process, if it is running."""
        self._pool.kill_workers()

    def _finish_job(self, future: Future[T]) -> None:
        self._pool.shutdown(wait=False)
        if (error := future.exception()) and not isinstance(error, EXPECTED_ERRORS):
            log.error("job_failed", exc_info=error)


def _initialise_process(progress: _SharedProgress) -> None:
    global _shared_progress
    _shared_progress = progress
    initialise_worker()
    os.nice(5)  # in addition to the niceness that initialise_worker sets


def _track_progress[T](items: Sequence[T], description: str, /) -> Iterator[T]:
    progress = _shared_progress
    progress.stage = description.encode()[:_MAX_STAGE_BYTES]
    progress.completed, progress.total = 0, len(items)
    for item in items:
        yield item
        progress.completed += 1
