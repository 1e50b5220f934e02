"""The spellings of a name or an identifier that a user may type to find it."""

import re
import unicodedata

from anyascii import anyascii

from dicom_listener.undecoded_text import decode_text
from plugin.core.text import split_words

_MAX_TERM_LENGTH = 64
_FIRST_NON_LATIN_LETTER = "\N{GREEK CAPITAL LETTER HETA}"
# The conventional replacements in German, the Nordic languages and Serbo-Croatian.
_DIGRAPHS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa", "đ": "dj"})


def list_spellings(text: str) -> set[tuple[str, ...]]:
    """Return the words of `text` without accents, in ASCII, and in ASCII with digraphs."""
    lower_case = unicodedata.normalize("NFC", decode_text(text).casefold())
    variants = (lower_case, anyascii(lower_case), anyascii(lower_case.translate(_DIGRAPHS)))
    return {tuple(split_words(variant)) for variant in variants} - {()}


def list_query_spellings(text: str) -> set[tuple[str, ...]]:
    """Return the spellings to search for, which `text` in a non-Latin script has only one of.

    Many names of such a script share one transliteration, so that would find other patients.
    """
    words = tuple(split_words(text))
    is_latin = all(max(word) < _FIRST_NON_LATIN_LETTER for word in words)
    return list_spellings(text) if is_latin else {words}


def join_words(words: tuple[str, ...]) -> str:
    """Return `words` as one search term, such as "obrien" for ("o", "brien")."""
    return "".join(words)[:_MAX_TERM_LENGTH]


def build_search_terms(attributes: dict[str, str]) -> set[str]:
    """Return the terms for the patient's name and ID and the accession number in `attributes`."""
    identifiers = [attributes["PatientID"], attributes["AccessionNumber"]]
    name_components = re.split(r"[\^=]", decode_text(attributes["PatientName"]))
    terms: set[str] = set()
    for value in (*identifiers, *name_components):
        for words in list_spellings(value):
            terms.update(words, (join_words(words[index:]) for index in range(len(words))))
    for identifier in identifiers:  # its numbers, without a prefix or leading zeros
        words = tuple(split_words(identifier))
        terms.update(re.findall(r"[1-9][0-9]*", " ".join((*words, join_words(words)))))
    return terms
