"""Matching a user's full name with an endoscopist's name as a device recorded it."""

import re
from itertools import product

from dicom_listener.undecoded_text import decode_text
from plugin.core.spellings import list_query_spellings

_TITLES = frozenset({"dr", "doctor", "prof", "professor", "med", "md", "phd", "mr", "mrs", "ms"})


def is_same_endoscopist(full_name: str, recorded_name: str) -> bool:
    """Return whether the family names are equal and no given name differs.

    Titles, case and accents are ignored. A given name may be an initial, or missing.
    """
    return any(
        _is_same_name(*pair)
        for pair in product(_list_readings(full_name), _list_readings(recorded_name))
    )


def _is_same_name(first: tuple[str, str], second: tuple[str, str]) -> bool:
    (first_family, first_given), (second_family, second_given) = first, second
    shorter, longer = sorted((first_given, second_given), key=len)
    is_abbreviated = len(shorter) <= 1 and longer.startswith(shorter)
    return first_family == second_family and (shorter == longer or is_abbreviated)


def _list_readings(name: str) -> set[tuple[str, str]]:
    """Return the pairs of family name and first given name that `name` may stand for."""
    readings: set[tuple[str, str]] = set()
    for component_group in decode_text(name).split("="):
        family_text, given_text, *_ = (*re.split(r"[\^,]", component_group), "")
        for family, given in product(_list_words(family_text), _list_words(given_text)):
            if given:
                readings.add(("".join(family), given[0]))
                continue
            # Without a separator, the given names may precede or follow the family name.
            readings.add(("".join(family), ""))
            for index in range(1, len(family)):
                readings.add(("".join(family[index:]), family[0]))
                readings.add(("".join(family[:index]), family[index]))
    return {(family, given) for family, given in readings if not re.fullmatch("[a-z]?", family)}


def _list_words(text: str) -> list[list[str]]:
    """Return the words of each spelling of `text`, without titles."""
    spellings = list_query_spellings(text) or {()}
    return [[word for word in words if word not in _TITLES] for words in spellings]
