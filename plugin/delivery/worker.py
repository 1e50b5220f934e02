"""Sending the outbox. Each destination has its own thread, so an outage delays no other."""

import time
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial

import structlog
from pydicom.uid import generate_uid
from sqlalchemy import and_, select, update

from dicom_listener.client.store import StoreResponse
from dicom_listener.errors import PeerError
from plugin.core import metrics
from plugin.core.errors import DamagedFileError
from plugin.core.events import EventType
from plugin.core.settings import DestinationConfig
from plugin.core.spool_file import SpoolFile
from plugin.database.outbox_queries import DELIVERIES_WITH_STUDY, IS_HELD
from plugin.database.tables import (
    Delivery,
    DeliveryState,
    KnownDestination,
    get_utc_now,
)
from plugin.delivery import outbox, presence, receipts
from plugin.delivery.send_check import SENDABLE_DELIVERIES, claim_delivery
from plugin.delivery.transport import Transport
from plugin.delivery.withdrawal import WithdrawalProcessor
from plugin.reports.report_data import EncodedObject
from plugin.runtime.backoff import CLOCK_TOLERANCE, Backoff
from plugin.runtime.polling_loop import PollingLoop
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation

_BATCH_SIZE = 24
_OUTAGE_BACKOFF = Backoff(1, 120)
_IS_UNTRIED = and_(Delivery.failure_count == 0, Delivery.state == DeliveryState.PENDING)

log = structlog.get_logger()


class DeliveryWorker:
    """Sends one destination's deliveries through `transport`, and processes its tasks."""

    def __init__(
        self,
        installation: Installation,
        destination: DestinationConfig,
        transport: Transport,
        workers: WorkerPool,
    ) -> None:
        self._installation = installation
        self._destination = destination
        self._transport = transport
        self._presence = presence.PresenceChecker(installation, destination, transport)
        self._withdrawals = WithdrawalProcessor(installation, destination, transport, workers)
        self._outage_count = 0
        self._paused_until = 0.0
        self._retry_count: int | None = None
        self.loop = PollingLoop(f"delivery to {destination.key}", self._run_step)

    def _run_step(self) -> float | None:
        batch, pause_seconds = self._select_batch()
        if timed_out_ids := [d.id for d in batch if d.state is DeliveryState.STORED]:
            receipts.record_commitment_timeouts(
                self._installation, self._destination, timed_out_ids
            )
        elif batch:
            self._send_batch(batch)
        if pause_seconds > 0:
            return 0 if batch else pause_seconds
        has_more_work = self._process_tasks()
        return 0 if batch or has_more_work else None

    def _process_tasks(self) -> bool:
        """Run the next task and the queries that are due. Return False if there was no work."""
        has_more_work = self._withdrawals.process_next_task()
        try:
            self._presence.check_new_studies()
            has_more_work |= self._presence.requeue_lost_results()
        except PeerError as error:
            self._start_pause(str(error))
        return has_more_work

    def _select_batch(self) -> tuple[list[Delivery], float]:
        """Return the deliveries to try, and the seconds left of the pause after an outage.

        During a pause only new objects are tried: one bad object can look like an outage.
        """
        key, current_time = self._destination.key, get_utc_now()
        commitment_timeout = timedelta(seconds=self._destination.commitment_seconds)
        awaits_commitment = and_(
            Delivery.state == DeliveryState.STORED,
            Delivery.due_at.between(
                current_time, current_time + commitment_timeout + CLOCK_TOLERANCE
            ),
        )
        is_due = receipts.FAILURE_BACKOFF.build_due_condition(
            Delivery.due_at, Delivery.failure_count
        )
        with self._installation.database.begin_read() as session:
            retry_count = session.scalar(select(KnownDestination.retry_count).filter_by(key=key))
            if retry_count != self._retry_count:
                self._retry_count, self._paused_until = retry_count, 0.0
            pause_seconds = self._paused_until - time.monotonic()
            condition = (
                _IS_UNTRIED if pause_seconds > 0 else _IS_UNTRIED | (is_due & ~awaits_commitment)
            )
            query = SENDABLE_DELIVERIES.where(Delivery.destination == key, condition)
            query = query.order_by(Delivery.due_at, Delivery.id).limit(_BATCH_SIZE)
            return list(session.scalars(query)), pause_seconds

    def _send_batch(self, batch: list[Delivery]) -> None:
        unsent_ids = [delivery.id for delivery in batch]
        studies = {delivery.object.report.study for delivery in batch}
        class_uids = {delivery.object.class_uid for delivery in batch}
        stored: dict[int, EncodedObject] = {}
        responses = []
        try:
            listings = self._presence.check_studies(studies)
            with closing(self._transport.create_connection(class_uids)) as connection:
                for delivery in batch:
                    connection.ensure_connection()
                    if encoded := self._claim_object(delivery, listings):
                        responses.append(response := connection.send_object(encoded))
                        self._record_response(delivery, response)
                        if response.stored:
                            stored[delivery.id] = encoded
                    unsent_ids.remove(delivery.id)
            if stored and self._destination.storage_commitment:
                self._request_commitment(stored)
        except PeerError as error:
            self._record_outage(unsent_ids or [*stored], str(error))
            return
        if any(response.conclusive for response in responses):
            self._outage_count, self._paused_until = 0, 0.0
        elif responses:
            self._start_pause(responses[-1].description)
        # A destination that had none of a study's images lists it now.
        unlisted = [study for study in studies if stored and listings.get(study.uid) == []]
        with suppress(PeerError):
            self._presence.check_studies(unlisted)

    def _claim_object(
        self, delivery: Delivery, listings: presence.ListingsByUid
    ) -> EncodedObject | None:
        """Return the delivery's object, or None if it cannot be read or may not be sent now."""
        if (encoded := self._read_object(delivery)) is None:
            return None
        with self._installation.database.begin_write() as session:
            return encoded if claim_delivery(session, delivery.id, encoded, listings) else None

    def _read_object(self, delivery: Delivery) -> EncodedObject | None:
        """Return the delivery's object, or record the failure to read it and return None."""
        result = delivery.object
        file = SpoolFile(self._installation.spool.get_path(result.file), result.sha256)
        try:
            return EncodedObject(outbox.get_reference(result), file.verify().read_bytes())
        except DamagedFileError as error:
            error_message = str(error)
        except OSError as error:
            error_message = f"its file in the spool cannot be read: {error.strerror}"
        self._record_response(delivery, StoreResponse(False, error_message))
        return None

    def _record_response(self, delivery: Delivery, response: StoreResponse) -> None:
        receipts.record_store_response(self._installation, self._destination, delivery, response)

    def _request_commitment(self, stored: dict[int, EncodedObject]) -> None:
        transaction_uid, database = generate_uid(None), self._installation.database
        # Recorded first, because the commitment report may arrive before the request returns.
        receipts.record_commitment_request(self._installation, stored, transaction_uid)
        if self._transport.request_commitment(
            transaction_uid,
            [*stored.values()],
            partial(receipts.record_commitment, self._installation),
            partial(self._is_awaiting_commitment, transaction_uid),
        ):
            return
        with database.begin_write() as session:
            for delivery_id in stored:
                delivery = session.get_one(Delivery, delivery_id)
                if delivery.state is DeliveryState.STORED:
                    receipts.record_delivered(
                        session, delivery, "stored; it has no storage commitment"
                    )

    def _is_awaiting_commitment(self, transaction_uid: str) -> bool:
        return not self.loop.stopping and receipts.is_commitment_pending(
            self._installation, transaction_uid
        )

    def _start_pause(self, error_message: str) -> None:
        """Pause the retries. A running pause is not extended, because its end has been shown."""
        if time.monotonic() >= self._paused_until:
            self._outage_count += 1
            delay = _OUTAGE_BACKOFF.get_delay(self._outage_count)
            self._paused_until = time.monotonic() + delay.total_seconds()
        key = self._destination.key
        log.warning(
            "destination_down", destination=key, cause=error_message, tries=self._outage_count
        )

    def _record_outage(self, delivery_ids: list[int], error_message: str) -> None:
        """Audit each delivery once for each new error, so that a long outage adds few events."""
        self._start_pause(error_message)
        current_time = get_utc_now()
        retry_at = current_time + timedelta(seconds=self._paused_until - time.monotonic())
        metrics.failure_counter.labels("delivery").inc()
        has_new_error = Delivery.id.in_(delivery_ids) & (Delivery.response != error_message)
        affected = DELIVERIES_WITH_STUDY.where(
            ~IS_HELD,
            Delivery.destination == self._destination.key,
            Delivery.due_at.is_not(None),
            has_new_error | _IS_UNTRIED,
        )
        with self._installation.database.begin_write() as session:
            for delivery in session.scalars(affected.limit(10 * _BATCH_SIZE)).all():
                delivery.failure_count += 1
                receipts.record_response(
                    session, EventType.DELIVERY_FAILED, delivery, error_message
                )
            # The attempt to connect was for every delivery that is due.
            due_deliveries = DELIVERIES_WITH_STUDY.with_only_columns(Delivery.id).where(
                Delivery.destination == self._destination.key,
                Delivery.state == DeliveryState.PENDING,
                Delivery.failure_count > 0,
                (Delivery.due_at <= current_time) | Delivery.id.in_(delivery_ids),
                ~IS_HELD,
            )
            session.execute(
                update(Delivery)
                .where(Delivery.id.in_(due_deliveries))
                .values(attempted_at=current_time, due_at=retry_at)
            )
