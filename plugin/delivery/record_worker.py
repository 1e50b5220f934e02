"""Sending the outbox of an HL7 or FHIR destination."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import override

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_listener.errors import PeerError
from plugin.core.events import SERVICE
from plugin.core.records import RecordContent
from plugin.core.settings import DestinationConfig
from plugin.database.tables import ArchivedStudy, Delivery, Study, TaskType
from plugin.delivery import outbox, presence, record_envelopes, tasks
from plugin.delivery.record_transport import MESSAGE_ADAPTER, RecordTransport
from plugin.delivery.record_withdrawal import process_record_task
from plugin.delivery.send_check import SENDABLE_DELIVERIES, claim_delivery
from plugin.delivery.transport import Transport
from plugin.delivery.worker import DeliveryWorker
from plugin.records.message import RecordMessage
from plugin.reports.report_data import EncodedObject
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation

_CHANGED_IN_PACS = (
    "{} no longer has this study with these patient details. Have the PACS send it again, run "
    "backfill, or withdraw it"
)


class RecordWorker(DeliveryWorker):
    """A DeliveryWorker that confirms each patient, and adds each message's envelope.

    `archives` has the transport of each DICOM destination by key, for the check before sending.
    """

    def __init__(
        self,
        installation: Installation,
        destination: DestinationConfig,
        archives: Mapping[str, Transport],
        workers: WorkerPool,
    ) -> None:
        super().__init__(installation, destination, RecordTransport(destination), workers)
        self._archives = {
            each.key: presence.PresenceChecker(installation, each, archives[each.key])
            for each in installation.settings.destinations
            if each.key in archives
        }

    @override
    def _process_tasks(self) -> bool:
        return process_record_task(self._installation, self._destination.key)

    @override
    def _send_batch(self, batch: list[Delivery]) -> None:
        studies = {each.object.report.study for each in batch if not each.task_id}
        listings = self._query_archives(studies)
        with self._installation.database.begin_write() as session:
            query = SENDABLE_DELIVERIES.where(Delivery.id.in_(each.id for each in batch))
            for delivery in session.scalars(query.where(Delivery.task_id.is_(None))).all():
                self._confirm_patient(session, delivery, listings)
            sendable_ids = {delivery.id for delivery in session.scalars(query)}
        if sendable := [delivery for delivery in batch if delivery.id in sendable_ids]:
            super()._send_batch(sendable)

    @override
    def _claim_object(
        self, delivery: Delivery, listings: presence.ListingsByUid
    ) -> EncodedObject | None:
        if (encoded := self._read_object(delivery)) is None:
            return None
        content = RecordContent.model_validate_json(encoded.content)
        uid = encoded.reference.uid
        with self._installation.database.begin_write() as session:
            if not claim_delivery(session, delivery.id, encoded, listings):
                return None
            current = session.get_one(Delivery, delivery.id)
            # After a refusal the envelope is built again, because the settings may have changed.
            if current.envelope is None or not (delivery.task_id or delivery.maybe_stored):
                study = current.object.report.study
                authority = record_envelopes.get_authority(study, self._destination)
                current.envelope = record_envelopes.build_envelope(current, content, authority)
            message = RecordMessage(uid, current.envelope, content)
        return encoded._replace(content=MESSAGE_ADAPTER.dump_json(message))

    def _query_archives(self, studies: Collection[Study]) -> dict[str, presence.ListingsByUid]:
        """Return the listings by destination key, of the archives that have listed a study before.

        An unreachable archive is omitted, so that its outage does not stop this destination.
        """
        query = select(ArchivedStudy.destination).where(
            ArchivedStudy.study_id.in_(study.id for study in studies)
        )
        with self._installation.database.begin_read() as session:
            keys = self._archives.keys() & set(session.scalars(query))
        listings = {}
        for key in keys:
            with suppress(PeerError):
                listings[key] = self._archives[key].check_studies(studies)
        return listings

    def _confirm_patient(
        self, session: Session, delivery: Delivery, listings: dict[str, presence.ListingsByUid]
    ) -> None:
        """Cancel the delivery and open a task, unless its patient is identified and unchanged."""
        study, destination = delivery.object.report.study, self._destination
        problem = record_envelopes.find_identity_problem(study, destination)
        if problem := problem or self._find_archive_change(session, study, listings):
            outbox.cancel_deliveries(session, [delivery], SERVICE)
            task = tasks.open_task(session, TaskType.UNCONFIRMED_PATIENT, study, destination.key)
            task.error_message = problem
        else:
            record_envelopes.withdraw_misfiled_records(session, study, destination)

    def _find_archive_change(
        self, session: Session, study: Study, listings: dict[str, presence.ListingsByUid]
    ) -> str | None:
        """Return which archive has removed or corrected the study, other than by ADT, or None."""
        known_keys = tasks.list_task_destinations(session, study, TaskType.REMOVED_STUDY)
        for key in self._archives:
            listed = listings.get(key, {}).get(study.uid)
            if listed is None:
                has_changed = key in known_keys
            else:
                has_changed = presence.has_listing_changed(
                    session, key, study, listed
                ) and not presence.is_listing_behind_updates(session, key, study, listed)
            if has_changed:
                return _CHANGED_IN_PACS.format(key)
        return None
