"""Normalisation of manually entered names and dates."""

import re
import unicodedata
from datetime import date

from dicom_listener.undecoded_text import decode_text

_MAX_WORD_COUNT = 20
_MAX_WORD_LENGTH = 64


def split_words(text: str) -> list[str]:
    """Return the words of `text` in lower case and without accents.

    Undecoded bytes are read as Latin-1, so that a search finds the most common such names.
    """
    decomposed = unicodedata.normalize("NFKD", decode_text(text).casefold())
    unaccented = "".join(letter for letter in decomposed if not unicodedata.combining(letter))
    return [word[:_MAX_WORD_LENGTH] for word in re.findall(r"\w+", unaccented)[:_MAX_WORD_COUNT]]


def normalise_date(value: str) -> str:
    """Return `value` as YYYYMMDD, or "" if it is invalid or its day and month are ambiguous."""
    if match := re.fullmatch(r"(\d{4})[-./]?(\d\d)[-./]?(\d\d)", value):
        candidates = {(match[1], match[2], match[3])}
    elif match := re.fullmatch(r"(\d\d?)([-./])(\d\d?)\2(\d{4})", value):
        candidates = {(match[4], match[3], match[1])}
        if match[2] != ".":  # dotted dates are never month-first
            candidates.add((match[4], match[1], match[3]))
    else:
        return ""
    dates = set()
    for candidate in candidates:
        try:
            dates.add(date(*map(int, candidate)))
        except ValueError:
            continue
    return f"{min(dates):%Y%m%d}" if len(dates) == 1 and min(dates).year > 1800 else ""
