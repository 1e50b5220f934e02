"""The worklist page, and the redirects to the next study to review."""

from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from monai_bundle.core.results import Outcome
from plugin.database.tables import StudyStatus, User
from plugin.review import study_queue
from plugin.review.blinding import BLIND_STATUSES
from plugin.review.worklist import read_worklist_page
from plugin.review.worklist_query import WorklistFilters
from plugin.storage.installation import Installation
from plugin.web.authorisation import CsrfCheckedSession, CurrentSession
from plugin.web.console.pages import redirect_to, render_page
from plugin.web.context import InstallationDependency, RowId

router = APIRouter()


async def _parse_filters(request: Request, user_session: CurrentSession) -> WorklistFilters:
    """Return the filters in the query string, ignoring the empty fields that a form submits."""
    parameters = {key: value for key, value in request.query_params.items() if value}
    try:
        return WorklistFilters.model_validate(parameters).restrict_to_user(user_session.user)
    except ValidationError as error:
        details = [detail | {"loc": ("query", *detail["loc"])} for detail in error.errors()]
        raise RequestValidationError(details) from error


FiltersDependency = Annotated[WorklistFilters, Depends(_parse_filters)]


def build_query_string(filters: WorklistFilters, **parameters: object) -> str:
    """Return "?..." with `filters` and `parameters`, or "". It carries them between pages."""
    query = urlencode(filters.model_dump(mode="json", exclude_defaults=True) | parameters)
    return f"?{query}" if query else ""


@router.get("/")
def show_worklist(
    request: Request,
    installation: InstallationDependency,
    user_session: CurrentSession,
    filters: FiltersDependency,
    done: bool = False,
) -> Response:
    """Return a page of the worklist. With `done`, it says that no study is left to review."""
    user = user_session.user
    worklist = read_worklist_page(installation, user, filters)

    def build_page_query(page_number: int) -> str:
        return build_query_string(filters.model_copy(update={"page": page_number}))

    return render_page(
        request,
        "worklist.html",
        worklist=worklist,
        filters=filters,
        query=build_page_query(worklist.number),
        build_page_query=build_page_query,
        states=BLIND_STATUSES if user.blind else list(StudyStatus),
        outcomes=list(Outcome),
        done=done,
        skipped_count=study_queue.count_skipped_studies(installation, filters, user) if done else 0,
    )


@router.get("/next")
def open_next_study(
    installation: InstallationDependency,
    user_session: CurrentSession,
    filters: FiltersDependency,
    after: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Response:
    """Redirect to the next study to review other than `after`, or else to the worklist."""
    return _redirect_to_next_study(installation, filters, user_session.user, after)


@router.post("/next")
def restart_queue(
    installation: InstallationDependency,
    user_session: CsrfCheckedSession,
    filters: FiltersDependency,
) -> Response:
    """Clear the user's skips, and redirect to the first study to review."""
    study_queue.clear_skips(installation, user_session.user)
    return _redirect_to_next_study(installation, filters, user_session.user)


@router.post("/studies/{study_id}/skip")
def skip_study(
    installation: InstallationDependency,
    user_session: CsrfCheckedSession,
    study_id: RowId,
    filters: FiltersDependency,
) -> Response:
    """Leave the study out of the user's queue, and redirect to the next one."""
    study_queue.skip_study(installation, study_id, user_session.user)
    return _redirect_to_next_study(installation, filters, user_session.user)


def _redirect_to_next_study(
    installation: Installation, filters: WorklistFilters, user: User, excluded_id: int = 0
) -> Response:
    study_id = study_queue.find_next_study(installation, filters, user, excluded_id)
    if study_id is None:
        return redirect_to(f"/{build_query_string(filters, done=1)}")
    return redirect_to(f"/studies/{study_id}{build_query_string(filters)}")
