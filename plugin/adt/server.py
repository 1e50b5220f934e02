"""The MLLP server: access by address, TLS, framing and limits."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import structlog

from dicom_listener.addresses import is_in_networks
from plugin.adt.receiver import SENDER, AdtReceiver
from plugin.core.addresses import create_server_socket
from plugin.core.interface_settings import AdtConfig

_START_BLOCK, _END_BLOCK = b"\x0b", b"\x1c"
_STOP_TIMEOUT_SECONDS = 2
_CHUNK_BYTES = 2**16

log = structlog.get_logger()


class MllpServer:
    """Serves on a thread. The constructor binds the port, so a conflict fails at startup.

    `on_refused` is called with the sender's name, its address and the reason.
    """

    def __init__(
        self, config: AdtConfig, receiver: AdtReceiver, on_refused: Callable[[str, str, str], None]
    ) -> None:
        self._socket = create_server_socket(config.host, config.port)
        # Inherited by each connection, so that a peer which has vanished frees its slot.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.port: int = self._socket.getsockname()[1]
        self._config = config
        self._receiver = receiver
        self._on_refused = on_refused
        self._ssl_context = config.tls.create_ssl_context() if config.tls else None
        self._connection_count = 0
        self._stop_event = asyncio.Event()
        self._event_loop = asyncio.new_event_loop()
        self._event_loop.set_default_executor(ThreadPoolExecutor(4, "adt"))
        self._thread = threading.Thread(target=self._run, name="adt", daemon=True)

    def start(self) -> None:
        """Start accepting connections."""
        self._thread.start()

    def stop(self) -> None:
        """Close the port and all connections. A sender repeats what was not acknowledged."""
        self._event_loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def _run(self) -> None:
        asyncio.run(self._serve(), loop_factory=lambda: self._event_loop)

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._handle_connection, sock=self._socket)
        await self._stop_event.wait()
        server.close()
        server.abort_clients()

    async def _handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        address = writer.get_extra_info("peername")[0]
        if reason := self._find_refusal_reason(address):
            writer.transport.abort()
            return await asyncio.to_thread(self._on_refused, SENDER.name, address, reason)
        self._connection_count += 1
        try:
            if await self._negotiate_tls(writer, address):
                await self._answer_messages(reader, writer, address)
        except OSError as error:
            log.info("adt_connection_closed", address=address, cause=type(error).__name__)
        finally:
            self._connection_count -= 1
            writer.transport.abort()

    def _find_refusal_reason(self, address: str) -> str | None:
        if not is_in_networks(address, self._config.allowed_addresses):
            return "address not in allowed_addresses"
        if self._connection_count >= self._config.max_connections:
            return f"already at max_connections, {self._config.max_connections}"
        return None

    async def _negotiate_tls(self, writer: asyncio.StreamWriter, address: str) -> bool:
        """Return False if TLS is configured and its handshake fails."""
        if self._ssl_context:
            try:
                await writer.start_tls(
                    self._ssl_context, ssl_handshake_timeout=self._config.timeout_seconds
                )
            except OSError as error:
                reason = f"TLS handshake failed: {getattr(error, 'reason', type(error).__name__)}"
                await asyncio.to_thread(self._on_refused, SENDER.name, address, reason)
                return False
        return True

    async def _answer_messages(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, address: str
    ) -> None:
        writer.transport.set_write_buffer_limits(1, 0)  # so that `drain` waits for the socket
        frames = _FrameReader(reader, self._config)
        while frame := await frames.read_frame():
            content, framing_error = frame
            acknowledgement = await asyncio.to_thread(
                self._receiver.handle_message, content, address, framing_error
            )
            writer.write(_START_BLOCK + acknowledgement + _END_BLOCK + b"\r")
            await asyncio.wait_for(writer.drain(), self._config.timeout_seconds)


class _FrameReader:
    """Splits a stream into MLLP frames, and buffers no more than the size limit."""

    def __init__(self, reader: asyncio.StreamReader, config: AdtConfig) -> None:
        self._reader = reader
        self._config = config
        self._unread = b""
        self._is_finished = False

    async def read_frame(self) -> tuple[bytes, str] | None:
        """Return a frame's content and its framing error or "", or None at the end of the stream.

        Raises TimeoutError if no frame starts within `idle_seconds`.
        """
        if self._is_finished:
            return None
        async with asyncio.timeout(self._config.idle_seconds):
            while not (chunk := self._unread.lstrip(b"\r\n \0")):
                self._unread = await self._reader.read(_CHUNK_BYTES)
                if not self._unread:
                    return None
        if not chunk.startswith(_START_BLOCK):
            self._is_finished = True
            return chunk, "the message does not start with MLLP's start block, 0x0B"
        content, max_kilobytes = bytearray(), self._config.max_message_kilobytes
        try:
            async with asyncio.timeout(self._config.timeout_seconds):
                while chunk:
                    data, end_block, self._unread = chunk.partition(_END_BLOCK)
                    if len(content) - 1 <= max_kilobytes * 1024:
                        content += data
                    if end_block:
                        is_too_large = len(content) - 1 > max_kilobytes * 1024
                        error = f"the message exceeds {max_kilobytes} KiB" if is_too_large else ""
                        return bytes(content[1:]), error
                    chunk = await self._reader.read(_CHUNK_BYTES)
            error = "the message ends without MLLP's end block, 0x1C"
        except TimeoutError:
            error = f"MLLP's end block did not arrive within {self._config.timeout_seconds:g} s"
        self._is_finished = True
        return bytes(content[1:]), error
