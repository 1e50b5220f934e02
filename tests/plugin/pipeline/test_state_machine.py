"""A seeded state machine over corrections, resends, holds, withdrawals, signing and outages.

The invariant: no result leaves under an identity that Antrum has been told is wrong. The oracle
knows only what the PACS sent and what the administrator decided.
"""

import itertools
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from sqlalchemy import select

from plugin.core.events import SERVICE
from plugin.database import status
from plugin.database.tables import CURRENT_STATES, Study, get_deliveries
from plugin.pipeline import resolution
from plugin.review import signing
from testkit import dicom
from testkit.adt import build_adt, receive_adt
from testkit.pipeline import SIGNER, build_tiny_study, open_pipeline

exam_indices = st.sampled_from([0, 0, 1])
subsets = st.sampled_from([slice(None), slice(None), slice(1), slice(1, None), slice(0)])


def get_pixel_value(image):
    return image.PixelData[0]


class IdentityMachine(RuleBasedStateMachine):
    def __init__(self, bundles):
        super().__init__()
        self.bundles, self.stack = list(bundles), ExitStack()
        directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.pipeline = self.stack.enter_context(
            open_pipeline(directory, bundles[0], {"rejection_notes": True})
        )
        self.archive = self.pipeline.archive
        self.archive.before_store = self.check_stored_object
        self.archive.before_retrieve = self.record_image
        self.exams = [build_tiny_study((0, 1, 2), "A"), build_tiny_study((3, 4, 5), "B")]
        self.exams = [dicom.copy_all_with(exam, PatientBirthDate="19500101") for exam in self.exams]
        self.archive.objects += itertools.chain(*self.exams)
        self.correction_numbers = itertools.count()
        # The oracle.
        self.pixel_values = {}
        self.patients_by_pixel_value = {}
        self.names = {}
        self.replaced_names = set()
        self.withdrawn = set()
        self.rejected = set()
        self.kept_by_pixel_value = defaultdict(set)
        self.all_patients_by_pixel_value = defaultdict(set)
        receive = self.pipeline.receive_objects
        self.pipeline.receive_objects = lambda objects, **options: self.record_and_receive(
            objects, receive, **options
        )

    def record_image(self, image):
        if "PixelData" in image and (image.SOPInstanceUID, image.PatientID) not in self.rejected:
            pixel_value = self.pixel_values[image.SOPInstanceUID] = get_pixel_value(image)
            if self.patients_by_pixel_value.get(pixel_value) != image.PatientID:
                self.kept_by_pixel_value[pixel_value].clear()
            self.patients_by_pixel_value[pixel_value] = image.PatientID
            self.all_patients_by_pixel_value[pixel_value].add(image.PatientID)
            key = image.StudyInstanceUID, image.PatientID
            if (key, image.PatientName) not in self.replaced_names:
                self.names[key] = image.PatientName

    def record_and_receive(self, objects, receive, **options):
        for image in objects:
            self.record_image(image)
        receive(objects, **options)

    def check_stored_object(self, dataset):
        key = dataset.StudyInstanceUID, dataset.PatientID
        present = {(each.StudyInstanceUID, each.PatientID) for each in self.archive.objects}
        assert key in present or key not in self.archive.listed, "it re-creates a removed study"
        if dataset.SeriesDescription not in ("text", "outlines", "sheet"):
            return
        assert key not in self.withdrawn
        assert dataset.PatientName == self.names[key]
        for source in self.pipeline.workers.report_data_by_uid[dataset.SOPInstanceUID].sources:
            pixel_value = self.pixel_values[source.reference.uid]
            assert (source.reference.uid, dataset.PatientID) not in self.rejected
            assert dataset.PatientID in {
                self.patients_by_pixel_value[pixel_value],
                *self.kept_by_pixel_value[pixel_value],
            }

    def modify_exam(self, exam, *, new_uids, **attributes):
        """As in Orthanc, the results that the study holds are modified with its images."""
        images = self.exams[exam]
        stored = self.archive.remove_study(images[0].StudyInstanceUID)
        if new_uids:
            self.exams[exam] = dicom.assign_new_uids(images, **attributes)
        else:
            self.exams[exam] = dicom.copy_all_with(images, **attributes)
            results = [each for each in stored if "PixelData" not in each]
            stored = dicom.copy_all_with(results, **attributes)
        self.archive.objects += [*self.exams[exam], *([] if new_uids else stored)]

    def compare_pixels(self):
        """A copy under new UIDs is known only once its pixels have been decoded."""
        self.pipeline.run_until_idle("comparing", "scoring")

    @initialize(supports_queries=st.sampled_from([True, True, False]))
    def start_pipeline(self, supports_queries):
        self.archive.supports_queries = supports_queries
        self.pipeline.receive_objects(self.exams[0])

    @rule(exam=exam_indices, subset=subsets)
    def send_images(self, exam, subset):
        images = self.exams[exam][subset]
        has_new_uids = any(image.SOPInstanceUID not in self.pixel_values for image in images)
        self.pipeline.receive_objects(images)
        if has_new_uids or len({*self.pixel_values}) > len({*self.pixel_values.values()}):
            self.compare_pixels()

    @rule(exam=exam_indices, subset=subsets, new_uids=st.sampled_from([False, False, True]))
    def correct_name(self, exam, subset, new_uids):
        self.modify_exam(
            exam, new_uids=new_uids, PatientName=f"Name{next(self.correction_numbers)}^"
        )
        self.send_images(exam, subset)

    @rule(exam=exam_indices, subset=subsets, patient=st.sampled_from("ABC"), new_uids=st.booleans())
    def change_patient(self, exam, subset, patient, new_uids):
        name = f"Name{next(self.correction_numbers)}^"
        self.modify_exam(exam, new_uids=new_uids, PatientID=patient, PatientName=name)
        self.send_images(exam, subset)

    @rule(exam=exam_indices, resends_older=st.booleans())
    def correct_name_by_adt(self, exam, resends_older):
        """The message reaches Antrum first, and the PACS then applies it to the whole patient."""
        self.send_images(exam, slice(None))
        self.compare_pixels()
        older, number = self.exams[exam], next(self.correction_numbers)
        patient, name = older[0].PatientID, f"Name{number}^Updated"
        message = build_adt(ids=f"{patient}^^^HOSP", name=name)
        assert receive_adt(self.pipeline, message)[1] == "AA"
        for key in [key for key in self.names if key[1] == patient]:
            self.replaced_names.add((key, self.names[key]))
            self.names[key] = name
        self.pipeline.receive_objects(older if resends_older else [])
        self.pipeline.run_until_idle()
        for index, images in enumerate(self.exams):
            if images[0].PatientID == patient:
                self.modify_exam(index, new_uids=False, PatientName=name)

    @rule(exam=exam_indices)
    def reject_image(self, exam):
        if len(self.exams[exam]) > 1:
            image = self.exams[exam].pop()
            self.archive.objects = [each for each in self.archive.objects if each is not image]
            self.rejected.add((image.SOPInstanceUID, image.PatientID))
            # The note takes back this copy's claim, so a copy under an earlier patient stands.
            pixel_value = get_pixel_value(image)
            self.kept_by_pixel_value[pixel_value] |= self.all_patients_by_pixel_value[pixel_value]
            self.pipeline.receive_objects([dicom.build_iocm_note([image])])

    @precondition(lambda self: self.pipeline.get_holds())
    @rule(keep=st.sampled_from(["first", "second", "second"]))
    def resolve_hold(self, keep):
        self.compare_pixels()
        if not (open_holds := self.pipeline.get_holds()):
            return
        hold = open_holds[0]
        loser, winner = (hold.first_study, hold.second_study)[:: 1 if keep == "second" else -1]
        assert self.pipeline.resolve_hold(keep)
        if hold.first_image_id is None:
            self.withdrawn.add((loser.uid, loser.patient_id))
        if loser is not winner or keep == "second":
            self.withdrawn.discard((winner.uid, winner.patient_id))
            for patients in self.kept_by_pixel_value.values():
                patients.add(winner.patient_id)

    @rule(study_id=st.integers(1, 3))
    def withdraw_study(self, study_id):
        states = self.pipeline.get_states()
        if study_id <= len(states) and states[study_id - 1] not in ("withdrawn", "held", "failed"):
            study = self.pipeline.get_study(study_id)
            resolution.withdraw_by_uid(
                self.pipeline.installation, study.uid, study.patient_id, SERVICE
            )
            self.withdrawn.add((study.uid, study.patient_id))

    @rule(study_id=st.integers(1, 3))
    def sign_study(self, study_id):
        if study_id > len(self.pipeline.get_states()):
            return
        if self.pipeline.get_study(study_id).state == "withdrawn":
            return
        self.pipeline.save_review(study_id)
        with self.pipeline.harness.database.begin_read() as session:
            study = session.get_one(Study, study_id)
            obstacle = signing.find_signing_blocker(
                self.pipeline.installation, session, study, SIGNER
            )
        if obstacle is None:
            self.pipeline.sign_study(study_id)

    @precondition(lambda self: self.archive.available and self.archive.supports_queries)
    @rule(send=st.booleans())
    def run_backfill(self, send):
        self.pipeline.run_backfill(send=send)
        self.compare_pixels()

    @rule()
    def toggle_outage(self):
        self.archive.available = not self.archive.available
        self.pipeline.retry_deliveries()

    @rule()
    def switch_model(self):
        self.bundles.reverse()
        self.pipeline.activate_model(self.bundles[0])

    @rule(name=st.sampled_from(["comparing", "scoring", "reporting", "delivery"]))
    def run_step(self, name):
        self.pipeline.run_step(name)

    @rule(deliver=st.booleans())
    def run_pipeline(self, deliver):
        self.pipeline.run_until_idle(*(() if deliver else ("comparing", "scoring", "reporting")))

    def teardown(self):
        """Once the PACS has sent everything and is believed, each exam is under its patient."""
        with self.stack:
            self.archive.available = True
            self.pipeline.retry_deliveries()
            for exam in range(len(self.exams)):
                self.send_images(exam, slice(None))
            self.compare_pixels()
            while self.pipeline.get_holds():
                self.resolve_hold("second")
            self.pipeline.run_until_idle()
            with self.pipeline.harness.database.begin_read() as session:
                studies = session.scalars(select(Study)).all()
                for study in studies:
                    check_study(study)
                for images in self.exams:
                    self.check_exam(images, studies)

    def check_exam(self, images, studies):
        key = images[0].StudyInstanceUID, images[0].PatientID
        expected = {
            i.SOPInstanceUID for i in images if (i.SOPInstanceUID, key[1]) not in self.rejected
        }
        if not expected:
            return
        (study,) = [s for s in studies if (s.uid, s.patient_id) == key and s.state != "withdrawn"]
        assert expected <= {image.uid for image in study.images if image.state in CURRENT_STATES}
        assert study.patient_study_attributes["PatientName"] == images[0].PatientName
        assert study.status in ("delivered", "reviewed", "reopened")


def check_study(study):
    assert study.status == status.derive_status(study)
    signed = [bool(report.signed_by) for report in study.reports]
    assert signed == sorted(signed), "something automatic came after a signature"
    assert study.state in ("reported", "withdrawn")
    assert not any(delivery.due_at and not delivery.after_id for delivery in get_deliveries(study))
    if study.state == "reported":
        images = [image for image in study.images if image.state in CURRENT_STATES]
        assert {image.assessment.model_hash for image in images} == {study.conclusion.model_hash}
        assert len({image.uid for image in images}) == len(images) == study.conclusion.frames


def test_no_history_sends_a_result_under_a_wrong_identity(bundle, other_bundle, is_long_run):
    run_state_machine_as_test(
        lambda: IdentityMachine([bundle, other_bundle]),
        settings=settings(max_examples=400 if is_long_run else 10, stateful_step_count=25),
    )
