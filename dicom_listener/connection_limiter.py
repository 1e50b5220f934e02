"""The socket timeout and the size limits that pynetdicom does not apply to a connection."""

import socket
import threading
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

import structlog
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.events import Event, EventHandlerType

from dicom_listener.pynetdicom_patches import get_socket, patch_association

MAX_PDU_BYTES = 2**20

_PROTOCOL_OVERHEAD_BYTES = 2**16  # PDU headers and the command set
_MAX_BUFFERED_OBJECTS = 2  # of the maximum size, across all associations
_MIN_TOTAL_LIMIT_BYTES = 2**28
# A-ABORT from the service provider, reason not specified (PS3.8 9.3.8).
_ABORT_PDU = bytes([7, 0, 0, 0, 0, 4, 0, 0, 2, 0])

log = structlog.get_logger()


class ConnectionLimiter:
    """Limits the size of a PDU, of an object, and of all objects in transfer on its connections.

    A connection that exceeds a limit is aborted before the excess bytes are read.
    """

    def __init__(self, timeout_seconds: float, max_object_bytes: int) -> None:
        self._timeout_seconds = timeout_seconds
        self._max_object_bytes = max_object_bytes
        self._pending_bytes: WeakKeyDictionary[Association, int] = WeakKeyDictionary()
        """The bytes that each association has received since it last sent a DIMSE message."""
        self._lock = threading.Lock()

    @property
    def event_handlers(self) -> list[EventHandlerType]:
        """The handlers to bind to a server or an association, as `evt_handlers`."""
        return [
            (evt.EVT_CONN_OPEN, self._configure_connection),
            (evt.EVT_DIMSE_SENT, self._reset_pending_bytes),
            (evt.EVT_CONN_CLOSE, self._reset_pending_bytes),
        ]

    def _configure_connection(self, event: Event) -> None:
        connection = get_socket(event.assoc)
        assert connection
        # pynetdicom's timeouts do not apply to a read that blocks inside a PDU.
        connection.settimeout(self._timeout_seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        patch_association(event.assoc, partial(self._receive_bytes, event.assoc, connection))

    def _receive_bytes(
        self, association: Association, connection: socket.socket, byte_count: int
    ) -> bytearray:
        """Return the next `byte_count` bytes, or fewer if the peer closes the connection."""
        self._enforce_limits(association, connection, byte_count)
        buffer = bytearray(byte_count)
        offset = 0
        while offset < byte_count and (size := connection.recv_into(memoryview(buffer)[offset:])):
            offset += size
            # DCMTK's next write waits for this acknowledgement, which Linux delays by 40 ms.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        del buffer[offset:]
        return buffer

    def _enforce_limits(
        self, association: Association, connection: socket.socket, byte_count: int
    ) -> None:
        """Count `byte_count` as pending. Over a limit, send A-ABORT and raise an OSError."""
        with self._lock:
            object_bytes = self._pending_bytes.get(association, 0) + byte_count
            self._pending_bytes[association] = object_bytes
            total_bytes = sum(self._pending_bytes.values())
        object_limit = self._max_object_bytes + _PROTOCOL_OVERHEAD_BYTES
        total_limit = max(_MAX_BUFFERED_OBJECTS * object_limit, _MIN_TOTAL_LIMIT_BYTES)
        for size, limit, scope in (
            (byte_count, MAX_PDU_BYTES + _PROTOCOL_OVERHEAD_BYTES, "PDU"),
            (object_bytes, object_limit, "object"),
            (total_bytes, total_limit, "all objects in transfer"),
        ):
            if size > limit:
                log.warning("transfer_refused", too_large=scope, limit_bytes=limit)
                with suppress(OSError):
                    connection.sendall(_ABORT_PDU)
                raise ConnectionAbortedError(f"{scope} over the limit of {limit} bytes")

    def _reset_pending_bytes(self, event: Event) -> None:
        with self._lock:
            self._pending_bytes.pop(event.assoc, None)
