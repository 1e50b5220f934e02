"""Decoding and splitting an HL7 v2 message, and building its acknowledgement."""

import re
import secrets
from dataclasses import dataclass
from datetime import datetime
from enum import Enum

from plugin.core.errors import ApplicationError
from plugin.core.interface_settings import HL7_CODECS

_MAX_HEADER_BYTES = 4096
_HEADER_PATTERN = re.compile(rb"MSH([!-/:-@\[-`{-~]{5})#?")
_UTF8_BOM = b"\xef\xbb\xbf"


class ErrorCondition(Enum):
    """The code and text of HL7 table 0357, and the acknowledgement code for MSA-1."""

    SEGMENT_SEQUENCE = "100", "Segment sequence error", "AE"
    REQUIRED_FIELD = "101", "Required field missing", "AE"
    DATA_TYPE = "102", "Data type error", "AE"
    TABLE_VALUE = "103", "Table value not found", "AE"
    MESSAGE_TYPE = "200", "Unsupported message type", "AR"
    EVENT_CODE = "201", "Unsupported event code", "AR"
    PROCESSING_ID = "202", "Unsupported processing id", "AR"
    VERSION = "203", "Unsupported version id", "AR"
    INTERNAL = "207", "Application internal error", "AR"


class MessageError(ApplicationError):
    """A message is refused. The text names a field, and never quotes the message."""

    def __init__(self, condition: ErrorCondition, text: str) -> None:
        super().__init__(text)
        self.condition = condition


@dataclass(frozen=True)
class Segment:
    """One segment. Fields, components and subcomponents are numbered from 1, as in the standard."""

    fields: list[str]
    delimiters: str
    """The field, component, repetition, escape and subcomponent characters."""
    codec: str

    @property
    def name(self) -> str:
        return self.fields[0]

    def get_field(self, number: int) -> str:
        """Return the field with its delimiters and escape sequences, or "" if it is absent."""
        return self.fields[number] if number < len(self.fields) else ""

    def list_repetitions(self, number: int) -> list[str]:
        """Return the field's non-empty repetitions, for `get_component`."""
        return [*filter(None, self.get_field(number).split(self.delimiters[2]))]

    def get_component(self, repetition: str, component: int, subcomponent: int = 1) -> str:
        """Return a part of `repetition` without escape sequences, or "" if it is absent."""
        text = repetition
        for delimiter, number in (
            (self.delimiters[1], component),
            (self.delimiters[4], subcomponent),
        ):
            text = "".join(text.split(delimiter, number)[number - 1 : number])
        escape = re.escape(self.delimiters[3])
        return re.sub(f"{escape}([^{escape}]*)({escape}?)", self._decode_escape, text).strip()

    def get_value(self, number: int, component: int = 1) -> str:
        """Return a component of the field's first repetition."""
        return self.get_component(next(iter(self.list_repetitions(number)), ""), component)

    def _decode_escape(self, match: re.Match[str]) -> str:
        sequence, is_terminated = match[1], bool(match[2])
        characters = dict(zip("FSRET", self.delimiters, strict=True)) | {"H": "", "N": ""}
        try:
            if is_terminated and sequence.startswith("X"):
                return bytes.fromhex(sequence[1:]).decode(self.codec)
            return characters[sequence if is_terminated else ""]
        except KeyError, ValueError:
            raise MessageError(
                ErrorCondition.DATA_TYPE, f"{self.name} has an invalid escape sequence"
            ) from None


def parse_header(content: bytes, default_character_set: str) -> Segment:
    """Return the MSH segment, decoded as MSH-18 states, or as Latin-1 if that is not supported."""
    line = re.split(rb"[\r\n]", _strip_prefix(content)[:_MAX_HEADER_BYTES], maxsplit=1)[0]
    match = _HEADER_PATTERN.match(line)
    if match is None or len(set(match[1])) != 5:
        raise MessageError(
            ErrorCondition.SEGMENT_SEQUENCE,
            "the message does not start with MSH and five distinct delimiters",
        )
    delimiters = match[1].decode()
    # In some character sets a character may contain a delimiter's byte, which would shift MSH-18.
    codecs = dict.fromkeys([*HL7_CODECS.values()])
    headers = [_split_segment(line.decode(c, "replace"), delimiters, c) for c in codecs]
    for fallback in ("", default_character_set):
        for header in headers:
            if HL7_CODECS.get(_get_character_set(header) or fallback) == header.codec:
                return header
    return _split_segment(line.decode("latin-1"), delimiters, "latin-1")


def parse_segments(content: bytes, header: Segment) -> list[Segment]:
    """Return the segments after `header`. They may end in CR, LF or both."""
    if header.codec not in HL7_CODECS.values():
        raise MessageError(ErrorCondition.TABLE_VALUE, "MSH-18 names an unsupported character set")
    try:
        text = _strip_prefix(content).decode(header.codec)
    except UnicodeDecodeError as error:
        raise MessageError(
            ErrorCondition.DATA_TYPE,
            f"byte {error.start} is not valid {header.codec}; state the character set in MSH-18",
        ) from None
    lines = [*filter(str.strip, re.split(r"[\r\n]+", text))][1:]
    segments = [_split_segment(line, header.delimiters, header.codec) for line in lines]
    for number, segment in enumerate(segments, 2):
        if segment.name == "MSH" or not re.fullmatch(r"[A-Z][A-Z0-9]{2}", segment.name):
            raise MessageError(
                ErrorCondition.SEGMENT_SEQUENCE,
                f"segment {number} has an invalid name, or starts a second message",
            )
    return segments


def build_acknowledgement(header: Segment | None, error: MessageError | None = None) -> bytes:
    """Return an original-mode ACK in the delimiters and the character set of `header`."""
    header = header or _split_segment(r"MSH|^~\&", r"|^~\&", "ascii")
    delimiters = header.delimiters
    field, component, escape = delimiters[0], delimiters[1], delimiters[3]
    get_field = header.get_field
    trigger = "".join(get_field(9).split(component)[1:2])
    segments = [
        [
            "MSH",
            delimiters[1:],
            get_field(5) or "ANTRUM",
            *map(get_field, (6, 3, 4)),
            f"{datetime.now().astimezone():%Y%m%d%H%M%S%z}",
            "",
            component.join(("ACK", trigger, "ACK")),
            secrets.token_hex(10),
            get_field(11) or "P",
            get_field(12) or "2.5.1",
            *[""] * 5,
            get_field(18),
        ],
        ["MSA", "AA", get_field(10)],
    ]
    if error:
        code, description, acknowledgement_code = error.condition.value
        escapes = {
            ord(delimiter): f"{escape}{letter}{escape}"
            for delimiter, letter in zip(delimiters, "FSRET", strict=True)
        }
        text = str(error).translate(escapes)
        segments[1] = ["MSA", acknowledgement_code, get_field(10), text]
        error_code = component.join((code, description, "HL70357"))
        segments.append(["ERR", "", "", error_code, "E", "", "", "", text])
    lines = (field.join(fields).rstrip(field) + "\r" for fields in segments)
    return "".join(lines).encode(header.codec, "replace")


def _strip_prefix(content: bytes) -> bytes:
    return content.removeprefix(_UTF8_BOM).lstrip()


def _split_segment(line: str, delimiters: str, codec: str) -> Segment:
    fields = line.split(delimiters[0])
    if fields[0] == "MSH":  # MSH-1 is the field separator itself
        fields.insert(1, delimiters[0])
    return Segment(fields, delimiters, codec)


def _get_character_set(header: Segment) -> str:
    """The last repetition of MSH-18, because one for ISO 2022 follows the default repertoire."""
    return "".join(header.list_repetitions(18)[-1:]).strip().upper()
