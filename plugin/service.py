"""The composition root of the service. Start-up is the same after a crash as after a clean stop."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import structlog

from dicom_listener.commitment import CommitmentReport
from dicom_listener.negotiation import RefusedContext
from dicom_listener.server import DicomServer
from dicom_listener.store_handler import Chunks
from monai_bundle.inference.manifest import Bundle
from plugin import __version__, registry
from plugin.adt.receiver import AdtReceiver
from plugin.adt.server import MllpServer
from plugin.audit.forwarding import AuditForwarder
from plugin.core.events import EventType, Principal, PrincipalType
from plugin.core.settings import Settings
from plugin.database.audit_chain import record_event
from plugin.delivery.destinations import register_destinations
from plugin.delivery.dicom_transport import DicomTransport
from plugin.delivery.receipts import record_commitment
from plugin.delivery.record_worker import RecordWorker
from plugin.delivery.worker import DeliveryWorker
from plugin.monitoring.refused_contexts import RefusedContextRecorder
from plugin.pipeline.deduplication import DeduplicationStage
from plugin.pipeline.fingerprinting import FingerprintStage
from plugin.pipeline.ingest import Ingestor
from plugin.pipeline.reporting import ReportStage
from plugin.pipeline.retention import RetentionStage
from plugin.pipeline.scoring import ScoringExecutor, ScoringStage
from plugin.runtime.dask_cluster import DaskCluster
from plugin.runtime.leader_election import LeaderElection
from plugin.runtime.polling_loop import PollingLoop
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation
from plugin.web.app import create_app
from plugin.web.context import ServiceContext
from plugin.web.server import WebServer

_SHUTDOWN_TIMEOUT_SECONDS = 4
_REJECTION_EVENT_INTERVAL_SECONDS = 60

log = structlog.get_logger()


def open_configured_bundle(settings: Settings) -> Bundle | None:
    """Return the bundle of the `bundle` setting, or None. Raise if it is a demonstration model."""
    bundle = Bundle.open(settings.bundle) if settings.bundle else None
    if bundle:
        registry.reject_demonstration(bundle)
    return bundle


class Service:
    """The DICOM server, the web server, the worker pool and the pipeline's polling loops.

    It implements `ServerCallbacks`. `dicom_port` and `web_port` are 0 until `run` binds them.
    """

    def __init__(self, installation: Installation, configured_bundle: Bundle | None) -> None:
        self._installation = installation
        self._configured_bundle = configured_bundle
        self._election = LeaderElection(installation)
        self._ingestor = Ingestor(
            installation, self._create_wake_callback("scoring"), self._election.name
        )
        self._loops: dict[str, PollingLoop] = {}
        self._rejection_times: dict[str, float] = {}
        self._context_recorder = RefusedContextRecorder(installation.database)
        self.dicom_port = self.web_port = 0

    @contextmanager
    def run(self) -> Iterator[None]:
        """Run for the duration of the context. The servers stop first, then the pipeline."""
        installation = self._installation
        settings = installation.settings
        with ExitStack() as stack:
            stack.callback(log.info, "service_stopped")
            workers = stack.enter_context(WorkerPool(settings.scoring))
            scoring_executor: ScoringExecutor = workers
            if settings.scoring.cluster:
                scoring_executor = stack.enter_context(
                    closing(DaskCluster(settings.scoring, workers))
                )
            bundle = self._load_model(workers)
            commitment_ae_titles = [
                destination.ae_title
                for destination in settings.destinations
                if destination.storage_commitment and destination.ae_title
            ]
            context = ServiceContext(
                installation, self._ingestor, workers, self._is_healthy, self._wake_pipeline
            )
            web_server = WebServer(create_app(context), settings.web)
            dicom_server = DicomServer(settings.listener, self, commitment_ae_titles)
            adt_servers = self._create_adt_servers()
            self.dicom_port, self.web_port = dicom_server.port, web_server.port
            model_hash = bundle and bundle.hash
            with installation.database.begin_write() as session:
                record_event(
                    session, EventType.SERVICE_STARTED, version=__version__, model=model_hash
                )
            register_destinations(installation)
            self._election.send_heartbeat()

            self._loops = self._create_loops(workers, scoring_executor)
            stack.callback(self._stop_loops)
            for loop in self._loops.values():
                loop.start()
            servers: list[DicomServer | WebServer | MllpServer] = [dicom_server, web_server]
            for server in (*servers, *adt_servers):
                server.start()
                stack.callback(server.stop)
            log.info(
                "service_started",
                dicom_port=self.dicom_port,
                web_port=self.web_port,
                model=model_hash,
            )
            yield

    def store_object(self, chunks: Chunks, calling_ae_title: str, address: str) -> None:
        """Store a received DICOM file durably."""
        self._ingestor.store_object(chunks, calling_ae_title, address)

    def record_commitment(self, commitment: CommitmentReport) -> None:
        """Record a destination's storage commitment report."""
        record_commitment(self._installation, commitment)

    def record_rejected_association(self, calling_ae_title: str, address: str, reason: str) -> None:
        """Log the rejection, and record at most one audit event per minute for each `address`.

        The limit prevents unknown peers from filling the database.
        """
        log.warning("caller_refused", caller=calling_ae_title, address=address, reason=reason)
        now = time.monotonic()
        self._rejection_times = {
            peer_address: rejected_at
            for peer_address, rejected_at in list(self._rejection_times.items())
            if now - rejected_at < _REJECTION_EVENT_INTERVAL_SECONDS
        }
        if address not in self._rejection_times:
            self._rejection_times[address] = now
            with self._installation.database.begin_write() as session:
                record_event(
                    session,
                    EventType.CALLER_REFUSED,
                    principal=Principal(PrincipalType.SENDER, calling_ae_title),
                    address=address,
                    reason=reason,
                )

    def record_refused_contexts(
        self, calling_ae_title: str, address: str, contexts: list[RefusedContext]
    ) -> None:
        """Log and audit the presentation contexts that an association was refused."""
        self._context_recorder.record_refusal(calling_ae_title, address, contexts)

    def _load_model(self, workers: WorkerPool) -> Bundle | None:
        """Load and return the active bundle, if any, so that a load error prevents start-up."""
        if self._configured_bundle:
            workers.load_model(self._configured_bundle)
        registry.apply_configured_bundle(self._installation, self._configured_bundle)
        with self._installation.database.begin_read() as session:
            bundle = registry.get_active_bundle(self._installation, session)
        if bundle:
            workers.load_model(bundle)
        return bundle

    def _create_adt_servers(self) -> list[MllpServer]:
        """Return the ADT listener, or nothing if it is not configured."""
        if (config := self._installation.settings.adt) is None:
            return []
        wake_reporting = self._create_wake_callback("reporting")
        receiver = AdtReceiver(self._installation.database, config, wake_reporting)
        return [MllpServer(config, receiver, self.record_rejected_association)]

    def _create_loops(
        self, workers: WorkerPool, scoring_executor: ScoringExecutor
    ) -> dict[str, PollingLoop]:
        """Return the loops by name. Each stage wakes the stages that it may create work for."""
        installation = self._installation
        retention_days = installation.settings.retention_days
        ae_title = installation.settings.listener.ae_title
        create_callback = self._create_wake_callback
        destinations = installation.settings.destinations
        archives = {d.key: DicomTransport(d, ae_title) for d in destinations if not d.is_record}
        delivery_loops = [
            RecordWorker(installation, destination, archives, workers).loop
            if destination.is_record
            else DeliveryWorker(installation, destination, archives[destination.key], workers).loop
            for destination in destinations
        ]
        leader_loops = [
            DeduplicationStage(installation, workers, create_callback("scoring", "reporting")).loop,
            ReportStage(
                installation,
                workers,
                create_callback("scoring", *(loop.name for loop in delivery_loops)),
            ).loop,
            FingerprintStage(installation, workers).loop,
            *delivery_loops,
            *([RetentionStage(installation, retention_days).loop] if retention_days else []),
        ]
        if atna := installation.settings.atna:
            leader_loops.append(AuditForwarder(installation, atna).loop)
        for loop in leader_loops:
            loop.set_run_condition(lambda: self._election.is_leader)
        scoring_loop = ScoringStage(
            installation, scoring_executor, self._election, create_callback("reporting")
        ).loop
        return {loop.name: loop for loop in (self._election.loop, scoring_loop, *leader_loops)}

    def _create_wake_callback(self, *names: str) -> Callable[[], None]:
        def wake() -> None:
            for name in self._loops.keys() & names:
                self._loops[name].wake()

        return wake

    def _wake_pipeline(self) -> None:
        for loop in self._loops.values():
            loop.wake()

    def _is_healthy(self) -> bool:
        return all(loop.healthy for loop in self._loops.values())

    def _stop_loops(self) -> None:
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for loop in self._loops.values():
            loop.stop()
        for loop in self._loops.values():
            loop.join(deadline - time.monotonic())
        self._election.resign()
