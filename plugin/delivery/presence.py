"""Asking a destination what it holds, so that Antrum never re-creates a removed study."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from pydicom import Dataset
from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_listener.client.query_retrieve import FindFunction, QueryKeys, QueryLevel
from dicom_listener.client.search import ArchiveSearch
from dicom_listener.errors import PeerError, QueryRefusedError, TruncatedQueryError
from dicom_listener.header import PATIENT_STUDY_KEYWORDS, get_patient_study_attributes, get_text
from dicom_listener.undecoded_text import redecode_text
from plugin.core.events import EventType
from plugin.core.identity import (
    PatientStudyAttributes,
    find_changed_details,
    find_updated_details,
    has_same_identity,
    has_same_real_id,
    is_contradicting,
)
from plugin.core.settings import DestinationConfig
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import (
    ArchivedStudy,
    DeliveryState,
    Image,
    Study,
    StudyState,
    get_applied_updates,
    get_deliveries,
    list_identities,
)
from plugin.delivery import outbox
from plugin.delivery.transport import Transport
from plugin.reports.report_data import InstanceReference
from plugin.storage.installation import Installation

type ListingsByUid = dict[str, list[PatientStudyAttributes]]
"""The patients that a destination lists each study UID under."""

_REFUSAL_CACHE_SECONDS = 600
_MAX_RECEIVING_STUDIES = 50


def find_listings(find: FindFunction, study_uid: str) -> list[PatientStudyAttributes]:
    """Return the study's attributes under each patient that the archive lists it under."""
    keys = dict.fromkeys(PATIENT_STUDY_KEYWORDS, "") | {"StudyInstanceUID": study_uid}
    matches = _find_by_uid(find, "STUDY", keys, "StudyInstanceUID")
    return [get_patient_study_attributes(match) for match in matches]


def decode_listings(
    installation: Installation,
    listings: Iterable[PatientStudyAttributes],
    recorded: Collection[PatientStudyAttributes],
) -> list[PatientStudyAttributes]:
    """Return `listings`, with text decoded as `caller_character_sets` decoded it in the images.

    An archive returns text of no declared character set as it is, or decoded as Latin-1. The
    latter looks like real Latin-1, so a value is replaced only if one of `recorded` confirms it.
    """
    character_sets = set(installation.settings.listener.caller_character_sets.values())

    def decode_value(keyword: str, text: str) -> str:
        decodings = {redecode_text(text, name).rstrip("^= ") for name in character_sets} - {""}
        values = [attributes[keyword] for attributes in recorded]
        if text in values:
            return text
        return next((value for value in values if value.rstrip("^= ") in decodings), text)

    return [
        {keyword: decode_value(keyword, text) for keyword, text in listing.items()}
        for listing in listings
    ]


def has_series_from(find: FindFunction, study_uid: str, manufacturer: str) -> bool:
    """Return whether a listed study has a series from `manufacturer`.

    Raises TruncatedQueryError if none is found and the list of series is incomplete.
    """
    result = ArchiveSearch(find).find_series(study_uid, {"Manufacturer": ""})
    if any(get_text(series, "Manufacturer") == manufacturer for series in result.matches.values()):
        return True
    if not result.is_complete:
        raise TruncatedQueryError("it truncates or fails the query for the study's series")
    return False


def find_stored_uids(
    find: FindFunction, study_uid: str, references: Iterable[InstanceReference]
) -> set[str]:
    """Return the instance UIDs of those `references` that the listed study has.

    Each is queried by its UID, so that no limit on the size of a response can hide it.
    """
    stored_uids = set()
    for reference in references:
        keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": reference.series_uid}
        if _find_by_uid(find, "SERIES", keys, "SeriesInstanceUID") and _find_by_uid(
            find, "IMAGE", keys | {"SOPInstanceUID": reference.uid}, "SOPInstanceUID"
        ):
            stored_uids.add(reference.uid)
    return stored_uids


def _find_by_uid(
    find: FindFunction, level: QueryLevel, keys: QueryKeys, keyword: str
) -> list[Dataset]:
    """Return the matches with the UID `keys[keyword]`. An empty list is evidence of absence."""
    matches = find(level, keys)
    exact_matches = [match for match in matches if get_text(match, keyword) == keys[keyword]]
    if matches and not exact_matches:  # an unfiltered response, which may be truncated
        raise QueryRefusedError(f"it ignores {keyword} in a query")
    return exact_matches


def find_listing(
    attributes: PatientStudyAttributes, listed: Iterable[PatientStudyAttributes]
) -> PatientStudyAttributes | None:
    """Return the one of `listed` that is of the same patient as `attributes`, or None."""
    matching = (
        s for s in listed if has_same_real_id(attributes, s) or has_same_identity(attributes, s)
    )
    return next(matching, None)


def record_listing(
    session: Session, destination: str, study: Study, listed: list[PatientStudyAttributes]
) -> None:
    """Remember how the destination lists the study, if it does."""
    if (listing := find_listing(study.patient_study_attributes, listed)) is None:
        return
    archived = _get_archived(session, destination, study)
    if archived is None:
        session.add(
            ArchivedStudy(
                destination=destination, study_id=study.id, patient_study_attributes=listing
            )
        )
    elif not is_contradicting(listing, study.patient_study_attributes):
        archived.patient_study_attributes = listing


def has_listing_changed(
    session: Session, destination: str, study: Study, listed: list[PatientStudyAttributes]
) -> bool:
    """Return whether the destination has removed or corrected the study, unknown to Antrum.

    Only a change from an earlier listing counts. So a destination that hides studies from Antrum's
    queries, or rewrites their details, still gets its results.
    """
    archived = _get_archived(session, destination, study)
    listing = find_listing(study.patient_study_attributes, listed)
    if archived is None or listing is None:
        return archived is not None
    changed_keywords = find_changed_details(archived.patient_study_attributes, listing)
    return bool(changed_keywords) and is_contradicting(listing, study.patient_study_attributes)


def is_listing_behind_updates(
    session: Session, destination: str, study: Study, listed: list[PatientStudyAttributes]
) -> bool:
    """Return whether the destination has applied none or some of the study's ADT updates.

    Any other change from its earlier listing, such as a return to a replaced value, gives False.
    """
    archived = _get_archived(session, destination, study)
    stated = [update.corrected for update in get_applied_updates(study)]
    listings = (find_listing(identity, listed) for identity in list_identities(study))
    if archived is None or not stated or (listing := next(filter(None, listings), None)) is None:
        return False
    return all(
        not listing[keyword]
        or any(
            keyword in details and not find_updated_details(listing, {keyword: details[keyword]})
            for details in (study.patient_study_attributes, *stated)
        )
        for keyword in find_changed_details(archived.patient_study_attributes, listing)
    )


def has_listed_studies(session: Session, destination: str) -> bool:
    """Return whether the destination has ever listed a study, so that an empty response counts."""
    query = select(ArchivedStudy.id).filter_by(destination=destination)
    return session.scalar(query.limit(1)) is not None


class PresenceChecker:
    """Runs the queries of one destination, on its delivery thread."""

    def __init__(
        self, installation: Installation, destination: DestinationConfig, transport: Transport
    ) -> None:
        self._installation = installation
        self._destination = destination
        self._transport = transport
        self._refused_until = 0.0
        self._queried_ids: set[int] = set()

    def check_studies(self, studies: Collection[Study]) -> ListingsByUid:
        """Return the listed patients by study UID, without the UIDs that could not be queried.

        Raises PeerError if a destination that has answered queries before cannot be reached.
        """
        listings: ListingsByUid = {}
        if not studies or time.monotonic() < self._refused_until:
            return listings
        try:
            with self._transport.open_query() as find:
                for uid in {study.uid for study in studies}:
                    with suppress(TruncatedQueryError):
                        listings[uid] = decode_listings(
                            self._installation,
                            find_listings(find, uid),
                            [each.patient_study_attributes for each in studies if each.uid == uid],
                        )
        except PeerError as error:
            with self._installation.database.begin_read() as session:
                has_listed = has_listed_studies(session, self._destination.key)
            if has_listed and not isinstance(error, QueryRefusedError):
                raise
            if not has_listed and isinstance(error, QueryRefusedError):
                self._refused_until = time.monotonic() + _REFUSAL_CACHE_SECONDS
        if any(listings.values()):
            with self._installation.database.begin_write() as session:
                for study in studies:
                    record_listing(
                        session, self._destination.key, study, listings.get(study.uid, [])
                    )
        return listings

    def check_new_studies(self) -> None:
        """Query once for each study that is arriving, in case it is removed before its result."""
        query = select(Study).where(Study.state == StudyState.RECEIVING)
        if self._destination.ae_title:
            query = query.where(
                Study.images.any(Image.calling_ae_title == self._destination.ae_title)
            )
        with self._installation.database.begin_read() as session:
            studies = session.scalars(
                query.order_by(Study.id.desc()).limit(_MAX_RECEIVING_STUDIES)
            ).all()
        new_studies = [study for study in studies if study.id not in self._queried_ids]
        self._queried_ids = {study.id for study in studies}
        self.check_studies(new_studies)

    def requeue_lost_results(self) -> bool:
        """Requeue what the destination lacks of one resent study. Return False if none is due."""
        key = self._destination.key
        with self._installation.database.begin_read() as session:
            query = select(ArchivedStudy).filter_by(needs_check=True, destination=key)
            if (archived := session.scalar(query.limit(1))) is None:
                return False
            study_uid, report = archived.study.uid, archived.study.reports[-1]
            references = [
                outbox.get_reference(result)
                for result in report.objects
                if not outbox.is_record(result)
            ]
        try:
            with self._transport.open_query() as find:
                is_listed = bool(find_listings(find, study_uid))
                stored = find_stored_uids(find, study_uid, references) if is_listed else None
        except QueryRefusedError:
            stored = None
        with self._installation.database.begin_write() as session:
            archived = session.get_one(ArchivedStudy, archived.id)
            update_status(session, archived.study)
            archived.needs_check = False
            for delivery in get_deliveries(archived.study) if stored is not None else ():
                result = delivery.object
                is_lost = (
                    (delivery.destination, delivery.state) == (key, DeliveryState.DELIVERED)
                    and result.report_id == report.id
                    and result.uid not in (stored or ())
                )
                if is_lost and outbox.is_result(result) and not result.file_removed:
                    outbox.requeue_delivery(delivery)
                    record_event(
                        session,
                        EventType.DELIVERY_REPEATED,
                        archived.study,
                        destination=key,
                        instance_uid=result.uid,
                    )
        return True


def _get_archived(session: Session, destination: str, study: Study) -> ArchivedStudy | None:
    return session.scalar(
        select(ArchivedStudy).filter_by(study_id=study.id, destination=destination)
    )
