"""Complete listings from an archive that may truncate its responses, with or without a signal."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from itertools import count

from pydicom import Dataset

from dicom_listener.client.query_retrieve import FindFunction, QueryKeys, QueryLevel
from dicom_listener.client.query_splitting import QueryResult, split_by_prefix, split_by_time
from dicom_listener.errors import (
    InterruptedQueryError,
    PeerError,
    QueryRefusedError,
    TruncatedQueryError,
)
from dicom_listener.header import get_text
from dicom_listener.undecoded_text import list_decodings

_MODALITIES = "ModalitiesInStudy"
_ISSUER = "IssuerOfPatientID"
_SERIES_COUNT = "NumberOfStudyRelatedSeries"
_INSTANCE_COUNT = "NumberOfSeriesRelatedInstances"
# Orthanc reads these from a stored file, so that one lost file fails every query that matches it.
_UNINDEXED_KEYWORDS = frozenset((_ISSUER, "SOPClassUID"))
_OPTIONAL_KEYWORDS = _UNINDEXED_KEYWORDS | {_MODALITIES, _SERIES_COUNT, _INSTANCE_COUNT}
_UNIQUE_KEYWORDS = {
    "STUDY": ("StudyInstanceUID", "PatientID", _ISSUER, "PatientName"),
    "SERIES": ("SeriesInstanceUID",),
    "IMAGE": ("SOPInstanceUID",),
}
_PROBE_MARGINS_DAYS = (0, 7, 90, 900, 9000)
_MAX_UNPRODUCTIVE_NUMBERS = 50
# QIDO-RS needs a percent escape for these, which Orthanc does not decode. A comma separates values.
_ESCAPED_CHARACTER_PATTERN = re.compile(r"[^\w.~/:-]", re.ASCII)


class ArchiveSearch:
    """Lists studies, series and instances through `find`, and splits truncated queries."""

    def __init__(self, find: FindFunction) -> None:
        self._find = find
        self._matches_modalities = True
        self._max_row_count = 1
        """The size of the largest study-level response. A smaller one was not truncated."""
        self._signalled_row_count = 0
        """The size of the largest study-level response that came with a signal of a limit."""

    def find_studies(self, keys: QueryKeys, modalities: Collection[str] = ()) -> QueryResult:
        """Return the studies that match `keys`: at least those with one of `modalities`, if given.

        Raises QueryRefusedError if the archive refuses the query.
        """
        keys = {"StudyDate": "", _MODALITIES: ""} | keys
        if modalities and self._matches_modalities:
            if (result := self._find_by_modality(keys, modalities)) is not None:
                return result
            self._matches_modalities = False
        return self._complete_studies(keys, self._run_query("STUDY", keys))

    def find_by_accession(self, keys: QueryKeys, accession_number: str) -> QueryResult:
        """Return the studies that have `accession_number`, ignoring case.

        If an exact query finds none, repeat it with a wildcard for each special character.
        """
        accession_number = accession_number.strip()

        def find_exact_matches(pattern: str) -> QueryResult:
            result = self.find_studies(keys | {"AccessionNumber": pattern})
            result.matches = {
                key: study
                for key, study in result.matches.items()
                if accession_number.casefold()
                in map(str.casefold, list_decodings(get_text(study, "AccessionNumber")))
            }
            return result

        result = find_exact_matches(accession_number)
        # In Orthanc "?" matches one byte, and not one character.
        pattern = _ESCAPED_CHARACTER_PATTERN.sub(
            lambda match: "?" if match[0].isascii() else "*", accession_number
        )
        if not result.matches and pattern != accession_number and pattern.strip("?*"):
            with suppress(QueryRefusedError):  # not every archive supports wildcards
                return find_exact_matches(pattern)
        return result

    def find_series(self, study_uid: str, return_keys: QueryKeys) -> QueryResult:
        """Return the series of a study that the archive lists."""
        study_keys = {"StudyInstanceUID": study_uid}
        studies = self._run_query(
            "STUDY", study_keys | dict.fromkeys((_SERIES_COUNT, _MODALITIES, "StudyDate"), "")
        )
        expected_count = max(
            (_get_count(study, _SERIES_COUNT) for study in studies.matches.values()), default=0
        )
        keywords = ("SeriesInstanceUID", "Modality", "SeriesNumber", _INSTANCE_COUNT)
        keys = return_keys | study_keys | dict.fromkeys(keywords, "")
        result = self._start_listing("SERIES", keys, expected_count)
        if result.is_complete and len(result.matches) >= expected_count:
            return result
        first_count = len(result.matches) if result.is_complete else None
        modalities = {name for study in studies.matches.values() for name in _get_modalities(study)}
        for modality in sorted(modalities - {""}):
            result.matches |= self._try_query("SERIES", keys, {"Modality": modality}).matches
        self._enumerate_numbers("SERIES", keys, "SeriesNumber", result, expected_count)
        result.is_complete = 0 < expected_count <= len(result.matches)
        if not result.is_complete:
            part = split_by_time(partial(self._try_query, "SERIES", keys), "SeriesTime")
            result.matches |= part.matches
            result.is_complete = 0 < expected_count <= len(result.matches)
        if len(result.matches) == first_count and not self._may_hide_series(studies, result):
            # The count is overstated, as in an archive that still counts rejected series.
            result.is_complete, result.unlisted_count = True, expected_count - first_count
        return result

    def find_instances(
        self, study_uid: str, series: Dataset, return_keys: QueryKeys
    ) -> QueryResult:
        """Return the instances of `series`, which is a match of `find_series`."""
        keys = return_keys | {
            "StudyInstanceUID": study_uid,
            "SeriesInstanceUID": get_text(series, "SeriesInstanceUID"),
            "SOPInstanceUID": "",
        }
        expected_count = get_instance_count(series)
        result = self._start_listing("IMAGE", keys, expected_count)
        if not result.is_complete or len(result.matches) < expected_count:
            first_count = len(result.matches) if result.is_complete else None
            self._enumerate_numbers("IMAGE", keys, "InstanceNumber", result, expected_count)
            result.is_complete = 0 < expected_count <= len(result.matches)
            if len(result.matches) == first_count:
                result.unlisted_count = expected_count - first_count
        return result

    def _may_hide_series(self, studies: QueryResult, series: QueryResult) -> bool:
        """Return whether a silent limit may have truncated the narrower queries for `series`."""
        # The numbers that enumeration does not reach count as one value.
        partitions = {
            (
                get_text(match, "Modality"),
                min(_get_count(match, "SeriesNumber"), _MAX_UNPRODUCTIVE_NUMBERS),
            )
            for match in series.matches.values()
        }
        if len(partitions) > 1:
            return False
        # Assume that the archive has the same limit for studies and for series.
        probe = QueryResult(studies.matches, row_count=series.row_count)
        if self._may_be_at_limit(probe):
            self._probe_limit(probe)
        return self._may_be_at_limit(probe)

    def _find_by_modality(self, keys: QueryKeys, modalities: Collection[str]) -> QueryResult | None:
        """Return None if the archive refuses, ignores or mismatches Modalities in Study."""
        parts = {}
        for modality in modalities:
            try:
                parts[modality] = part = self._run_query("STUDY", keys | {_MODALITIES: modality})
            except QueryRefusedError:
                return None
            if any(modality not in _get_modalities(study) for study in part.matches.values()):
                return None
        # One query without the key, which may be truncated, reveals studies that the key misses.
        sample = self._sample_studies(keys)
        result = QueryResult()
        for modality, part in parts.items():
            completed = self._complete_studies(keys | {_MODALITIES: modality}, part)
            result.matches |= completed.matches
            result.is_complete &= completed.is_complete
        missed = (study for key, study in sample.matches.items() if key not in result.matches)
        if any(_get_modalities(study) & {"", *modalities} for study in missed):
            unfiltered = self._complete_studies(keys, sample)
            return QueryResult(result.matches | unfiltered.matches, unfiltered.is_complete)
        return result

    def _complete_studies(self, keys: QueryKeys, first: QueryResult) -> QueryResult:
        """Return all matches of `keys`, given `first`, the archive's response to that query."""
        if first.is_complete and self._may_be_at_limit(first):
            self._probe_limit(first)
        if first.is_complete and not self._may_be_at_limit(first):
            return first
        matches, complete_splits = dict(first.matches), []
        is_complete = False
        for split_count, split in enumerate(self._split_studies(keys, matches.values()), 1):
            matches |= split.matches
            if split.is_complete:
                complete_splits.append(split)
            # A split misses the studies with no value for its key, so a second one has to check it.
            is_complete = any(len(each.matches) == len(matches) for each in complete_splits)
            is_truncated = not first.is_complete or len(matches) > len(first.matches)
            if is_complete and (split_count > 1 or not is_truncated):
                break
        # An archive that refuses a query for its size has at least one match.
        return QueryResult(matches, is_complete and bool(matches))

    def _split_studies(self, keys: QueryKeys, known: Iterable[Dataset]) -> Iterator[QueryResult]:
        def run_subquery(subquery_keys: QueryKeys) -> QueryResult:
            part = self._run_query("STUDY", keys | subquery_keys)
            part.is_complete &= not self._may_be_at_limit(part)
            return part

        yield split_by_time(run_subquery, "StudyTime")
        for keyword in ("PatientID", "AccessionNumber"):
            if not keys.get(keyword):
                yield split_by_prefix(run_subquery, keyword, known)

    def _may_be_at_limit(self, result: QueryResult) -> bool:
        """Return whether the archive may have truncated a study-level response with no signal."""
        is_largest = result.row_count >= max(self._max_row_count, 2)
        return is_largest and self._signalled_row_count < self._max_row_count

    def _probe_limit(self, result: QueryResult) -> None:
        """Query ever wider date ranges, until a response shows that `result` is below the limit."""
        study_date = max(get_text(study, "StudyDate") for study in result.matches.values())
        with suppress(ValueError, OverflowError):  # no valid date
            day = date.fromisoformat(study_date)
            for margin in map(timedelta, _PROBE_MARGINS_DAYS):
                date_range = f"{day - margin:%Y%m%d}-{day + margin:%Y%m%d}"
                keys = dict.fromkeys(("StudyInstanceUID", "PatientID"), "")
                self._sample_studies(keys | {"StudyDate": date_range})
                if not self._may_be_at_limit(result):
                    return

    def _enumerate_numbers(
        self,
        level: QueryLevel,
        keys: QueryKeys,
        keyword: str,
        result: QueryResult,
        expected_count: int,
    ) -> None:
        """Add to `result` the matches of `keyword` = 0, 1, 2 and so on; an IS has no ranges."""
        last_productive_number = len(result.matches)
        for number in count():
            previous_count = len(result.matches)
            is_exhausted = number - last_productive_number > _MAX_UNPRODUCTIVE_NUMBERS
            if is_exhausted or 0 < expected_count <= previous_count:
                return
            result.matches |= self._try_query(level, keys, {keyword: str(number)}).matches
            if len(result.matches) > previous_count:
                last_productive_number = max(number, last_productive_number)

    def _start_listing(
        self, level: QueryLevel, keys: QueryKeys, expected_count: int
    ) -> QueryResult:
        """One damaged object can fail a query. With several matches, narrower ones may succeed."""
        if expected_count > 1:
            return self._try_query(level, keys, {})
        return self._run_query(level, keys)

    def _sample_studies(self, keys: QueryKeys) -> QueryResult:
        """Run a broad query that the search does not depend on, and that may time out."""
        try:
            return self._run_query("STUDY", keys)
        except PeerError:
            return QueryResult(is_complete=False)

    def _try_query(self, level: QueryLevel, keys: QueryKeys, extra_keys: QueryKeys) -> QueryResult:
        """Return an empty, incomplete result if the archive refuses the query."""
        try:
            return self._run_query(level, keys | extra_keys)
        except QueryRefusedError:
            return QueryResult(is_complete=False)

    def _run_query(self, level: QueryLevel, keys: QueryKeys) -> QueryResult:
        """Send one query. If it is refused, repeat it with fewer optional return keys."""
        current_keys = keys
        for keywords in (_UNINDEXED_KEYWORDS, _OPTIONAL_KEYWORDS):
            fewer_keys = {k: value for k, value in keys.items() if value or k not in keywords}
            if fewer_keys != current_keys:
                with suppress(QueryRefusedError):
                    return self._send_query(level, current_keys, keys)
                current_keys = fewer_keys
        return self._send_query(level, current_keys, keys)

    def _send_query(self, level: QueryLevel, keys: QueryKeys, all_keys: QueryKeys) -> QueryResult:
        """Query with `keys`. The issuer is part of an identity, so fetch it if `keys` omits it."""
        is_signalled = False
        try:
            matches, is_complete = self._find(level, keys), True
        except TruncatedQueryError as error:
            matches, is_complete = error.matches, False
            is_signalled = not isinstance(error, InterruptedQueryError)
        if _ISSUER in all_keys and _ISSUER not in keys:
            for match in matches:
                self._add_issuer(match)
        keywords = _UNIQUE_KEYWORDS[level]
        result = QueryResult(
            {tuple(get_text(match, keyword) for keyword in keywords): match for match in matches},
            is_complete,
            row_count=len(matches),
        )
        if level == "STUDY":
            self._max_row_count = max(self._max_row_count, result.row_count)
            if is_signalled:
                self._signalled_row_count = max(self._signalled_row_count, result.row_count)
        return result

    def _add_issuer(self, study: Dataset) -> None:
        keys = {keyword: get_text(study, keyword) for keyword in ("StudyInstanceUID", "PatientID")}
        with suppress(QueryRefusedError):
            for match in self._find("STUDY", keys | {_ISSUER: ""})[:1]:
                study.IssuerOfPatientID = get_text(match, _ISSUER)


def get_instance_count(series: Dataset) -> int:
    """Return the number of instances that the match `series` states, or 0 if it states none."""
    return _get_count(series, _INSTANCE_COUNT)


def _get_count(match: Dataset, keyword: str) -> int:
    text = get_text(match, keyword)
    return int(text) if text.isdecimal() else 0


def _get_modalities(study: Dataset) -> set[str]:
    return set(get_text(study, _MODALITIES).upper().split("\\"))
