"""The rules of patient identity, as pure functions. docs/identity.md states them for users."""

import re
from itertools import product

from dicom_listener.undecoded_text import is_undecoded, list_decodings
from plugin.core.text import normalise_date, split_words

type PatientStudyAttributes = dict[str, str]
"""Patient and study attributes, by DICOM keyword."""

IDENTITY_KEYWORDS = (
    "PatientID",
    "IssuerOfPatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "AccessionNumber",
)

_PLACEHOLDER_ID_PATTERN = re.compile(
    r"\W*(0*|1+|9+|x+|unknown|none|null|n/?a|no ?id|anon\w*|emergency|temp|test|dummy)\W*", re.I
)


def has_same_patient_id(first: PatientStudyAttributes, second: PatientStudyAttributes) -> bool:
    """Return whether the patient IDs are equal, or the names if both IDs are empty.

    Issuers are compared only if both are present.
    """
    keyword = "PatientID" if first["PatientID"] or second["PatientID"] else "PatientName"
    issuers = first["IssuerOfPatientID"], second["IssuerOfPatientID"]
    return _is_same_text(first[keyword], second[keyword]) and (
        not all(issuers) or _is_same_text(*issuers)
    )


def count_conflicting_details(first: PatientStudyAttributes, second: PatientStudyAttributes) -> int:
    """Return how many of name and birth date conflict, from 0 to 2. Empty values never do."""
    names_match = any(left <= right or right <= left for left, right in _split_names(first, second))
    dates = {_get_birth_date(first), _get_birth_date(second)} - {""}
    return (not names_match) + (len(dates) == 2)


def has_same_identity(first: PatientStudyAttributes, second: PatientStudyAttributes) -> bool:
    """Return whether the ID is the same, and neither name nor birth date is contradicted."""
    return has_same_patient_id(first, second) and not count_conflicting_details(first, second)


def has_same_real_id(first: PatientStudyAttributes, second: PatientStudyAttributes) -> bool:
    """Return whether both have the same patient ID, and it is not a placeholder or empty."""
    return has_same_patient_id(first, second) and has_real_id(first)


def has_real_id(attributes: PatientStudyAttributes) -> bool:
    """Return whether the patient ID is neither empty nor a placeholder."""
    return not _PLACEHOLDER_ID_PATTERN.fullmatch(attributes["PatientID"])


def is_correction(previous: PatientStudyAttributes, current: PatientStudyAttributes) -> bool:
    """Return whether a copy under new UIDs has the same real ID, and one detail corrected."""
    return has_same_real_id(previous, current) and count_conflicting_details(previous, current) == 1


def is_same_person(first: PatientStudyAttributes, second: PatientStudyAttributes) -> bool:
    """Return whether two different images of one study UID can be of one person.

    A real ID tolerates one mistyped detail. A placeholder ID tolerates none.
    """
    if not has_same_patient_id(first, second):
        return False
    conflict_count = count_conflicting_details(first, second)
    if conflict_count != 1 or not has_same_real_id(first, second):
        return conflict_count == 0
    # With no birth date on one side, the names are in conflict and must share a word.
    has_dates = _get_birth_date(first) and _get_birth_date(second)
    return bool(has_dates) or any(left & right for left, right in _split_names(first, second))


def find_changed_details(
    previous: PatientStudyAttributes, current: PatientStudyAttributes
) -> list[str]:
    """Return the IDENTITY_KEYWORDS whose values differ in more than their DICOM encoding."""
    return [
        keyword
        for keyword in IDENTITY_KEYWORDS
        if not _is_same_text(
            _normalise_value(keyword, previous[keyword]),
            _normalise_value(keyword, current[keyword]),
        )
    ]


def find_updated_details(
    current: PatientStudyAttributes, stated: PatientStudyAttributes
) -> PatientStudyAttributes:
    """Return those of the attributes `stated` by an ADT message that differ from `current`.

    HL7 and DICOM systems format names differently, so letter case is ignored in a name, and so are
    the component groups that the message lacks.
    """

    def split_groups(name: str) -> set[str]:
        return {group.rstrip("^ ").casefold() for group in name.split("=")} - {""}

    updated = {k: stated[k] for k in find_changed_details(current, current | stated)}
    if groups := split_groups(updated.get("PatientName", "")):
        decodings = list_decodings(current["PatientName"])
        if any(groups <= split_groups(decoding) for decoding in decodings):
            del updated["PatientName"]
    return updated


def is_contradicting(listed: PatientStudyAttributes, expected: PatientStudyAttributes) -> bool:
    """Return whether the query response `listed` differs from `expected`, ignoring empty keys."""
    present = {keyword: value for keyword, value in listed.items() if value}
    return bool(find_changed_details(expected, expected | present))


def _is_same_text(first: str, second: str) -> bool:
    """Return whether the texts are equal, in some character set if one is undecoded."""
    return first == second or not list_decodings(first).isdisjoint(list_decodings(second))


def _split_names(
    first: PatientStudyAttributes, second: PatientStudyAttributes
) -> list[tuple[set[str], set[str]]]:
    """Return the words of both names, for each character set that an undecoded one may be in."""
    names = first["PatientName"], second["PatientName"]
    if _is_same_text(*names):
        names = names[0], names[0]
    if all(map(is_undecoded, names)):  # case and accents are unknown, so the bytes must be equal
        left, right = (set(re.findall(r"[^ ^=]+", name)) for name in names)
        return [(left, right)]
    return list(product(_list_word_sets(names[0]), _list_word_sets(names[1])))


def _list_word_sets(name: str) -> list[set[str]]:
    word_sets = [set(split_words(decoding)) for decoding in list_decodings(name)]
    # A decoding without words would match every name.
    return [words for words in word_sets if words] or [set()]


def _get_birth_date(attributes: PatientStudyAttributes) -> str:
    return _normalise_value("PatientBirthDate", attributes["PatientBirthDate"]).lstrip("0")


def _normalise_value(keyword: str, value: str) -> str:
    if keyword == "PatientBirthDate":
        return normalise_date(value) or value
    return value.rstrip("^= ") if keyword == "PatientName" else value
