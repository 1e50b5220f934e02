from fnmatch import fnmatchcase

import pytest
from pydicom import Dataset

from dicom_listener.client.search import ArchiveSearch
from dicom_listener.errors import InterruptedQueryError, QueryRefusedError, TruncatedQueryError

KEYS = {"StudyDate": "20240301", "StudyInstanceUID": "", "PatientID": ""}
MODALITIES = ("ES", "OT", "XC")


def build_studies(*attribute_rows):
    """Return a study for each row of modality, time and patient ID."""
    return [
        {
            "StudyInstanceUID": f"1.{index}",
            "StudyDate": "20240301",
            **dict(zip(("ModalitiesInStudy", "StudyTime", "PatientID"), row, strict=True)),
        }
        for index, row in enumerate(attribute_rows)
    ]


def is_match(keyword, pattern, value):
    if keyword in ("StudyDate", "StudyTime") and "-" in pattern:
        start, end = pattern.split("-")
        return bool(value) and start <= value <= (end or "9")
    return fnmatchcase(value, pattern)


class LimitedArchive:
    """Returns at most 3 studies. `truncation` is "silent", "signalled" or "refused"."""

    def __init__(self, studies, truncation="silent", ignored_keywords=()):
        self.studies, self.truncation, self.ignored_keywords = studies, truncation, ignored_keywords
        self.query_count = 0

    def find_matches(self, level, keys):
        self.query_count += 1
        filters = [(k, value) for k, value in keys.items() if value]
        matches = []
        for study in self.studies:
            if all(
                keyword in self.ignored_keywords or is_match(keyword, value, study.get(keyword, ""))
                for keyword, value in filters
            ):
                matches.append(match := Dataset())
                match.update({keyword: study.get(keyword, "") for keyword in keys})
        if len(matches) > 3 and self.truncation != "silent":
            raise TruncatedQueryError("", matches[:3] if self.truncation == "signalled" else ())
        return matches[:3]


def find_uids(find):
    result = ArchiveSearch(find).find_studies(KEYS, MODALITIES)
    return {study.StudyInstanceUID for study in result.matches.values()}, result.is_complete


def get_uids(studies):
    return {study["StudyInstanceUID"] for study in studies}


@pytest.mark.parametrize("truncation", ["silent", "signalled", "refused"])
@pytest.mark.parametrize(
    "times",
    [
        ["080000", "080001.5", "120000", "235959.9", "000000"],
        ["080000"] * 5,
        ["080000", "090000", "100000", "110000", ""],
    ],
    ids=["distinct", "equal", "last is empty"],
)
def test_find_studies_completes_truncated_query(truncation, times):
    rows = [("ES", time, f"P{index}") for index, time in enumerate(times)]
    studies = build_studies(*[("CT", "07", "CT")] * 5, ("XC", "07", "X"), *rows)
    archive = LimitedArchive(studies, truncation)
    assert find_uids(archive.find_matches) == (get_uids(studies[5:]), True)


@pytest.mark.parametrize("truncation", ["silent", "signalled", "refused"])
@pytest.mark.parametrize("ignored_keywords", [(), ("StudyTime", "PatientID", "AccessionNumber")])
def test_find_studies_reports_query_that_cannot_be_split(truncation, ignored_keywords):
    studies = build_studies(*[("ES", "080000", "P")] * 5)
    archive = LimitedArchive(studies, truncation, ignored_keywords)
    _, is_complete = find_uids(archive.find_matches)
    assert (is_complete, archive.query_count < 500) == (False, True)


@pytest.mark.parametrize("behaviour", ["ignores", "refuses", "matches nothing"])
def test_find_studies_falls_back_without_modality_matching(behaviour):
    studies = build_studies(*[("ES" if n % 2 else "CT", f"1{n}0000", f"P{n}") for n in range(8)])
    archive = LimitedArchive(studies, "signalled", ["ModalitiesInStudy"])

    def find(level, keys):
        if behaviour == "refuses" and "ModalitiesInStudy" in keys:
            raise QueryRefusedError("unsupported key")
        if behaviour == "matches nothing" and keys.get("ModalitiesInStudy"):
            return []
        return archive.find_matches(level, keys)

    assert find_uids(find) == (get_uids(studies), True)


def test_find_studies_does_not_split_response_below_limit():
    studies = build_studies(*[("ES", "08", "P")] * 2, *[("CT", "08", "P")] * 5)
    archive = LimitedArchive(studies)
    assert find_uids(archive.find_matches) == (get_uids(studies[:2]), True)
    assert archive.query_count == len(MODALITIES) + 1


def test_find_studies_survives_study_that_fails_unindexed_key():
    studies = build_studies(("ES", "080000", "A"), ("ES", "090000", "B"))
    archive = LimitedArchive([study | {"IssuerOfPatientID": "H"} for study in studies])

    def find(level, keys):
        matches = archive.find_matches(level, keys)
        if "IssuerOfPatientID" in keys and any(match.PatientID == "A" for match in matches):
            raise QueryRefusedError("a file is lost")
        return matches

    result = ArchiveSearch(find).find_studies(KEYS | {"IssuerOfPatientID": ""}, MODALITIES)
    issuers = {study.PatientID: study.get("IssuerOfPatientID") for study in result.matches.values()}
    assert (issuers, result.is_complete) == ({"A": None, "B": "H"}, True)


@pytest.mark.parametrize("query_index", range(1, 8))
@pytest.mark.parametrize(
    ("error_type", "row_count"), [(InterruptedQueryError, 3), (TruncatedQueryError, 1)]
)
def test_find_studies_detects_silent_limit_after_interruption(query_index, error_type, row_count):
    studies = build_studies(*[("ES", f"1{n}0000", f"P{n}") for n in range(6)])
    archive = LimitedArchive(studies)

    def find(level, keys):
        matches = archive.find_matches(level, keys)
        if archive.query_count == query_index + 1 and matches:
            raise error_type("the association was aborted", matches[:row_count])
        return matches

    assert find_uids(find) == (get_uids(studies), True)


def test_find_studies_counts_duplicate_rows_against_limit():
    studies = build_studies(*[("ES", f"1{n}0000", f"P{n}") for n in range(9)])
    previous_day = [study | {"StudyDate": "20240229"} for study in studies[6:]]
    archive = LimitedArchive([*previous_day, studies[0], *studies[:6]])
    assert find_uids(archive.find_matches) == (get_uids(studies[:6]), True)


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [("1", (1, True, 4)), ("12", (2, True, 3)), ("12345", (5, True, 0)), ("11111", (3, False, 0))],
)
def test_find_series_distinguishes_overstated_count_from_limit(numbers, expected):
    (study,) = build_studies(("ES", "080000", "P"))
    studies = LimitedArchive([study | {"NumberOfStudyRelatedSeries": "5"}])
    series = LimitedArchive(
        [
            study | {"SeriesInstanceUID": f"2.{index}", "SeriesNumber": number, "Modality": "ES"}
            for index, number in enumerate(numbers)
        ]
    )

    def find(level, keys):
        return (studies if level == "STUDY" else series).find_matches(level, keys)

    result = ArchiveSearch(find).find_series("1.0", {})
    assert (len(result.matches), result.is_complete, result.unlisted_count) == expected


def test_find_instances_reports_excess_of_stated_count():
    series = Dataset()
    series.SeriesInstanceUID, series.NumberOfSeriesRelatedInstances = "2.0", 3
    image = {"StudyInstanceUID": "1.0", "SeriesInstanceUID": "2.0", "SOPInstanceUID": "3.0"}
    result = ArchiveSearch(LimitedArchive([image]).find_matches).find_instances("1.0", series, {})
    assert (len(result.matches), result.is_complete, result.unlisted_count) == (1, False, 2)
