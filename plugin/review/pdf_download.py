"""Rendering a study's current result as a PDF, on request."""

from sqlalchemy import select

from plugin.audit.access import AccessAuditor
from plugin.core.errors import ConflictError
from plugin.database.queries import get_current_images
from plugin.database.tables import Review, Study, StudyState, User
from plugin.pipeline.versions import describe_version
from plugin.registry import get_bundle
from plugin.review.annotator import Annotator
from plugin.review.reviews import get_study
from plugin.review.signing import build_signature
from plugin.runtime import jobs
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation


def has_current_result(study: Study) -> bool:
    """Return whether the study's latest report describes its patient, images and review."""
    # A corrected copy of a signed study is concluded, but has no report until it is signed.
    if study.held or study.state is not StudyState.REPORTED or not study.reports:
        return False
    report = study.reports[-1]
    return not report.obsolete and (
        not study.signed or (study.has_current_signature and bool(report.signed_by))
    )


def render_result_pdf(
    installation: Installation,
    workers: WorkerPool,
    auditor: AccessAuditor,
    user: User,
    study_id: int,
) -> bytes:
    """Return the PDF of the study's latest report, and record the view."""
    Annotator.from_user(user).require_unblinded("reports")
    with installation.database.begin_read() as session:
        study = get_study(session, study_id)
        if not has_current_result(study):
            raise ConflictError(
                "This study has no current result: it is not reported yet, is held or withdrawn, "
                "or has changed since it was signed."
            )
        report, images, signature = study.reports[-1], get_current_images(session, study), None
        if report.signed_by:
            signer = session.scalars(select(User).filter_by(name=report.signed_by)).one()
            review = session.get_one(Review, report.review_id)
            signature = build_signature(installation, session, review, signer, images)
        bundle = get_bundle(installation, report.conclusion.model_hash)
        report_data = describe_version(
            installation, session, study, images, bundle, signature, report
        )
    auditor.record_view(user.principal, study, "pdf", prediction_visible=True)
    return workers.submit(jobs.render_pdf, report_data).result()
