"""The reasons why the pipeline skips a study. Each value is stored as the study's note."""

from enum import StrEnum


class SkipReason(StrEnum):
    """Why a study is not reported."""

    OTHER_ORGAN = "it says that it is of another organ"
    EXCLUDED = "routing excludes all its images"
    COLONOSCOPY = "it does not say that it is a gastroscopy, and its images show a colonoscopy"
    NOT_ASSESSABLE = (
        "it does not say that it is a gastroscopy, and too few of its images can be assessed"
    )
