"""Dividing exams into subgroups by the other columns of a label sheet."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import median_low

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.labelled_image import (
    LabelledImage,
    format_truncated_list,
    normalise_text,
)

type Subgroups = dict[str, dict[str, list[int]]]
"""By column and then by category, the indices of its members."""

_MAX_DEFAULT_CATEGORIES = 6
_MAX_CATEGORIES = 20
_MAX_CATEGORY_LENGTH = 40
_MISSING_CATEGORY = "not given"
_AGE_COLUMN = re.compile(r"(?<![a-z])age(?![a-z])")
_NUMBER = re.compile(r"-?[0-9]+([.,][0-9]+)?")


def find_subgroups(images: Sequence[LabelledImage], names: Sequence[str] | None) -> Subgroups:
    """Return the subgroups of `images` by the columns `names`.

    If `names` is None, the columns are age and those with a few repeated categories. Raises
    DataError if a named column is absent, or holds identifiers or free text.
    """
    columns = {normalise_text(name): name for image in images for name, _ in image.attributes}
    if unknown_names := [name for name in names or () if normalise_text(name) not in columns]:
        raise DataError(
            f"--subgroups names {format_truncated_list(unknown_names)}, but the other columns of "
            f"the label sheet are: {format_truncated_list([*columns.values()], 30) or 'none'}."
        )
    patient_count = len({image.patient for image in images})
    rows = [dict(image.attributes) for image in images]
    subgroups = {}
    for key in columns if names is None else map(normalise_text, names):
        values = [" ".join(row.get(columns[key], "").split()) for row in rows]
        split_values = _split_at_median(values, images) if names or _AGE_COLUMN.search(key) else []
        categories = _group_indices(split_values or values)
        count = len(categories.keys() - {_MISSING_CATEGORY})
        is_short = all(len(category) <= _MAX_CATEGORY_LENGTH for category in categories)
        if names and not (is_short and count <= _MAX_CATEGORIES):
            raise DataError(
                f"The column {columns[key]!r} cannot define subgroups: it has {count} values. It "
                f"needs numbers, or at most {_MAX_CATEGORIES} values of up to "
                f"{_MAX_CATEGORY_LENGTH} characters."
            )
        if names or (is_short and 2 <= count <= min(_MAX_DEFAULT_CATEGORIES, patient_count / 2)):
            subgroups[columns[key]] = categories
    return subgroups


def _split_at_median(values: list[str], images: Sequence[LabelledImage]) -> list[str]:
    """Return each value's side of the median of exams, or [] unless there are many numbers.

    Entries such as "unknown" among the numbers keep their own category.
    """
    numbers = {
        value: float(value.replace(",", ".")) for value in values if _NUMBER.fullmatch(value)
    }
    if len(numbers) <= _MAX_DEFAULT_CATEGORIES:
        return []
    exam_numbers = {
        (image.patient, image.exam): numbers[value]
        for image, value in zip(images, values, strict=True)
        if value in numbers
    }
    median = median_low(exam_numbers.values())
    categories = {
        value: f"{'up to' if number <= median else 'over'} {median:g}"
        for value, number in numbers.items()
    }
    return [categories.get(value, value) for value in values]


def _group_indices(values: list[str]) -> dict[str, list[int]]:
    """Return the indices of each value in any letter case, under its first spelling."""
    indices = defaultdict(list)
    for index, value in enumerate(values):
        indices[normalise_text(value) or _MISSING_CATEGORY].append(index)
    order = sorted(indices, key=lambda key: (key == _MISSING_CATEGORY, key[:5] != "up to", key))
    return {
        key if key == _MISSING_CATEGORY else values[indices[key][0]]: indices[key] for key in order
    }
