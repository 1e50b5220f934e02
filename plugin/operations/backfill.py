"""Retrieve from a PACS the images that Antrum lacks. The database is the only resume state."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import date, timedelta

from pydicom import Dataset
from sqlalchemy import select

from dicom_listener.client.query_retrieve import Archive, open_archive
from dicom_listener.client.search import ArchiveSearch, get_instance_count
from dicom_listener.errors import DicomError, QueryRefusedError
from dicom_listener.header import (
    Header,
    get_body_part,
    get_description,
    get_patient_study_attributes,
    get_text,
)
from dicom_listener.sop_classes import IMAGE_CLASSES
from dicom_listener.store_handler import Chunks
from monai_bundle.core.constants import MANUFACTURER
from monai_bundle.core.progress import ProgressCallback
from plugin.core.events import EventType, Principal
from plugin.core.identity import IDENTITY_KEYWORDS, PatientStudyAttributes, is_contradicting
from plugin.core.settings import DestinationConfig
from plugin.database.audit_chain import record_event
from plugin.database.tables import (
    Image,
    ImageState,
    RetrievalRequest,
    RoutingDecision,
    Study,
    StudyState,
)
from plugin.delivery import outbox, presence
from plugin.operations.retrieval import StudyRetrieval
from plugin.pipeline.ingest import Ingestor, expire_inactivity_timeout
from plugin.pipeline.routing import route_image
from plugin.storage.installation import Installation

_STUDY_KEYS = dict.fromkeys(
    ("StudyInstanceUID", "StudyDescription", "ModalitiesInStudy", *IDENTITY_KEYWORDS), ""
)
_SERIES_KEYS = dict.fromkeys(
    ("SeriesInstanceUID", "Modality", "SeriesDescription", "BodyPartExamined", "Manufacturer"), ""
)
_IMAGE_KEYS = dict.fromkeys(("SOPInstanceUID", "SOPClassUID"), "")
_ENDOSCOPY_MODALITIES = ("ES", "OT", "XC", "SC")


def build_queries(
    since: date | None, until: date | None, accession_numbers: Sequence[str]
) -> list[dict[str, str]]:
    """Return the C-FIND keys of one query for each accession number, or else for each day.

    Many PACS silently truncate long responses, so a date range is not one query.
    """
    if accession_numbers or since is None:
        return [{"AccessionNumber": number} for number in accession_numbers]
    day_count = ((until or date.today()) - since).days + 1
    return [{"StudyDate": f"{since + timedelta(day):%Y%m%d}"} for day in range(day_count)]


@dataclass
class BackfillResult:
    """The totals of one run."""

    study_count: int = 0
    fetched_count: int = 0
    """The number of missing images that have arrived."""
    queued_count: int = 0
    """The number of images that the PACS has agreed to move, and that have not arrived yet."""
    errors: list[str] = field(default_factory=list)
    """One message for each incomplete query, study, series or image."""
    warnings: list[str] = field(default_factory=list)
    """One message for each accession number, study or series that the PACS has no data for."""


@dataclass(frozen=True)
class Backfill:
    """A retrieval from `source`. `send` also delivers the results; `move` selects C-MOVE."""

    installation: Installation
    source: DestinationConfig
    principal: Principal
    send: bool = False
    move: bool = False

    def run(self, queries: Sequence[dict[str, str]], progress: ProgressCallback) -> BackfillResult:
        """Fetch the studies that match `queries`. A failed query or study stops no other.

        Raises PeerError if `source` cannot be searched at all.
        """
        result = BackfillResult()
        matches_by_uid = defaultdict(list)
        for match in self._find_studies(progress(queries, "Searching"), result):
            matches_by_uid[get_text(match, "StudyInstanceUID")].append(match)
        result.study_count = len(matches_by_uid)
        for study_uid in progress(list(matches_by_uid), "Fetching"):
            try:
                self._fetch_study(study_uid, matches_by_uid[study_uid], result)
            except DicomError as error:
                result.errors.append(f"study {study_uid}: {error}")
        return result

    def _open_archive(self, arrived_uids: set[str]) -> AbstractContextManager[Archive]:
        """Return a connection that ingests retrieved objects, and adds them to `arrived_uids`."""
        ingestor = Ingestor(self.installation)

        def store_object(chunks: Chunks) -> None:
            headers: list[Header] = []
            ingestor.store_object(
                chunks,
                self._calling_ae_title,
                self.source.address,
                retrieval=RetrievalRequest(send_results=self.send),
                check=headers.append,
            )
            arrived_uids.update(header.instance_uid for header in headers)

        return open_archive(
            self.source, self.installation.settings.listener, store_object, move=self.move
        )

    def _find_studies(
        self, queries: Iterable[dict[str, str]], result: BackfillResult
    ) -> list[Dataset]:
        """Return the matching studies that may contain endoscopy, and add messages to `result`."""
        studies: list[Dataset] = []
        errors = result.errors
        with self._open_archive(set()) as archive:
            search = ArchiveSearch(archive.find_matches)
            for query in queries:
                label = " ".join(f"{keyword} {value}" for keyword, value in query.items())
                modalities = self._get_modalities() if "StudyDate" in query else ()
                try:
                    if accession_number := query.get("AccessionNumber"):
                        found = search.find_by_accession(_STUDY_KEYS | query, accession_number)
                    else:
                        found = search.find_studies(_STUDY_KEYS | query, modalities)
                except QueryRefusedError as error:
                    errors.append(f"{label}: {error}")
                    continue
                except DicomError as error:
                    errors.append(f"{label} and all later queries: {error}")
                    break
                studies += filter(self._may_be_endoscopy, found.matches.values())
                if not found.is_complete:
                    errors.append(
                        f"{label}: studies may be missing, because the PACS truncates even the "
                        "narrowest queries; raise its limit on results"
                    )
                elif accession_number and not found.matches:
                    result.warnings.append(f"{label}: the PACS lists no such study")
        return studies

    def _get_modalities(self) -> Sequence[str]:
        """Return the modalities that routing may analyse, or none if a pattern admits others."""
        rules = self.installation.settings.routing
        patterns = [rule.modality.upper() for rule in rules if rule.action == "analyse"]
        if not all(pattern.isalnum() for pattern in patterns):
            return ()
        return list(dict.fromkeys((*_ENDOSCOPY_MODALITIES, *patterns)))

    def _fetch_study(self, study_uid: str, matches: list[Dataset], result: BackfillResult) -> None:
        """Retrieve the study's missing images, and add the outcome to `result`.

        `matches` have one study UID, which a PACS may list under several patients.
        """
        listings = [
            get_patient_study_attributes(match) for match in matches if "PatientID" in match
        ]
        complete_uids = self._get_complete_uids(study_uid, listings)
        arrived_uids: set[str] = set()
        with self._open_archive(arrived_uids) as archive:
            retrieval = StudyRetrieval(
                self.installation, archive, study_uid, arrived_uids, send=self.send, move=self.move
            )
            self._retrieve_missing_images(retrieval, matches[0], complete_uids, result.warnings)
        retrieval.count_arrivals()
        result.fetched_count += len(arrived_uids - complete_uids)
        result.queued_count += len(retrieval.queued_uids)
        result.errors += (f"study {study_uid}: {message}" for message in retrieval.errors)
        self._finish_study(
            study_uid,
            listings,
            has_new_images=bool(arrived_uids),
            has_queued_images=bool(retrieval.queued_uids),
        )

    def _retrieve_missing_images(
        self,
        retrieval: StudyRetrieval,
        study: Dataset,
        complete_uids: set[str],
        warnings: list[str],
    ) -> None:
        study_uid, search = retrieval.study_uid, ArchiveSearch(retrieval.archive.find_matches)
        all_series = search.find_series(study_uid, _SERIES_KEYS)
        if not all_series.is_complete:
            retrieval.errors.append("the PACS truncates or fails the query for its series")
        elif not all_series.matches:
            warnings.append(f"study {study_uid}: the PACS lists no series")
        elif all_series.unlisted_count:
            warnings.append(
                f"study {study_uid}: the PACS lists {len(all_series.matches)} series, but counts "
                f"{all_series.unlisted_count} more"
            )
        missing_by_series: dict[str, list[str]] = {}
        expected_counts: dict[str, int] = {}  # of the series that cannot be listed completely
        for series in self._select_routed_series(study, all_series.matches.values()):
            series_uid = get_text(series, "SeriesInstanceUID")
            try:
                images = search.find_instances(study_uid, series, _IMAGE_KEYS)
            except DicomError as error:
                retrieval.errors.append(f"series {series_uid}: {error}")
                continue
            missing_by_series[series_uid] = [
                uid
                for image in images.matches.values()
                if get_text(image, "SOPClassUID") in (*IMAGE_CLASSES, "")
                and (uid := get_text(image, "SOPInstanceUID")) not in complete_uids
            ]
            if not images.is_complete:
                stored_count = len(complete_uids & self._get_series_uids(study_uid, series_uid))
                if not 0 < (expected_count := get_instance_count(series)) <= stored_count:
                    # If the count is overstated, the whole series is only the listed images.
                    expected_counts[series_uid] = expected_count - images.unlisted_count
            elif not images.matches:
                warnings.append(f"study {study_uid}: series {series_uid}: the PACS lists no images")
        if (image_count := sum(map(len, missing_by_series.values()))) or expected_counts:
            with self.installation.database.begin_write() as session:
                record_event(
                    session,
                    EventType.BACKFILL_STARTED,
                    principal=self.principal,
                    study_uid=study_uid,
                    source=self.source.key,
                    images=image_count,
                    send=self.send,
                )
        for series_uid, instance_uids in missing_by_series.items():
            if series_uid in expected_counts:
                retrieval.retrieve_series(series_uid, expected_counts[series_uid])
            retrieval.retrieve_instances(series_uid, instance_uids)

    @property
    def _calling_ae_title(self) -> str:
        return self.source.ae_title or self.source.key

    def _may_be_endoscopy(self, study: Dataset) -> bool:
        modalities = get_text(study, "ModalitiesInStudy").split("\\")
        rules = self.installation.settings.routing
        # Routing rules may depend on series attributes, so they are applied at the series level.
        return bool(rules) or any(
            route_image((), "", modality, "", "") is not RoutingDecision.IGNORED
            for modality in modalities
        )

    def _select_routed_series(self, study: Dataset, all_series: Iterable[Dataset]) -> list[Dataset]:
        """Return the series whose images routing would analyse."""
        decisions = {}
        character_sets = self.installation.settings.listener.caller_character_sets
        series_by_uid = {get_text(series, "SeriesInstanceUID"): series for series in all_series}
        for series_uid, series in series_by_uid.items():
            series.StudyDescription = get_text(study, "StudyDescription")
            if get_text(series, "Manufacturer") != MANUFACTURER:
                routing_attributes = (
                    get_text(series, "Modality"),
                    get_body_part(series),
                    get_description(series),
                )
                decisions[series_uid] = route_image(
                    self.installation.settings.routing,
                    self._calling_ae_title,
                    *routing_attributes,
                    character_set=character_sets.get(self._calling_ae_title, ""),
                )
        if (
            RoutingDecision.OTHER_ORGAN in decisions.values()
            and RoutingDecision.GASTROSCOPY not in decisions.values()
        ):
            return []
        return [
            series_by_uid[uid]
            for uid, decision in decisions.items()
            if decision in (RoutingDecision.GASTROSCOPY, RoutingDecision.UNSTATED)
        ]

    def _get_series_uids(self, study_uid: str, series_uid: str) -> set[str]:
        """Return the instance UIDs on record for a series."""
        query = select(Image.uid).join(Image.study)
        with self.installation.database.begin_read() as session:
            return set(
                session.scalars(query.where(Study.uid == study_uid, Image.series_uid == series_uid))
            )

    def _get_complete_uids(
        self, study_uid: str, listings: list[PatientStudyAttributes]
    ) -> set[str]:
        """Return the instance UIDs that need not be fetched.

        If the PACS has corrected the study, these are only the UIDs of results. Every image is then
        retrieved again, and its new header causes the correction or the hold.
        """
        with self.installation.database.begin_read() as session:
            studies = session.scalars(select(Study).where(Study.uid == study_uid)).all()
            uids = {
                result.uid
                for study in studies
                for report in study.reports
                for result in report.objects
            }
            if _is_corrected(studies, self._decode_listings(listings, studies)):
                return uids
            images = [image for study in studies for image in study.images]
            damaged_uids = {image.uid for image in images if self._needs_repair(image)}
            return uids | {image.uid for image in images} - damaged_uids

    def _decode_listings(
        self, listings: list[PatientStudyAttributes], studies: Iterable[Study]
    ) -> list[PatientStudyAttributes]:
        recorded = [study.patient_study_attributes for study in studies]
        return presence.decode_listings(self.installation, listings, recorded)

    def _needs_repair(self, image: Image) -> bool:
        if image.study.state is StudyState.WITHDRAWN:
            return False
        if image.state in (ImageState.WAITING, ImageState.SCORED):
            if image.file is None:
                return image.assessment is None or not image.readable
            return not image.readable or not self.installation.spool.get_path(image.file).exists()
        return image.state is ImageState.EXCLUDED and bool(self.installation.settings.routing)

    def _finish_study(
        self,
        study_uid: str,
        listings: list[PatientStudyAttributes],
        *,
        has_new_images: bool,
        has_queued_images: bool,
    ) -> None:
        """Record how the PACS lists the study, so that its removal is noticed, and conclude it."""
        with self.installation.database.begin_write() as session:
            query = select(Study).where(Study.uid == study_uid, Study.state != StudyState.WITHDRAWN)
            studies = session.scalars(query).all()
            listings = self._decode_listings(listings, studies)
            unlisted_studies = [
                study
                for study in studies
                if listings and not presence.find_listing(study.patient_study_attributes, listings)
            ]
            for study in studies:
                presence.record_listing(session, self.source.key, study, listings)
                if (has_new_images or self.send) and not has_queued_images:
                    expire_inactivity_timeout(session, study)
                if self.send and study not in unlisted_studies:
                    outbox.request_delivery(self.installation, session, study)
        if (
            self.send
            and not has_queued_images
            and any(not study.held for study in unlisted_studies)
        ):
            raise DicomError("the patient that the PACS lists differs from the one in the images")


def _is_corrected(studies: Sequence[Study], listings: list[PatientStudyAttributes]) -> bool:
    """Return whether the identities that the PACS lists differ from those on record."""
    active_studies = [study for study in studies if study.state is not StudyState.WITHDRAWN]
    return bool(listings) and (
        any(
            not presence.find_listing(
                listing, (study.patient_study_attributes for study in studies)
            )
            for listing in listings
        )
        or any(
            all(is_contradicting(listing, study.patient_study_attributes) for listing in listings)
            for study in active_studies
        )
    )
