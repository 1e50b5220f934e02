"""Storing a received object. Once `Ingestor.store_object` returns, it is durable."""

from collections.abc import Callable
from datetime import timedelta

from sqlalchemy import BindParameter, bindparam, exists, func, select
from sqlalchemy.orm import Session

from dicom_listener.errors import InvalidObjectError
from dicom_listener.header import Header, read_header
from dicom_listener.sop_classes import IMAGE_CLASSES
from dicom_listener.store_handler import Chunks
from monai_bundle.core.constants import MANUFACTURER
from plugin.core import metrics
from plugin.core.events import EventType, Principal, PrincipalType
from plugin.core.identity import has_same_real_id, is_same_person
from plugin.database.audit_chain import record_event
from plugin.database.search import index_study
from plugin.database.status import update_status
from plugin.database.tables import (
    CURRENT_STATES,
    Image,
    ImageState,
    RejectedInstance,
    ResultObject,
    RetrievalRequest,
    Study,
    StudyState,
    WithdrawalCause,
    get_utc_now,
    list_identities,
)
from plugin.pipeline import admission, corrections, holds, patient_updates, rejections
from plugin.pipeline.routing import route_image
from plugin.storage.installation import Installation
from plugin.storage.spool import SpoolEntry
from plugin.storage.transactions import write_with_files

RETRIEVAL_LIFETIME = timedelta(days=7)
"""A PACS may answer a C-MOVE at once, and send the images from a queue much later."""

# Built once: for every image, building a query costs more than running it.
_UID: BindParameter[str] = bindparam("uid")
_UID_FLAGS = select(
    exists().where(ResultObject.uid == _UID).label("is_result"),
    exists().where(Image.uid == _UID).label("is_resend"),
    exists().where(RetrievalRequest.instance_uid == _UID).label("was_requested"),
    exists().where(RejectedInstance.instance_uid == _UID).label("has_rejection"),
)
_IMAGE_COUNT = select(func.count()).where(
    Image.study_id == Study.id, Image.state != ImageState.DUPLICATE
)
_STUDIES_WITH_UID = select(Study, _IMAGE_COUNT.scalar_subquery()).where(Study.uid == _UID)


class Ingestor:
    """Stores received objects. `service` names the service that is to score them."""

    def __init__(
        self,
        installation: Installation,
        on_stored: Callable[[], None] = lambda: None,
        service: str | None = None,
    ) -> None:
        self._service = service
        self._installation = installation
        self._on_stored = on_stored

    @metrics.store_seconds.time()
    @metrics.failure_counter.labels("store").count_exceptions()
    def store_object(
        self,
        chunks: Chunks,
        calling_ae_title: str,
        address: str,
        *,
        retrieval: RetrievalRequest | None = None,
        check: Callable[[Header], None] = lambda _: None,
    ) -> None:
        """Write the DICOM file in `chunks` to the spool, and commit its row.

        `retrieval` marks an image that a backfill requested. `check` may raise InvalidObjectError
        to refuse the object.
        """
        database, spool = self._installation.database, self._installation.spool
        listener = self._installation.settings.listener
        character_set = listener.caller_character_sets.get(calling_ae_title, "")
        spool_entry = spool.write_file(
            chunks, min_free_bytes=self._installation.settings.keep_free_megabytes * 2**20
        )
        try:
            try:
                path = spool.get_path(spool_entry.name)
                header = read_header(path, character_set, listener.max_object_bytes)
                check(header)
            except BaseException:
                spool.remove_file(spool_entry.name)
                raise
            with write_with_files(self._installation, [spool_entry.name]) as session:
                is_file_used = self._record_object(
                    session, header, spool_entry, calling_ae_title, address, retrieval
                )
        except InvalidObjectError as error:
            with database.begin_write() as session:
                record_event(
                    session,
                    EventType.OBJECT_REFUSED,
                    principal=Principal(PrincipalType.SENDER, calling_ae_title),
                    address=address,
                    reason=str(error),
                )
            raise
        if is_file_used:
            self._on_stored()
        else:
            spool.remove_file(spool_entry.name)

    def _record_object(
        self,
        session: Session,
        header: Header,
        spool_entry: SpoolEntry,
        calling_ae_title: str,
        address: str,
        retrieval: RetrievalRequest | None,
    ) -> bool:
        """Record the object, and return whether a row now refers to its file."""
        settings, uid = self._installation.settings, header.instance_uid
        sender = Principal(PrincipalType.SENDER, calling_ae_title)
        details = {"address": address, "instance_uid": uid, "sha256": spool_entry.sha256}
        flags = session.connection().execute(_UID_FLAGS, {"uid": uid}).one()
        is_own = flags.is_result or header.manufacturer == MANUFACTURER
        if header.rejection_note and not is_own:
            rejections.apply_rejection_note(session, header.rejection_note, header, sender)
            return False
        is_rejected = flags.has_rejection and rejections.is_rejected(session, header)
        if reason := _get_reason_to_ignore(header, is_own=is_own, is_rejected=is_rejected):
            details |= {"reason": reason, "study_uid": header.study_uid}
            record_event(session, EventType.OBJECT_IGNORED, principal=sender, **details)
            return False

        move_request = (
            None
            if retrieval or not flags.was_requested
            else _consume_retrieval_request(session, uid)
        )
        image = self._build_image(header, spool_entry, calling_ae_title, retrieval or move_request)
        query = select(Image).where(Image.uid == uid).order_by(Image.id)
        versions = list(session.scalars(query)) if flags.is_resend else []
        if versions and _is_exact_repeat(image, versions[-1]):
            record_event(
                session, EventType.IMAGE_REPEATED, versions[-1].study, principal=sender, **details
            )
            return self._repair_original(session, versions[-1], image)

        study, image_count = _find_study(session, header, versions)
        is_new = all(version.study is not study for version in versions)
        if is_new and image_count >= settings.max_images_per_study:
            raise InvalidObjectError(
                f"its study is at the limit of {settings.max_images_per_study} images"
            )
        image.study = study
        session.add(image)
        details |= {"patient_id": study.patient_id, "route": image.route}
        update_status(session, study)
        record_event(session, EventType.IMAGE_RECEIVED, study, principal=sender, **details)
        if study.withdrawal_cause is WithdrawalCause.WRONG_PATIENT:
            study.mark_content_changed(admission.get_inactivity_deadline(settings))
            holds.hold_resent_study(session, study)
        if not versions:
            admission.admit_image(session, image, settings)
        corrections.add_endoscopists(session, image)
        holds.record_arrival(session, study)
        if move_request and not _has_retrieval_requests(session, study.uid):
            expire_inactivity_timeout(session, study)
        return True

    def _build_image(
        self,
        header: Header,
        spool_entry: SpoolEntry,
        calling_ae_title: str,
        retrieval: RetrievalRequest | None,
    ) -> Image:
        rules = self._installation.settings.routing
        return Image(
            class_uid=header.class_uid,
            series_uid=header.series_uid,
            uid=header.instance_uid,
            series_number=header.series_number,
            instance_number=header.instance_number,
            frame_count=header.frame_count,
            rows=header.rows,
            columns=header.columns,
            service=self._service,
            patient_study_attributes=header.patient_study_attributes,
            endoscopists=list(header.endoscopists),
            file=spool_entry.name,
            sha256=spool_entry.sha256,
            size=spool_entry.size,
            calling_ae_title=calling_ae_title,
            backfilled=retrieval is not None,
            send_results=retrieval.send_results if retrieval else True,
            route=route_image(
                rules,
                calling_ae_title,
                header.modality,
                header.body_part,
                header.description,
                region_codes=header.region_codes,
                procedure_codes=header.procedure_codes,
            ),
            state=ImageState.COMPARING,
        )

    def _repair_original(self, session: Session, original: Image, resent: Image) -> bool:
        """Handle an exact repeat, which gets no row. Return whether `original` takes its file."""
        assert resent.file
        spool, was_removed = self._installation.spool, original.file is None
        if original.file is None:
            original.file, original.received_at = resent.file, get_utc_now()
        else:
            spool.copy_verified(spool.get_path(resent.file), original.file, original.sha256)
        original.endoscopists = resent.endoscopists  # release 0.1.0 did not store them
        corrections.add_endoscopists(session, original)
        holds.record_arrival(session, original.study)
        admission.repair_study(self._installation, session, original, resent)
        return was_removed


def expire_inactivity_timeout(session: Session, study: Study) -> None:
    """Make the study due now, unless it has live images and so may still be in progress."""
    if study.state is StudyState.RECEIVING and all(image.backfilled for image in study.images):
        update_status(session, study)
        study.reopen(get_utc_now())


def _get_reason_to_ignore(header: Header, *, is_own: bool, is_rejected: bool) -> str | None:
    if is_own:
        return "it is one of Antrum's own results"
    if is_rejected:
        return "an IOCM note has rejected it"
    return None if header.class_uid in IMAGE_CLASSES else "it is not an image"


def _is_exact_repeat(image: Image, latest: Image) -> bool:
    """Return whether `image` has the bytes and sender of `latest`, the last row of its UID."""
    return (
        (image.sha256, image.calling_ae_title) == (latest.sha256, latest.calling_ae_title)
        and latest.state in CURRENT_STATES
        and latest.study.state is not StudyState.WITHDRAWN
    )


def _find_study(session: Session, header: Header, versions: list[Image]) -> tuple[Study, int]:
    """Return the image's study, new if need be, and its number of images.

    `versions` are the rows with the image's UID. Under the same real ID, a study that has one of
    them takes the image whatever its other details: they are a correction. A study also takes
    an image with an identity that an ADT message has replaced.
    """
    attributes = header.patient_study_attributes
    ids_with_instance = {version.study_id for version in versions}
    candidates = {}
    for study, image_count in session.execute(_STUDIES_WITH_UID, {"uid": header.study_uid}):
        identities = [study.patient_study_attributes]
        if not is_same_person(identities[0], attributes):
            identities = list_identities(study)
        same_person = any(is_same_person(each, attributes) for each in identities)
        same_id = any(has_same_real_id(each, attributes) for each in identities)
        is_resend = study.id in ids_with_instance
        if same_person or (is_resend and same_id):
            is_live = study.state is not StudyState.WITHDRAWN
            candidates[same_person, is_resend, is_live, study.id] = study, image_count
    if candidates:
        return candidates[max(candidates)]
    study = Study(
        uid=header.study_uid,
        patient_id=attributes["PatientID"],
        patient_study_attributes=attributes,
    )
    session.add(study)
    session.flush()
    index_study(session, study, [study.patient_study_attributes])
    holds.hold_shared_study_uid(session, study)
    patient_updates.inherit_updates(session, study)
    return study, 0


def _has_retrieval_requests(session: Session, study_uid: str) -> bool:
    return bool(session.scalar(select(exists().where(RetrievalRequest.study_uid == study_uid))))


def _consume_retrieval_request(session: Session, instance_uid: str) -> RetrievalRequest | None:
    """Delete the oldest C-MOVE request for the instance, and return the newest, or None."""
    recent = RetrievalRequest.created_at > get_utc_now() - RETRIEVAL_LIFETIME
    query = select(RetrievalRequest).where(RetrievalRequest.instance_uid == instance_uid, recent)
    requests = session.scalars(query.order_by(RetrievalRequest.id)).all()
    if not requests:
        return None
    session.delete(requests[0])
    return requests[-1]
