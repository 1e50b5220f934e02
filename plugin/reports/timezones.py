"""Timezone Offset From UTC, which applies to all dates and times of an object."""

from datetime import datetime, time

from pydicom import Dataset
from pydicom.valuerep import DA, DT, TM

from dicom_listener.header import TIMEZONE_KEYWORD

_REPORT_KEYWORDS = (("ContentDate", "ContentTime"), ("SeriesDate", "SeriesTime"))
# highdicom takes these from the local clock.
_CLOCK_KEYWORDS = (
    ("InstanceCreationDate", "InstanceCreationTime"),
    ("DateOfSecondaryCapture", "TimeOfSecondaryCapture"),
)
_CLOCK_KEYWORDS_BY_SEQUENCE = {
    "VerifyingObserverSequence": "VerificationDateTime",
    "ContributingEquipmentSequence": "ContributionDateTime",
}


def apply_timezone(dataset: Dataset, attributes: dict[str, str], created_at: datetime) -> None:
    """Set the offset of `dataset`, and convert the times that Antrum wrote to it.

    The offset is that of the study's `attributes`, so that Study Date and Study Time equal those of
    the images (PS3.3 C.12.1.1.8). `created_at` is the aware time of the content.
    """
    offset = attributes.get(TIMEZONE_KEYWORD) or _get_local_offset(dataset, created_at)
    target_zone = datetime.strptime(offset, "%z").tzinfo
    dataset.TimezoneOffsetFromUTC = offset
    for keywords, source_zone in ((_REPORT_KEYWORDS, created_at.tzinfo), (_CLOCK_KEYWORDS, None)):
        for date_keyword, time_keyword in keywords:
            day, time_of_day = DA(dataset.get(date_keyword)), TM(dataset.get(time_keyword))
            if day and time_of_day:
                converted = datetime.combine(day, time_of_day, source_zone).astimezone(target_zone)
                setattr(dataset, date_keyword, f"{converted:%Y%m%d}")
                setattr(dataset, time_keyword, f"{converted:%H%M%S.%f}")
    for sequence_keyword, keyword in _CLOCK_KEYWORDS_BY_SEQUENCE.items():
        for item in dataset.get(sequence_keyword, ()):
            if value := DT(item.get(keyword)):
                converted = datetime.combine(value.date(), value.timetz()).astimezone(target_zone)
                setattr(item, keyword, f"{converted:%Y%m%d%H%M%S.%f%z}")


def _get_local_offset(dataset: Dataset, created_at: datetime) -> str:
    """Return the machine's offset at the time of the study, or else that of `created_at`.

    Daylight saving time may have started or ended since the study.
    """
    timestamp = created_at
    study_date = DA(dataset.get("StudyDate"))
    if study_date and study_date.year <= created_at.year:  # astimezone overflows in year 9999
        study_time = TM(dataset.get("StudyTime")) or time(12)
        timestamp = datetime.combine(study_date, study_time).astimezone()
    return f"{timestamp:%z}"[:5]  # a historical offset may have seconds
