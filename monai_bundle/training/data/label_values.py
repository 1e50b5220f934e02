"""The scales in which diagnoses are written, and the class of each value."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.labelled_image import normalise_text
from monai_bundle.training.data.tables import BLANK_VALUES

_NUMERALS = {"i": 1, "ii": 2, "iii": 3, "iv": 4} | {str(number): number for number in range(5)}
_STAGE = re.compile(r"(?:olga|olgim)?[ :_-]*(?:stage|stadium|grade)?[ :_-]*(iv|i{1,3}|[0-4])")
_GRADE = re.compile(r"(c(?:losed)?|o(?:pen)?)[ _\u2010-\u2015-]*(i{1,3}|[0-3])")
_CLOSED_GRADE_COUNT = 3
_ANSWERS = {
    **dict.fromkeys(("no", "n", "false", "negative", "neg", "absent"), 0),
    **dict.fromkeys(("yes", "y", "true", "positive", "pos", "present"), 1),
}


class Scale(StrEnum):
    """A set of ordered values."""

    STAGE = "stage"
    """0 to IV, which includes 0/1."""
    GRADE = "grade"
    """Kimura-Takemoto, from C-0 to O-3."""
    ANSWER = "answer"
    """No and yes."""


class ScaleValue(NamedTuple):
    """A value by its position on its scale, from 0."""

    scale: Scale
    rank: int


class ValueClass(StrEnum):
    """What a cell of the label column means, as it is printed."""

    POSITIVE = "positive"
    NEGATIVE = "negative"
    BLANK = "blank, left out"
    UNLISTED = "in neither list, left out"


def parse_value(text: str) -> ScaleValue | str:
    """Return the value that `text` spells, or the normalised text if it is on no known scale."""
    text = re.sub(r"(?<=\d)[.,]0+$", "", normalise_text(text))
    if (match := _STAGE.fullmatch(text)) and text[0].isalnum():  # "-1" is a code for "missing"
        return ScaleValue(Scale.STAGE, _NUMERALS[match[1]])
    if match := _GRADE.fullmatch(text):
        number, is_open = _NUMERALS[match[2]], match[1].startswith("o")
        if number or not is_open:
            return ScaleValue(Scale.GRADE, number + is_open * _CLOSED_GRADE_COUNT)
    return ScaleValue(Scale.ANSWER, _ANSWERS[text]) if text in _ANSWERS else text


class ValueClassifier:
    """Classes values by the user's lists. Every spelling of a listed value counts as listed."""

    def __init__(self, positive: Sequence[str], negative: Sequence[str]) -> None:
        self._positive = set(map(parse_value, positive))
        self._negative = set(map(parse_value, negative))
        if shared := [text for text in negative if parse_value(text) in self._positive]:
            raise DataError(f"{shared[0]!r} is in both --positive and --negative.")

    def classify_value(self, text: str) -> ValueClass | None:
        """Return the class of `text`, or None if the user must state it."""
        value = parse_value(text)
        if value in self._positive:
            return ValueClass.POSITIVE
        if value in self._negative:
            return ValueClass.NEGATIVE
        if value in BLANK_VALUES:
            return ValueClass.BLANK
        if self._negative:
            return ValueClass.UNLISTED
        return ValueClass.NEGATIVE if self._is_rest_of_scale(value) else None

    def _is_rest_of_scale(self, value: ScaleValue | str) -> bool:
        """Return whether `value` is on a positive value's scale, and not worse than that value.

        With `--positive III`, stage IV was forgotten and is not normal. A scale whose lowest value
        is positive is reversed.
        """
        if isinstance(value, str):
            return False
        ranks = [
            each.rank
            for each in self._positive
            if isinstance(each, ScaleValue) and each.scale is value.scale
        ]
        return bool(ranks) and (value.rank < min(ranks) or min(ranks) == 0)
