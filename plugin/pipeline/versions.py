"""Building the next version of a study's result."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile

from pydicom.uid import generate_uid
from sqlalchemy import and_, or_, select
from sqlalchemy.orm import Session

from monai_bundle.core.anatomy import FrameClassification
from monai_bundle.core.results import StudyResult
from monai_bundle.inference.manifest import Bundle, Manifest
from monai_bundle.inference.scope import Scope
from plugin.core.errors import ConflictError
from plugin.core.result_types import RecordType
from plugin.database.status import update_status
from plugin.database.tables import (
    Conclusion,
    Image,
    Report,
    ResultObject,
    Study,
    StudyState,
    get_utc_now,
)
from plugin.delivery import outbox
from plugin.delivery.recipients import list_destinations
from plugin.pipeline.sites import resolve_image_sites
from plugin.registry import find_manifest
from plugin.reports.report_data import (
    EncodedObject,
    InstanceReference,
    ReportData,
    ReportSource,
    SeriesAssignment,
    Signature,
)
from plugin.runtime import jobs
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation
from plugin.storage.transactions import write_with_files


def describe_version(
    installation: Installation,
    session: Session,
    study: Study,
    images: list[Image],
    bundle: Bundle,
    signature: Signature | None = None,
    incomplete: Report | None = None,
) -> ReportData:
    """Return the data of the study's next version, or of the objects that `incomplete` lacks."""
    result_types, created = installation.settings.results.enabled_types, get_utc_now().astimezone()
    earlier = [report for report in _get_lineage(session, study) if report is not incomplete]
    version = max((report.version for report in earlier), default=0) + 1
    record_types = _list_record_types(installation, session, study, is_signed=bool(signature))
    if incomplete:
        record_types = [each for each in record_types if each in incomplete.missing_types]
        result_types = [
            object_type for object_type in result_types if object_type in incomplete.missing_types
        ]
        version, created = incomplete.version, incomplete.created_at.astimezone()
    previous = {
        result.object_type: outbox.get_reference(result)
        for report in earlier
        if report.study.uid == study.uid
        for result in report.objects
    }
    classifications = resolve_image_sites(images)
    report_data = ReportData(
        study_uid=study.uid,
        patient_study_attributes=study.patient_study_attributes,
        sources=[_describe_source(installation, image, classifications[image]) for image in images],
        manifest=get_applied_manifest(bundle.manifest, images),
        model_hash=bundle.hash,
        version=version,
        created_at=created,
        series=SeriesAssignment(
            {object_type: generate_uid(None) for object_type in result_types}, version, created
        ),
        predecessors={
            object_type: previous[object_type]
            for object_type in result_types
            if object_type in previous
        },
        signature=signature,
        record_types=tuple(record_types),
    )
    return (
        report_data
        if signature
        else replace(report_data, series=_choose_series(installation, earlier, report_data))
    )


def get_applied_manifest(manifest: Manifest, images: Sequence[Image]) -> Manifest:
    """Return `manifest`, without its scope and rules by site if release 0.1.0 scored `images`."""
    if {image.assessment.scope for image in images if image.assessment} != {None}:
        return manifest
    return manifest.model_copy(
        update={
            "scope": Scope(),
            "decision_config": manifest.decision_config.apply_scope(
                Scope(), is_atrophy=manifest.finding.is_atrophy
            ),
            "measured_without_scope": False,
        }
    )


def build_objects(
    installation: Installation, workers: WorkerPool, report_data: ReportData
) -> tuple[list[ResultObject], dict[str, BaseException]]:
    """Return the objects that could be built, and the error for each other kind.

    Raises the first error if none could. The files are large, so they are written before the
    transaction that records them; pass them to `lock_study_revision`.
    """
    result_types: list[str] = [*report_data.series.uids, *report_data.record_types]
    # The last ones take longest, so they start first.
    building: dict[str, Future[EncodedObject]] = {
        object_type: workers.submit(jobs.build_result_object, report_data, object_type)
        for object_type in reversed(report_data.series.uids)
    }
    for record_type in report_data.record_types:
        building[record_type] = workers.submit(jobs.build_record_object, report_data, record_type)
    errors = {
        object_type: error
        for object_type in result_types
        if (error := building[object_type].exception())
    }
    if errors and len(errors) == len(result_types):
        raise next(iter(errors.values()))
    objects: list[ResultObject] = []
    try:
        for object_type in (
            object_type for object_type in result_types if object_type not in errors
        ):
            objects.append(
                outbox.store_object(installation, object_type, building[object_type].result())
            )
    except OSError:
        for result in objects:
            installation.spool.remove_file(result.file)
        raise
    return objects, errors


def describe_objects(objects: Sequence[ResultObject]) -> dict[str, dict[str, str]]:
    """Return each object's UID and SHA-256 by its kind, for an audit event."""
    return {result.object_type: {"uid": result.uid, "sha256": result.sha256} for result in objects}


def describe_errors(errors: dict[str, BaseException]) -> str:
    """Return a study's note for the objects that could not be built."""
    return "; ".join(
        f"its {object_type} failed: {error!r}" for object_type, error in errors.items()
    )


@contextmanager
def lock_study_revision(
    installation: Installation, snapshot: Study, objects: Collection[ResultObject] = ()
) -> Iterator[tuple[Session, Study]]:
    """Yield a write transaction, or raise ChangedError if the study is no longer as `snapshot`.

    On any error, the files of the new `objects` are removed.
    """
    with write_with_files(installation, [result.file for result in objects]) as session:
        study = session.get_one(Study, snapshot.id)
        if study.revision != snapshot.revision or study.held:
            raise ConflictError("The study has changed in the meantime. Reload it.")
        update_status(session, study)
        study.revision += 1
        yield session, study


def _list_record_types(
    installation: Installation, session: Session, study: Study, *, is_signed: bool
) -> list[RecordType]:
    """Return what the study's record destinations need. The plain one outlasts retention."""
    destinations = list_destinations(installation, session, study, is_signed=is_signed)
    if any(destination.attach_pdf for destination in destinations):
        return [RecordType.PLAIN, RecordType.WITH_PDF]
    return [RecordType.PLAIN] if any(each.is_record for each in destinations) else []


def _describe_source(
    installation: Installation, image: Image, classifications: Mapping[int, FrameClassification]
) -> ReportSource:
    assessment = image.assessment
    # Release 0.1.0 counted exact copies, and its stored conclusion must be reproduced.
    frame_digests = image.frame_digests if assessment and assessment.scope else {}
    return ReportSource(
        reference=InstanceReference(image.class_uid, image.series_uid, image.uid),
        series_number=image.series_number,
        instance_number=image.instance_number,
        frame_count=image.frame_count,
        file=installation.get_image_file(image),
        results=assessment.compute_results(classifications) if assessment else [],
        frame_digests={int(number): digest for number, digest in frame_digests.items()},
    )


def _get_lineage(session: Session, study: Study) -> list[Report]:
    """Return the reports of the study and of the withdrawn ones that it replaces, oldest first."""
    studies, pending = {study}, [study]
    while pending:
        successor = pending.pop()
        same_uid = and_(Study.uid == successor.uid, Study.state == StudyState.WITHDRAWN)
        query = select(Study).where(or_(same_uid, Study.successor_id == successor.id))
        pending += set(session.scalars(query)) - studies
        studies.update(pending)
    return sorted((report for each in studies for report in each.reports), key=lambda r: r.id)


def _choose_series(
    installation: Installation, earlier: list[Report], report_data: ReportData
) -> SeriesAssignment:
    """Versions share a series only while they agree: OHIF shows a series' first text alone."""

    def summarise_version(
        manifest: Manifest, result: Conclusion | StudyResult
    ) -> tuple[object, ...]:
        site_outcomes = {site: site_result.outcome for site, site_result in result.sites.items()}
        return manifest.finding, manifest.validated, result.outcome, site_outcomes

    def is_consistent(report: Report) -> bool:
        manifest = (
            None if report.obsolete else find_manifest(installation, report.conclusion.model_hash)
        )
        expected = summarise_version(report_data.manifest, report_data.conclusion)
        return (
            manifest is not None
            and not manifest.attached.has_test_since(report.created_at)
            and summarise_version(manifest, report.conclusion) == expected
        )

    agreeing = list(takewhile(is_consistent, reversed(earlier)))
    if not agreeing:
        return report_data.series
    used = {
        result.object_type: result.series_uid for report in agreeing for result in report.objects
    }
    uids = {
        object_type: used.get(object_type, new_uid)
        for object_type, new_uid in report_data.series.uids.items()
    }
    # highdicom refuses a series that is newer than its object, as it is after a clock is set back.
    created = min(agreeing[-1].created_at, report_data.created_at).astimezone(
        report_data.created_at.tzinfo
    )
    return SeriesAssignment(uids, agreeing[-1].version, created)
