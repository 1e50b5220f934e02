"""Sending HL7 v2 messages over MLLP."""

import re
import socket
import time

from dicom_listener.client.store import StoreResponse
from plugin.core.settings import DestinationConfig
from plugin.records.hl7_message import encode_oru, get_control_id
from plugin.records.message import RecordMessage
from plugin.records.sockets import open_socket

_START_BLOCK, _END_BLOCK = b"\x0b", b"\x1c\r"
_MAX_RESPONSE_BYTES = 2**20


class MllpClient:
    """Uses one connection for each message, so that a late acknowledgement is never misread."""

    def __init__(self, destination: DestinationConfig) -> None:
        self._destination = destination
        self._socket: socket.socket | None = None

    def ensure_connection(self) -> None:
        """Connect if needed, or raise PeerError."""
        self._socket = self._socket or open_socket(self._destination)

    def send_message(self, message: RecordMessage) -> StoreResponse:
        """Send `message` on the open connection, and return what its acknowledgement states."""
        assert self._socket
        try:
            self._socket.sendall(_START_BLOCK + encode_oru(message, self._destination) + _END_BLOCK)
            response = _read_frame(self._socket, self._destination.timeout_seconds)
        except OSError as error:
            return StoreResponse(False, f"no acknowledgement: {error}", conclusive=False)
        finally:
            self.close()
        return parse_acknowledgement(response, get_control_id(message))

    def close(self) -> None:
        """Release the connection, if one is open."""
        if self._socket:
            self._socket.close()
            self._socket = None


def parse_acknowledgement(response: bytes, control_id: str) -> StoreResponse:
    """Return whether `response` is an AA or CA for `control_id`.

    The description has codes only: free text may name the patient, and is logged.
    """
    text = response.decode("latin_1").lstrip()
    separator = text[3:4] if text.startswith("MSH") else ""
    lines = re.split(r"[\r\n]+", text) if separator else []
    segments = {line[:3]: line.split(separator) + [""] * 3 for line in reversed(lines)}
    if "MSA" not in segments:
        return StoreResponse(False, "the response is not an HL7 acknowledgement", conclusive=False)
    code, acknowledged_id = (field.strip() for field in segments["MSA"][1:3])
    if acknowledged_id != control_id:
        return StoreResponse(False, "MSA-2 is not the message's control ID", conclusive=False)
    if code in ("AA", "CA"):
        return StoreResponse(True, f"acknowledged with {code}")
    if code not in ("AE", "AR", "CE", "CR"):
        return StoreResponse(False, "MSA-1 is not an acknowledgement code", conclusive=False)
    description = f"refused with {code}"
    if error_fields := segments.get("ERR"):
        if error_code := re.match(r"\d{1,3}\b", error_fields[3]):
            description += f", error {error_code[0]}"
        if location := re.match(r"(MSH|PID|OBR|OBX)\W\d*\W(\d{1,2})\b", error_fields[2]):
            description += f", in {location[1]}-{location[2]}"
    return StoreResponse(False, description)


def _read_frame(connection: socket.socket, timeout_seconds: float) -> bytes:
    """Return the content of the next MLLP frame, or raise OSError."""
    deadline = time.monotonic() + timeout_seconds
    received = bytearray()
    while (end_index := received.find(_END_BLOCK)) < 0:
        if len(received) > _MAX_RESPONSE_BYTES:
            raise ConnectionError(f"the response exceeds {_MAX_RESPONSE_BYTES} bytes")
        if (remaining_seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        connection.settimeout(remaining_seconds)
        if not (chunk := connection.recv(2**16)):
            raise ConnectionError("the connection was closed")
        received += chunk
    return bytes(received[:end_index].rpartition(_START_BLOCK)[2])
