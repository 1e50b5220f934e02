"""Every use of pynetdicom's private attributes, and every internal that Antrum replaces.

Importing this module raises IncompatiblePynetdicomError if one of them is missing. A later check
would go unnoticed, because pynetdicom catches the exceptions of connection event handlers.

Each patch names the test in tests/dicom_listener that fails without it, or the cost that it saves.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from socketserver import BaseServer
from typing import Any, cast
from weakref import WeakKeyDictionary

import pynetdicom
from pynetdicom.association import Association
from pynetdicom.dul import DULServiceProvider
from pynetdicom.presentation import PresentationContext
from pynetdicom.transport import AssociationServer, AssociationSocket, ThreadedAssociationServer

from dicom_listener.errors import IncompatiblePynetdicomError

REQUIRED_ATTRIBUTES: tuple[tuple[type, str], ...] = (
    (Association, "_is_paused"),
    (Association, "_reactor_checkpoint"),
    (Association, "dul"),
    (DULServiceProvider, "_is_transport_event"),
    (DULServiceProvider, "socket"),
    (AssociationSocket, "recv"),
    (AssociationSocket, "socket"),
    (AssociationServer, "contexts"),
    (AssociationServer, "get_request"),
    (AssociationServer, "shutdown"),
    (ThreadedAssociationServer, "process_request_thread"),  # calls finish_request
)

_MAX_HANDSHAKE_SECONDS = 10
_MAX_PENDING_CONNECTIONS = 256

_polling_locks: WeakKeyDictionary[Association, threading.Lock] = WeakKeyDictionary()


def _verify_required_attributes() -> None:
    # __static_attributes__ lists the instance attributes that a class's methods assign.
    missing_names = [
        f"{owner.__name__}.{name}"
        for owner, name in REQUIRED_ATTRIBUTES
        if name not in vars(owner) and name not in vars(owner)["__static_attributes__"]
    ]
    if missing_names:
        raise IncompatiblePynetdicomError(
            f"pynetdicom {pynetdicom.__version__} has no {', '.join(missing_names)}, which "
            f"{__name__} requires. Install the pynetdicom version that antrum declares."
        )


_verify_required_attributes()


def get_socket(association: Association) -> socket.socket | None:
    """Return the association's TCP or TLS socket, or None if it is closed.

    Required by test_server_frees_association_of_sender_stalled_inside_pdu and by
    test_stop_server_closes_open_associations.
    """
    transport = association.dul.socket
    return transport.socket if transport else None


def patch_association(association: Association, receive_bytes: Callable[[int], bytearray]) -> None:
    """Apply the patches for one association. Call it from an EVT_CONN_OPEN handler.

    `receive_bytes(byte_count)` replaces AssociationSocket.recv. pynetdicom requests the body of a
    PDU in one call, so the replacement can reject its length before reading it. Required by
    test_server_aborts_oversized_pdu_before_reading_it and by
    test_server_limits_size_of_each_object_separately.
    """
    provider: Any = association.dul
    provider.socket.recv = receive_bytes
    _make_polling_pausable(association)
    association._reactor_checkpoint = _ReactorCheckpoint(association)


def pause_polling(association: Association) -> AbstractContextManager[object]:
    """Return a context manager that suspends the polling of a patched association's socket.

    pynetdicom polls every millisecond, also while a C-STORE handler runs and the peer only waits.
    Suspending it measurably reduces the CPU time for each image when senders are concurrent.
    """
    return _polling_locks[association]


def _make_polling_pausable(association: Association) -> None:
    provider: Any = association.dul
    poll_socket = provider._is_transport_event
    lock = _polling_locks[association] = threading.Lock()

    def poll_unless_paused() -> bool:
        with lock:
            return bool(poll_socket())

    provider._is_transport_event = poll_unless_paused


class _ReactorCheckpoint(threading.Event):
    """The event that blocks an association's reactor thread during a request, without its race.

    After the reactor wakes, `_is_paused` stays True briefly. A request that starts in that interval
    assumes that the reactor is blocked, and the reactor consumes and discards its first response.
    So `wait` clears `_is_paused` first, and then checks the event again.

    Required by test_association_loses_no_response_when_reactor_wakes_late.
    """

    def __init__(self, association: Association) -> None:
        super().__init__()
        self._association = association
        self.set()

    def wait(self, timeout: float | None = None) -> bool:
        while super().wait(timeout):
            self._association._is_paused = False
            if self.is_set():
                return True
            self._association._is_paused = True
        return False


class _SharedContextList(list[PresentationContext]):
    """Presentation contexts that `deepcopy` copies shallowly.

    pynetdicom deep-copies the server's contexts for each association, but never modifies them. The
    shallow copy measurably reduces the server's CPU time for each association.
    """

    def __deepcopy__(self, memo: object) -> list[PresentationContext]:
        return list(self)


class PatchedAssociationServer(ThreadedAssociationServer):
    """Waits for a client's first byte, and performs the TLS handshake, in the connection's thread.

    pynetdicom performs the handshake in the accepting thread, where an idle client blocks all
    others. It also counts idle connections, such as port scans and health probes, as associations.

    Required by test_tls_server_accepts_only_trusted_certificate_despite_idle_client and by
    test_server_does_not_count_idle_connection_as_association.
    """

    request_queue_size = 128
    daemon_threads = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pending_connections = threading.BoundedSemaphore(_MAX_PENDING_CONNECTIONS)
        self.contexts = _SharedContextList(self.contexts)

    def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
        """Return the next connection and its address, without a TLS handshake."""
        return cast(socket.socket, self.socket).accept()

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Start an association once the client has sent data, or else close the connection."""
        is_ready = False
        if self._pending_connections.acquire(blocking=False):
            with suppress(OSError):
                request.settimeout(min(self.ae.acse_timeout or 0, _MAX_HANDSHAKE_SECONDS))
                if request.recv(1, socket.MSG_PEEK):
                    if self.ssl_context:
                        request = self.ssl_context.wrap_socket(request, server_side=True)
                    is_ready = True
            self._pending_connections.release()
        if is_ready:
            super().finish_request(request, client_address)
        else:
            request.close()

    def shutdown(self) -> None:
        """Stop accepting connections, and close the listening socket.

        The inherited method raises ValueError for a server that AE.start_server did not create, and
        AE.start_server takes no server class. Required by every test that stops a server.
        """
        BaseServer.shutdown(self)
        self.server_close()
