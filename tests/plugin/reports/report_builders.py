"""Builders of ReportData and its objects from constructed results, without a trained bundle."""

import io
from dataclasses import replace
from datetime import UTC, datetime

import pydicom
from pydicom.uid import generate_uid

from dicom_listener.header import read_header
from monai_bundle.core.anatomy import Light, Site
from monai_bundle.core.results import FrameResult, Region
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.inference.evidence import AttachedTest
from monai_bundle.inference.manifest import Finding, Manifest, Performance, compute_file_digest
from monai_bundle.inference.scope import STOMACH_IN_WHITE_LIGHT
from plugin.core.annotations import StudyAnnotation
from plugin.core.result_types import ResultType
from plugin.core.settings import ResultsConfig
from plugin.core.spool_file import SpoolFile
from plugin.reports.build import build_object
from plugin.reports.report_data import (
    InstanceReference,
    ReportData,
    ReportSource,
    SeriesAssignment,
    Signature,
)
from testkit import dicom

DEFAULT_TYPES = ResultsConfig().enabled_types
PERFORMANCE = Performance(
    patients=80, auc=0.9, auc_interval=(0.8, 0.95), sensitivity=0.85, specificity=0.8
)


def build_test(name="North", failures=(), **updates):
    return AttachedTest(
        name=name,
        created_at=datetime(2027, 1, 2, tzinfo=UTC),
        model_hash="",
        data_digest=name,
        positive_patients=30,
        negative_patients=50,
        performance=PERFORMANCE,
        failures=failures,
        conclusive=True,
    ).model_copy(update=updates)


def build_manifest(scope, **updates):
    return Manifest(
        finding=Finding.from_label("atrophic"),
        profile="default",
        decision_config=DecisionConfig().apply_scope(scope, is_atrophy=True),
        scope=scope,
        checks_site=False,
        demonstration=False,
        cross_validated=False,
        cross_validation_failures=("too few patients",),
        performance=PERFORMANCE,
        site_performance=dict.fromkeys(scope.stomach_parts, PERFORMANCE),
        files={},
    ).model_copy(update=updates)


def build_results(site, *probabilities):
    """Return a result at `site` for each probability. None gives a frame that is too dark."""
    return [
        _build_result(probability).model_copy(update={"site": site and Site(site)})
        for probability in probabilities
    ]


def _build_result(probability):
    if probability is None:
        return FrameResult.from_rejection("too dark")
    regions = [Region(x=x, y=100, size=128, probability=probability) for x in (100, 150, 400)]
    outcome = DecisionConfig().image.classify_probability(probability)
    return FrameResult(outcome=outcome, probability=probability, regions=regions)


def build_excluded_results(site, count, reason=None):
    """Return `count` results that are out of scope for the light `reason`, or else for `site`."""
    result = FrameResult.from_rejection(reason or site)
    light = Light.ENHANCED if reason else Light.WHITE
    updates = {"site": Site(site), "light": light, "in_scope": False}
    return [result.model_copy(update=updates)] * count


def build_study_data(
    directory, results, image=None, scope=STOMACH_IN_WHITE_LIGHT, **manifest_updates
):
    """Return ReportData with one image for each of `results`. All have the pixels of `image`."""
    path = dicom.save_dataset(image or dicom.build_study(1)[0], directory / "source.dcm")
    header = read_header(path)
    file = SpoolFile(path, compute_file_digest(path))
    return ReportData(
        study_uid=header.study_uid,
        patient_study_attributes=header.patient_study_attributes,
        sources=[
            ReportSource(
                InstanceReference(header.class_uid, header.series_uid, generate_uid()),
                1,
                number,
                1,
                file,
                [result],
            )
            for number, result in enumerate(results, 1)
        ],
        manifest=build_manifest(scope, **manifest_updates),
        model_hash="0123456789abcdef" * 4,
        version=1,
        created_at=datetime.now().astimezone(),
        series=SeriesAssignment(
            {result_type: generate_uid() for result_type in ResultType}, 1, datetime(2020, 1, 1)
        ),
        predecessors={},
    )


def sign_report(report_data, labels=None, **annotation):
    """Return a signed copy. `labels` holds a FrameLabel by instance number."""
    frame_labels = {
        (report_data.sources[number - 1].reference.uid, 1): label
        for number, label in (labels or {}).items()
    }
    signature = Signature("Reviewer", "Hospital", StudyAnnotation(**annotation), frame_labels)
    return replace(report_data, signature=signature)


def build_dataset(report_data, result_type=ResultType.TEXT):
    return pydicom.dcmread(io.BytesIO(build_object(report_data, result_type).content))


def build_datasets(report_data):
    return [build_dataset(report_data, result_type) for result_type in DEFAULT_TYPES]


def build_report_text(report_data):
    return dicom.get_report_text(build_dataset(report_data))


def get_code_values(item, concept_name):
    """Return the value of each CODE item under `item` whose name has the code `concept_name`."""
    return [
        child.ConceptCodeSequence[0].CodeValue
        for child in dicom.iter_items(item, "CODE")
        if child.ConceptNameCodeSequence[0].CodeValue == concept_name
    ]
