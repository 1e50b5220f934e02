"""The pipeline's stages, stepped one at a time against an archive in memory.

Scoring and building are stand-ins, so these tests cover states and identity, and run in
milliseconds. The database, the spool, decoding and every stage are real.
"""

from concurrent.futures import Future
from contextlib import closing, contextmanager
from io import BytesIO
from unittest.mock import patch

import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmread, uid
from sqlalchemy import select

from dicom_listener.client import store
from dicom_listener.errors import PeerError, QueryRefusedError
from monai_bundle.core.progress import ignore_progress
from monai_bundle.core.results import Fingerprint, FrameResult, Outcome, ScoredFrame
from monai_bundle.inference.manifest import Bundle
from plugin import registry
from plugin.core.annotations import StudyAnnotation
from plugin.core.events import SERVICE
from plugin.database import audit_chain
from plugin.database.status import derive_status
from plugin.database.tables import ChainHead, Study, User
from plugin.delivery import destinations, tasks
from plugin.delivery.record_worker import RecordWorker
from plugin.delivery.worker import DeliveryWorker
from plugin.operations.backfill import Backfill
from plugin.pipeline import holds, resolution
from plugin.pipeline.deduplication import DeduplicationStage
from plugin.pipeline.fingerprinting import FingerprintStage
from plugin.pipeline.ingest import Ingestor
from plugin.pipeline.reporting import ReportStage
from plugin.pipeline.scoring import ScoringStage
from plugin.reports.document import encode_dataset
from plugin.reports.evidence import build_evidence
from plugin.reports.report_data import InstanceReference
from plugin.review import signing
from plugin.review.reviews import ViewedState, save_review
from plugin.runtime import jobs
from plugin.runtime.leader_election import LeaderElection
from testkit import dicom
from testkit.harness import ServiceHarness

SIGNER = User(name="signer", full_name="Signer", blind=False)


def build_tiny_study(pixel_values=(0, 1, 2), patient="A", **attributes):
    """Return a study of tiny uncompressed images. Equal pixel_values give equal pixels."""
    frames = [np.full((8, 8, 3), pixel_value, np.uint8) for pixel_value in pixel_values]
    images = dicom.build_study(frames=frames, patient=patient, **attributes)
    return [
        dicom.build_uncompressed(image, pixels)
        for image, pixels in zip(images, frames, strict=True)
    ]


class InlineWorkers:
    worker_count = 1

    def __init__(self):
        self.report_data_by_uid = {}
        """The data of each built object, by its UID."""
        self.scored_frames_by_uid = {}
        """The ScoredFrame of each image. By default it is positive, with no site."""

    def submit(self, job, argument, *arguments):
        job = {
            jobs.build_result_object: self.build_object,
            jobs.build_notices: lambda notice: [self.build_object(notice, "notice")],
            jobs.fingerprint_file: self.fingerprint_file,
            jobs.classify_file: self.classify_file,
        }.get(job, job)
        future = Future()
        try:
            future.set_result(job(argument, *arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def load_model(self, bundle):
        pass

    def submit_scoring(self, bundle, file):
        return self.submit(self.score_file, file)

    def is_crash(self, error):
        return False

    def score_file(self, file):
        if classified := self.classify_file(file):
            return jobs.ScoredFile([self.get_scored_frame(file).result], *classified)
        return jobs.ScoredFile([FrameResult.from_read_error("it is damaged")])

    def classify_file(self, file):
        if fingerprint := self.fingerprint_file(file):
            classification = self.get_scored_frame(file).classification
            return jobs.ClassifiedFile(fingerprint, {1: classification} if classification else {})
        return None

    def get_scored_frame(self, file):
        if self.scored_frames_by_uid:
            return self.scored_frames_by_uid[dcmread(file.path).SOPInstanceUID]
        return ScoredFrame(FrameResult(outcome=Outcome.POSITIVE, probability=0.9))

    def fingerprint_file(self, file):
        digest = jobs.hash_pixels(file)
        return digest and Fingerprint(digest, {1: digest}, identifying=True)

    def build_object(self, report_data, result_type):
        reference = InstanceReference(
            uid.ComprehensiveSRStorage, uid.generate_uid(), uid.generate_uid()
        )
        (dataset,) = build_evidence(
            report_data.study_uid, report_data.patient_study_attributes, [reference]
        )
        dataset.Manufacturer, dataset.SeriesDescription, dataset.Modality = (
            "Antrum",
            result_type,
            "SR",
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        self.report_data_by_uid[reference.uid] = report_data
        return encode_dataset(dataset)


class MemoryArchive:
    """A Transport. Like Orthanc, it files each object under the patient that its header names."""

    def __init__(self):
        self.objects = []
        self.received = []
        self.available = self.supports_queries = True
        self.listed = set()
        """The study UIDs and patient IDs that it has returned for a query."""
        self.before_store = self.before_retrieve = lambda dataset: None

    def create_connection(self, class_uids):
        return self

    def ensure_connection(self):
        if not self.available:
            raise PeerError("the archive is down")

    def send_object(self, encoded):
        dataset = dcmread(BytesIO(encoded.content))
        self.before_store(dataset)
        self.objects.append(dataset)
        self.received.append(dataset)
        return store.StoreResponse(True, "stored")

    def close(self):
        pass

    @contextmanager
    def open_query(self):
        self.ensure_connection()
        if not self.supports_queries:
            raise QueryRefusedError("the archive offers no query")
        yield self.find_matches

    def find_matches(self, level, keys):
        matches = {}
        for stored in self.objects:
            if all(stored.get(keyword) == value for keyword, value in keys.items() if value):
                match = Dataset()
                match.update({keyword: stored.get(keyword, "") for keyword in keys})
                unique_key = {"STUDY": "PatientID", "SERIES": "SeriesInstanceUID"}.get(level)
                key = stored.StudyInstanceUID, stored.get(unique_key or "SOPInstanceUID")
                matches.setdefault(key, match)
        if level == "STUDY":
            self.listed |= matches.keys()
        return list(matches.values())

    def remove_study(self, study_uid):
        """Return its objects."""
        removed = [each for each in self.objects if each.StudyInstanceUID == study_uid]
        self.objects = [each for each in self.objects if each.StudyInstanceUID != study_uid]
        return removed


class SteppedPipeline:
    def __init__(self, harness, archive):
        self.harness, self.archive, self.workers = harness, archive, InlineWorkers()
        self.installation = installation = harness.installation
        self.destination = installation.settings.destinations[0]
        destinations.register_destinations(installation)
        self.stages = {
            "comparing": DeduplicationStage(installation, self.workers, lambda: None),
            "scoring": ScoringStage(
                installation, self.workers, LeaderElection(installation), lambda: None
            ),
            "fingerprinting": FingerprintStage(installation, self.workers),
            "reporting": ReportStage(installation, self.workers, lambda: None),
        }
        archives = {} if self.destination.is_record else {self.destination.key: archive}
        if archives:
            worker = DeliveryWorker(installation, self.destination, archive, self.workers)
            self.stages["delivery"] = worker
        for each in installation.settings.destinations:
            if each.is_record:
                self.stages[each.key] = RecordWorker(installation, each, archives, self.workers)

    def activate_model(self, bundle_path):
        bundle = Bundle.open(bundle_path)
        registry.add_model(self.installation, bundle, "test", SERVICE)
        registry.activate_model(self.installation, bundle, SERVICE)

    def receive_objects(self, objects, calling_ae_title="PACS", retrieval=None):
        for dataset in objects:
            Ingestor(self.installation).store_object(
                [dicom.encode_dataset(dataset)], calling_ae_title, "", retrieval=retrieval
            )

    def run_step(self, name):
        wait = self.stages[name]._run_step()
        with self.harness.database.begin_read() as session:
            for study in session.scalars(select(Study)):
                assert study.status == derive_status(study), "its status was not updated"
        return wait

    def run_until_idle(self, *names):
        """Step these stages, or all, until nothing more happens."""
        for _ in range(100):
            before = self.count_events()
            waits = [self.run_step(name) for name in (names or self.stages) for _ in range(2)]
            if self.count_events() == before and 0 not in waits:
                return self.get_states()
        raise AssertionError("the pipeline does not become idle")

    def deliver_images(self, images):
        """Have the archive store and forward `images`, and run the pipeline."""
        self.archive.objects += images
        self.receive_objects(images)
        return self.run_until_idle()

    def retry_deliveries(self):
        destinations.retry_deliveries(self.installation, self.destination.key, SERVICE)

    def run_backfill(self, *, send):
        archive = self.archive

        @contextmanager
        def open_archive(peer, server_config, store_object, move):
            def retrieve_instances(study_uid, series_uid, uids, count_arrivals):
                for dataset in archive.objects:
                    if dataset.SOPInstanceUID in uids:
                        archive.before_retrieve(dataset)
                        store_object([dicom.encode_dataset(dataset)])

            archive.ensure_connection()
            archive.retrieve_instances = retrieve_instances
            yield archive

        job = Backfill(self.installation, self.destination, SERVICE, send=send)
        with patch("plugin.operations.backfill.open_archive", open_archive):
            return job.run([{}], ignore_progress)

    def resolve_hold(self, keep, index=0):
        hold = self.get_holds()[index]
        return resolution.resolve_hold(
            self.installation, hold.id, resolution.ConflictResolution(keep), SERVICE
        )

    def save_review(self, study_id, labels=None, last_review_id=0, **annotation):
        revision = self.get_study(study_id).content_revision
        viewed_state = ViewedState(
            finding="atrophic",
            last_image_id=2**30,
            content_revision=revision,
            last_review_id=last_review_id,
        )
        findings = StudyAnnotation(**{"outcome": Outcome.NEGATIVE} | annotation)
        save_review(self.installation, study_id, SIGNER, viewed_state, findings, labels or {})

    def sign_study(self, study_id, **review):
        self.save_review(study_id, **review)
        revision = self.get_study(study_id).revision
        signing.sign_study(self.installation, self.workers, study_id, SIGNER, revision)

    def get_study(self, study_id):
        with self.harness.database.begin_read() as session:
            return session.get_one(Study, study_id)

    def get_states(self):
        with self.harness.database.begin_read() as session:
            return list(session.scalars(select(Study.status).order_by(Study.id)))

    def get_holds(self):
        with self.harness.database.begin_read() as session:
            found = holds.get_open_holds(session)
            for hold in found:
                hold.patient_ids = hold.first_study.patient_id, hold.second_study.patient_id
            return found

    def get_tasks(self):
        with self.harness.database.begin_read() as session:
            return tasks.get_open_tasks(session)

    def get_sent(self, *keywords):
        """Return the given attributes of each text report or notice that the archive received."""
        sent = (d for d in self.archive.received if d.SeriesDescription in ("text", "notice"))
        return [tuple(str(dataset.get(keyword)) for keyword in keywords) for dataset in sent]

    def get_report_data(self, index=-1):
        """Return the data of a text report, by default the last one that was sent."""
        reports = [d for d in self.archive.received if d.SeriesDescription == "text"]
        return self.workers.report_data_by_uid[reports[index].SOPInstanceUID]

    def count_events(self):
        with self.harness.database.begin_read() as session:
            return session.scalar(select(ChainHead.length))


@contextmanager
def open_pipeline(directory, bundle_path, destination=None, records=(), **settings):
    """Yield a pipeline with a PACS and the HL7 or FHIR destinations `records`.

    Its audit chain is verified afterwards.
    """
    destination = destination or {}
    if "protocol" not in destination:
        destination = {"ae_title": "PACS", "host": "127.0.0.1", "port": 1} | destination
    harness = ServiceHarness(
        directory, None, [destination, *records], {"quiet_seconds": 1e-6}, **settings
    )
    with closing(harness.database):
        pipeline = SteppedPipeline(harness, MemoryArchive())
        if bundle_path:
            pipeline.activate_model(bundle_path)
        yield pipeline
        with harness.database.begin_read() as session:
            assert audit_chain.verify_chain(session).error is None
