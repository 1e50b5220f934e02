"""Partitions of a query into narrower queries, for an archive that truncates its responses."""

import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pydicom import Dataset

from dicom_listener.client.query_retrieve import QueryKeys
from dicom_listener.errors import QueryRefusedError
from dicom_listener.header import get_text

_SECONDS_PER_DAY = 86400
_PREFIX_CHARACTERS = frozenset(string.digits + string.ascii_letters + "-_.")
_RESERVED_CHARACTERS = frozenset("*?\\,")  # wildcards, and the separators of a list of values
_MAX_VALUE_LENGTH = 64
_MAX_QUERY_COUNT = 5000
# An archive that ignores the key truncates every part, and reaches this limit in a few queries.
_MAX_TRUNCATED_PARTS = 10


@dataclass
class QueryResult:
    """The matches of a query by their unique key, and whether they are all of its matches."""

    matches: dict[tuple[str, ...], Dataset] = field(default_factory=dict)
    is_complete: bool = True
    row_count: int = 0
    """The number of rows in the response to a single query, including duplicates."""
    unlisted_count: int = 0
    """The excess of a count attribute over a list that no signal or narrower query contradicts."""


type SubqueryFunction = Callable[[QueryKeys], QueryResult]
"""Runs the original query with additional matching keys."""
type _SplitFunction = Callable[[str, Iterable[Dataset]], list[str]]
"""Returns the values that partition a matching value, given some of its matches."""


def split_by_time(run_subquery: SubqueryFunction, keyword: str) -> QueryResult:
    """Bisect the range of the TM attribute `keyword` until no part is truncated."""
    return _split_recursively(
        run_subquery, keyword, _bisect_time_range("-", ()), _bisect_time_range
    )


def split_by_prefix(
    run_subquery: SubqueryFunction, keyword: str, known_matches: Iterable[Dataset]
) -> QueryResult:
    """Extend wildcard prefixes of the attribute `keyword` until no part is truncated."""
    known_matches = list(known_matches)

    def extend_prefix(pattern: str, matches: Iterable[Dataset]) -> list[str]:
        prefix = pattern.removesuffix("*")
        if prefix == pattern or len(prefix) >= _MAX_VALUE_LENGTH - 1:
            return []
        values = (get_text(match, keyword) for match in (*known_matches, *matches))
        characters = _PREFIX_CHARACTERS.union(*values) - _RESERVED_CHARACTERS
        patterns = [f"{prefix}{character}*" for character in sorted(characters)]
        return [prefix, *patterns] if prefix.strip() else patterns

    return _split_recursively(run_subquery, keyword, extend_prefix("*", ()), extend_prefix)


def _split_recursively(
    run_subquery: SubqueryFunction, keyword: str, values: list[str], split_value: _SplitFunction
) -> QueryResult:
    result, stack = QueryResult(), values[::-1]
    truncated_count = 0
    for _ in range(_MAX_QUERY_COUNT):
        if not stack or truncated_count >= _MAX_TRUNCATED_PARTS:
            break
        value = stack.pop()
        try:
            part = run_subquery({keyword: value})
        except QueryRefusedError:
            truncated_count += 1
            continue
        result.matches |= part.matches
        if not part.is_complete:
            narrower_values = split_value(value, part.matches.values())
            stack += reversed(narrower_values)
            truncated_count += not narrower_values
    result.is_complete = not stack and not truncated_count
    return result


def _bisect_time_range(time_range: str, _matches: Iterable[Dataset]) -> list[str]:
    """Return two ranges that share their boundary, so that no fraction of a second is lost.

    The outer ends stay open, because some archives match an empty time only to an open range.
    """
    start, end = time_range.split("-")
    start_seconds = _parse_time(start) if start else 0
    end_seconds = _parse_time(end) if end else _SECONDS_PER_DAY
    if end_seconds - start_seconds <= 1:
        return []
    minutes, seconds = divmod((start_seconds + end_seconds) // 2, 60)
    middle = f"{minutes // 60:02}{minutes % 60:02}{seconds:02}"
    return [f"{start}-{middle}", f"{middle}-{end}"]


def _parse_time(text: str) -> int:
    """Return the seconds since midnight of `text`, which has the form HHMMSS."""
    return int(text[:2]) * 3600 + int(text[2:4]) * 60 + int(text[4:])
