"""Text whose character set is unknown, held losslessly as ASCII with octal escapes.

PS3.5 6.1.2.3 recommends that form for display. Decoding such bytes by a guess gives another name.
"""

import re
from contextlib import suppress
from functools import lru_cache

from pydicom.charset import convert_encodings, decode_bytes
from pydicom.valuerep import TEXT_VR_DELIMS

_UNDECODED_PATTERN = re.compile(r"\\(033|[23][0-7]{2})")
_ESCAPE_PATTERN = re.compile(rb"\\(033|134|[23][0-7]{2})")
# The Python codecs of PS3.3 C.12.1.1.2, and the Windows code pages that devices use undeclared.
_CODECS = (
    "utf_8",
    "gb18030",
    "big5",
    "cp932",
    "cp949",
    "euc_jp",
    "iso2022_jp_2",
    "tis_620",
    *(f"iso8859_{part}" for part in (1, 2, 3, 4, 5, 6, 7, 8, 9, 15)),
    *(f"cp{page}" for page in range(1250, 1258)),
)


def is_ascii_text(encoded: bytes) -> bool:
    """Return whether `encoded` is ASCII without ISO 2022 escape sequences."""
    return encoded.isascii() and b"\x1b" not in encoded


def escape_bytes(encoded: bytes) -> str:
    """Return `encoded` with each non-ASCII byte, ESC and backslash as an octal escape."""
    return re.sub(rb"[\x1b\\\x80-\xff]", lambda match: b"\\%03o" % match[0][0], encoded).decode()


def is_undecoded(text: str) -> bool:
    """Return whether `text` is a result of `escape_bytes` for bytes that are not ASCII text."""
    return text.isascii() and _UNDECODED_PATTERN.search(text) is not None


def restore_bytes(text: str) -> bytes:
    """Return the bytes that `escape_bytes` turned into `text`."""
    return _ESCAPE_PATTERN.sub(lambda match: bytes([int(match[1], 8)]), text.encode())


def decode_text(text: str, character_set: str = "") -> str:
    """Return `text`, decoded in the Specific Character Set (default: Latin-1) if undecoded."""
    if not is_undecoded(text):
        return text
    if not character_set:
        return restore_bytes(text).decode("latin_1")
    encodings = convert_encodings(character_set.split("\\"))
    return decode_bytes(restore_bytes(text), encodings, TEXT_VR_DELIMS)


def redecode_text(text: str, character_set: str) -> str:
    """Return `text` in `character_set`, if it is undecoded or was decoded as Latin-1."""
    with suppress(UnicodeError):
        escaped = text if is_undecoded(text) else escape_bytes(text.encode("latin_1"))
        if is_undecoded(escaped):
            return decode_text(escaped, character_set)
    return text


@lru_cache(maxsize=256)
def list_decodings(text: str) -> frozenset[str]:
    """Return `text` and, if it is undecoded, its valid decodings in common character sets."""
    decodings = {text}
    if is_undecoded(text):
        encoded = restore_bytes(text)
        for codec in _CODECS:
            with suppress(UnicodeError):
                decodings.add(encoded.decode(codec))
    return frozenset(decodings)
