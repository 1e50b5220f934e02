"""One message to a record destination."""

from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property

from pydicom.valuerep import DA, TM

from dicom_listener.header import TIMEZONE_KEYWORD
from dicom_listener.undecoded_text import is_undecoded
from plugin.core.records import RecordContent, RecordEnvelope
from plugin.reports.evidence import normalise_attributes


@dataclass(frozen=True)
class RecordMessage:
    """The content and envelope of the outbox object `uid`."""

    uid: str
    envelope: RecordEnvelope
    content: RecordContent

    @cached_property
    def attributes(self) -> dict[str, str]:
        """The valid patient and study attributes. Text in an unknown character set is empty."""
        received = self.envelope.patient_study_attributes
        return normalise_attributes(
            {keyword: value for keyword, value in received.items() if not is_undecoded(value)}
        )

    @property
    def exam_time(self) -> datetime | date | None:
        """The aware time of the study, or only its date if it has no time, or else None."""
        day, time_of_day = DA(self.attributes["StudyDate"]), TM(self.attributes["StudyTime"])
        if not day or day.year > self.content.created_at.year + 1:  # a placeholder, such as 9999
            return None
        if time_of_day is None:
            return date(day.year, day.month, day.day)
        exam_time = datetime.combine(day, time_of_day).replace(microsecond=0)
        offset = self.envelope.patient_study_attributes.get(TIMEZONE_KEYWORD)
        offset = offset or f"{exam_time.astimezone():%z}"[:5]  # a historical offset has seconds
        return exam_time.replace(tzinfo=datetime.strptime(offset, "%z").tzinfo)
