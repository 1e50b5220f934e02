"""Finding the files that each ID of a label sheet refers to."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from monai_bundle.training.data.exam_files import FileGroup
from monai_bundle.training.data.identifiers import IdentifierIndex
from monai_bundle.training.data.labelled_image import format_truncated_list, normalise_text

_MAX_COUNTER_LENGTH = 4


class ExamMatch(NamedTuple):
    """The files that an ID may refer to."""

    groups: set[FileGroup]
    ambiguity: str = ""
    """Why `groups` cannot be given the row's label, or empty."""


def match_exams(groups: Collection[FileGroup], sheet_ids: set[str]) -> dict[str, ExamMatch]:
    """Return the match of each ID that is a directory's name, Accession Number or Patient ID."""
    indexes = {
        "a directory": _index_directories(groups, sheet_ids),
        "an Accession Number": IdentifierIndex(
            ((group.accession_number, group) for group in groups), sheet_ids
        ),
        "a Patient ID": IdentifierIndex(((group.patient_id, group) for group in groups), sheet_ids),
    }
    matches = {sheet_id: match for sheet_id in sheet_ids if (match := _match_id(sheet_id, indexes))}
    claim_counts = Counter(
        group for match in matches.values() if not match.ambiguity for group in match.groups
    )
    for sheet_id, match in matches.items():
        if not match.ambiguity and any(claim_counts[group] > 1 for group in match.groups):
            matches[sheet_id] = ExamMatch(match.groups, "its files match another row too")
    return matches


def _match_id(sheet_id: str, indexes: dict[str, IdentifierIndex[FileGroup]]) -> ExamMatch | None:
    found = {
        name: lists for name, index in indexes.items() if (lists := index.find_matches(sheet_id))
    }
    if not found:
        return None
    first, *others = (set(each) for lists in found.values() for each in lists)
    all_groups = first.union(*others)
    if any(len(lists) > 1 for lists in found.values()):
        return ExamMatch(all_groups, "several IDs differ from it only in leading zeros")
    if any(first.isdisjoint(other) for other in others):
        return ExamMatch(all_groups, f"it is {' and '.join(found)}, of different files")
    identities = ((each.real_patient_id, each.issuer, each.birth_date) for each in first)
    if any(len(set(values) - {""}) > 1 for values in zip(*identities, strict=True)):
        return ExamMatch(first, "its files are of several patients")
    if "a directory" in found and not all(group.real_patient_id for group in first):
        directories = sorted({_find_named_directory(group, sheet_id) for group in first})
        if len(directories) > 1:
            return ExamMatch(first, f"it names {format_truncated_list(directories)}")
    return ExamMatch(first)


def _find_named_directory(group: FileGroup, sheet_id: str) -> Path:
    """Return the outermost directory named `sheet_id` that contains the group."""
    return next(
        path
        for path in reversed((group.directory, *group.directory.parents))
        if path.name and normalise_text(path.name).lstrip("0") == sheet_id.lstrip("0")
    )


def _index_directories(
    groups: Iterable[FileGroup], sheet_ids: set[str]
) -> IdentifierIndex[FileGroup]:
    """Return `groups` by the name of each directory that contains them.

    Years, months and series are named with short numbers too, so such a name counts only at the
    depth where the most IDs match.
    """
    names_by_depth = defaultdict(list)
    for group in groups:
        for depth, name in enumerate(group.directory.parts):
            names_by_depth[depth].append((normalise_text(name), group))

    def count_matches(depth: int) -> int:
        index = IdentifierIndex(names_by_depth[depth], sheet_ids)
        return sum(bool(index.find_matches(sheet_id)) for sheet_id in sheet_ids)

    main_depth = max(sorted(names_by_depth), key=count_matches, default=0)
    return IdentifierIndex(
        (
            (name, group)
            for depth, names in names_by_depth.items()
            for name, group in names
            if depth == main_depth or not name.isdecimal() or len(name) > _MAX_COUNTER_LENGTH
        ),
        sheet_ids,
    )
