"""A study's page, and reviewing and signing from it."""

from http import HTTPStatus
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from pydantic import BaseModel, BeforeValidator, Json

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome
from plugin.auth.sessions import is_fresh_for_signing
from plugin.core.annotations import (
    GRADES,
    MAX_COMMENT_LENGTH,
    STAGES,
    FrameLabel,
    Grade,
    Histology,
    Stage,
    StudyAnnotation,
)
from plugin.review import frames, reviews, signing, undo
from plugin.review.frame_details import group_by_site
from plugin.review.labels import FrameId
from plugin.review.patient_history import get_exam_sort_key
from plugin.review.pdf_download import has_current_result, render_result_pdf
from plugin.review.study_details import MAX_EVENTS, is_view_outdated, open_study_details
from plugin.web.authorisation import CsrfCheckedSession, CurrentSession
from plugin.web.console.login import render_login_form
from plugin.web.console.pages import redirect_to, render_page
from plugin.web.console.worklist import FiltersDependency, build_query_string
from plugin.web.context import AuditorDependency, ContextDependency, InstallationDependency, RowId

_EMPTY_AS_NONE = BeforeValidator(lambda value: value or None)

_BiopsyField = Annotated[Histology | None, _EMPTY_AS_NONE, Form()]

router = APIRouter()


class SaveResponse(BaseModel):
    """What the page's script needs after a save."""

    rows: reviews.SavedRows | None
    """None if nothing had changed."""
    annotation: StudyAnnotation
    has_disagreement: bool
    is_outdated: bool
    """Whether the images or the patient details have changed since the page was opened."""
    next_url: str


@router.get("/studies/{study_id}")
def show_study(
    request: Request,
    installation: InstallationDependency,
    auditor: AuditorDependency,
    user_session: CurrentSession,
    study_id: RowId,
    filters: FiltersDependency,
    notice: Literal["", "signed", "undone"] = "",
) -> Response:
    """Return the study's page."""
    with open_study_details(installation, auditor, study_id, user_session.user) as details:
        return render_page(
            request,
            "study/page.html",
            **vars(details),
            can_accept=details.can_accept,
            requirement=details.requirement,
            site_groups=group_by_site(details.frames),
            get_exam_sort_key=get_exam_sort_key,
            result_types=installation.settings.results.enabled_types,
            stages=STAGES,
            has_pdf=not user_session.user.blind and has_current_result(details.study),
            max_events=MAX_EVENTS,
            max_comment_length=MAX_COMMENT_LENGTH,
            grades=GRADES,
            sites=list(Site),
            query=build_query_string(filters),
            notice=notice,
        )


@router.get("/studies/{study_id}/report.pdf")
def download_pdf(
    context: ContextDependency,
    auditor: AuditorDependency,
    user_session: CurrentSession,
    study_id: RowId,
) -> Response:
    """Return the study's current result as a PDF, whose file name names no patient."""
    pdf = render_result_pdf(
        context.installation, context.workers, auditor, user_session.user, study_id
    )
    disposition = f'attachment; filename="gastroscopy-{study_id}.pdf"'
    return Response(pdf, media_type="application/pdf", headers={"Content-Disposition": disposition})


@router.get("/frames/{frame}.jpg")
def get_frame_image(
    context: ContextDependency,
    auditor: AuditorDependency,
    user_session: CurrentSession,
    frame: str,
    size: Annotated[int, Query(ge=16, le=4096)] = 2048,
    crop: bool = False,
) -> Response:
    """Return the frame as a JPEG of at most `size` pixels a side, cropped or whole."""
    principal, frame_id = user_session.user.principal, FrameId.from_string(frame)
    jpeg = frames.render_frame(
        context.installation, context.workers, auditor, principal, frame_id, size, crop=crop
    )
    return Response(jpeg, media_type="image/jpeg")


async def _parse_annotation(
    outcome: Annotated[Outcome | None, _EMPTY_AS_NONE, Form()] = None,
    grade: Annotated[Grade, Form()] = "",
    histology: _BiopsyField = None,
    olga_stage: Annotated[Stage, Form()] = "",
    olgim_stage: Annotated[Stage, Form()] = "",
    metaplasia: _BiopsyField = None,
    h_pylori: _BiopsyField = None,
    # A browser counts a line break as one character, and sends two.
    comment: Annotated[str, Form(max_length=4 * MAX_COMMENT_LENGTH)] = "",
) -> StudyAnnotation:
    return StudyAnnotation(
        outcome=outcome,
        grade=grade,
        histology=histology,
        olga_stage=olga_stage,
        olgim_stage=olgim_stage,
        metaplasia=metaplasia,
        h_pylori=h_pylori,
        comment=comment,
    )


@router.post("/studies/{study_id}/review")
def save_review(
    installation: InstallationDependency,
    user_session: CsrfCheckedSession,
    study_id: RowId,
    filters: FiltersDependency,
    viewed_state: Annotated[Json[reviews.ViewedState], Form(alias="seen")],
    annotation: Annotated[StudyAnnotation, Depends(_parse_annotation)],
    labels: Annotated[Json[dict[str, FrameLabel]], Form()],
    action: Annotated[Literal["accept", "next", "save"], Form()],
) -> SaveResponse:
    """Save the user's review. The page's script decides whether to open the next study."""
    result = reviews.save_review(
        installation,
        study_id,
        user_session.user,
        viewed_state,
        annotation,
        {FrameId.from_string(frame): label for frame, label in labels.items()},
        accept=action == "accept",
    )
    return SaveResponse(
        rows=result.rows or None,
        annotation=result.annotation,
        has_disagreement=result.has_disagreement,
        is_outdated=is_view_outdated(installation, study_id, viewed_state),
        next_url=f"/next{build_query_string(filters, after=study_id)}",
    )


@router.post("/studies/{study_id}/undo")
def undo_save(
    installation: InstallationDependency,
    user_session: CsrfCheckedSession,
    study_id: RowId,
    filters: FiltersDependency,
    rows: Annotated[Json[reviews.SavedRows], Form()],
) -> Response:
    """Undo the save that added `rows`, and redirect to the study's page."""
    undo.undo_save(installation, study_id, user_session.user, rows)
    return redirect_to(f"/studies/{study_id}{build_query_string(filters, notice='undone')}")


@router.post("/studies/{study_id}/sign")
def sign_study(
    request: Request,
    context: ContextDependency,
    user_session: CsrfCheckedSession,
    study_id: RowId,
    filters: FiltersDependency,
    revision: Annotated[int, Form()],
) -> Response:
    """Sign the study if it is still at `revision`, and redirect to its page."""
    if not is_fresh_for_signing(context.installation, user_session):
        message = "Nothing was signed. Log in again to confirm who you are, then sign."
        if user_session.authenticated_at is None and user_session.user.external_id:
            message += " If this recurs, an administrator must have the provider send auth_time."
        study_path = f"/studies/{study_id}{build_query_string(filters)}"
        return render_login_form(request, HTTPStatus.UNAUTHORIZED, message, study_path, fresh=True)
    signing.sign_study(context.installation, context.workers, study_id, user_session.user, revision)
    context.wake_pipeline()
    return redirect_to(f"/studies/{study_id}{build_query_string(filters, notice='signed')}")
