"""Logging to standard error, as text in a terminal and JSON elsewhere, with no patient data."""

import logging
import os
import sys
import traceback
import warnings
from contextlib import suppress

import structlog
from pynetdicom import _config
from sqlalchemy.exc import OperationalError
from structlog.typing import EventDict

from monai_bundle.core.errors import BundleError


def configure_logging(level: int = logging.INFO) -> None:
    """Configure structlog at `level`, and forward the errors of libraries to it."""
    silence_libraries()
    renderer = (
        structlog.dev.ConsoleRenderer()
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            _redact_exception,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _StderrLogger(),
    )
    logging.captureWarnings(True)
    for name in ("uvicorn", "distributed", "asyncio", "tornado", "sqlalchemy", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_LibraryErrorHandler(logging.ERROR)], False


def silence_libraries() -> None:
    """Disable library logs and warnings that quote values, such as names or birth dates."""
    warnings.filterwarnings("ignore", module="pydicom|highdicom")
    for name in ("pydicom", "pynetdicom", "highdicom", "python_multipart"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    _config.LOG_HANDLER_LEVEL = "none"


class _StderrLogger:
    """A structlog logger that writes unbuffered lines, and ignores write errors."""

    def info(self, line: str) -> None:
        with suppress(OSError):  # the log may be on the disk that is full
            os.write(2, f"{line}\n".encode())

    debug = warning = error = exception = info


class _LibraryErrorHandler(logging.Handler):
    """Forwards a library's log record to structlog, without the message's arguments."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().error(
            "library_error", library=record.name, text=str(record.msg), exc_info=record.exc_info
        )


def _redact_exception(_: object, __: str, event: EventDict) -> EventDict:
    """Return `event` with `exc_info` replaced by the exception's type and stack locations.

    The message is kept only for exception types that cannot contain patient data.
    """
    exc_info = event.pop("exc_info", None)
    error = exc_info[1] if isinstance(exc_info, tuple) else sys.exception() if exc_info else None
    if error:
        event["error"] = type(error).__name__
        if isinstance(error, OperationalError):
            event["cause"] = str(error.orig).partition("\n")[0]
        elif isinstance(error, OSError | BundleError | ImportError):
            event["cause"] = str(error)
        frames = traceback.extract_tb(error.__traceback__)
        event["where"] = [f"{frame.filename}:{frame.lineno}" for frame in frames]
    return event
