"""Receiving by STOW-RS (PS3.18 10.5)."""

from http import HTTPStatus

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydicom import Dataset

from dicom_listener.commitment import build_sop_reference
from dicom_listener.errors import DicomError, InvalidObjectError, MediaTypeError, TooLargeError
from dicom_listener.header import Header
from dicom_listener.multipart import MultipartReader
from dicom_listener.store_handler import OUT_OF_RESOURCES, Chunks, store_with_status
from plugin.pipeline.ingest import Ingestor
from plugin.web.authorisation import AnyToken
from plugin.web.context import ContextDependency, get_client_address
from plugin.web.stow_encoding import DICOM_JSON, DICOM_XML, encode_response, select_media_type

MAX_PARTS = 5000
MAX_BODY_BYTES = 64 * 2**30

_ERROR_STATUS_CODES = {
    MediaTypeError: HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
    TooLargeError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
}

router = APIRouter(prefix="/dicom-web", max_body_size=MAX_BODY_BYTES)


@router.post("/studies")
@router.post("/studies/{study_uid}")
async def store_instances(
    request: Request, context: ContextDependency, token: AnyToken, study_uid: str | None = None
) -> Response:
    """Store the objects of a multipart body, and return the status of each."""
    media_type = select_media_type(",".join(request.headers.getlist("Accept")))
    if media_type is None:
        raise HTTPException(
            HTTPStatus.NOT_ACCEPTABLE, f"Accept must allow {DICOM_JSON} or {DICOM_XML}."
        )
    studies_url = f"{str(request.base_url).rstrip('/')}{router.prefix}/studies"
    transaction = _StowTransaction(
        context.ingestor, token.name, get_client_address(request), study_uid, studies_url
    )
    try:
        reader = MultipartReader(
            request.headers.get("Content-Type", ""),
            transaction.store_part,
            context.installation.settings.listener.max_object_bytes,
        )
        async for chunk in request.stream():
            await run_in_threadpool(reader.feed_chunk, chunk)
        reader.finish_body()
    except DicomError as error:
        raise HTTPException(
            _ERROR_STATUS_CODES.get(type(error), HTTPStatus.BAD_REQUEST), str(error)
        ) from error
    return transaction.build_response(media_type)


class _StowTransaction:
    """Stores the parts of one request, and collects their outcomes."""

    def __init__(
        self,
        ingestor: Ingestor,
        token_name: str,
        address: str,
        study_uid: str | None,
        studies_url: str,
    ) -> None:
        self._ingestor = ingestor
        self._token_name = token_name
        self._address = address
        self._study_uid = study_uid
        self._studies_url = studies_url
        self._stored_study_uids: set[str] = set()
        self._stored_items: list[Dataset] = []
        self._failed_items: list[Dataset] = []

    def store_part(self, chunks: Chunks) -> None:
        """Store one object, and add it to the stored or the failed items."""
        if len(self._stored_items) + len(self._failed_items) >= MAX_PARTS:
            raise TooLargeError(f"A request may hold at most {MAX_PARTS} objects.")
        item = Dataset()
        headers: list[Header] = []

        def check_header(header: Header) -> None:
            headers.append(header)
            item.update(build_sop_reference(header.class_uid, header.instance_uid))
            if self._study_uid not in (None, header.study_uid):
                raise InvalidObjectError("it is not of the study that the URL names")

        status, error_message = store_with_status(
            lambda part: self._ingestor.store_object(
                part, self._token_name, self._address, check=check_header
            ),
            chunks,
        )
        if error_message:
            item.FailureReason, item.ErrorComment = status, error_message[:64]
            self._failed_items.append(item)
            return
        (header,) = headers
        item.RetrieveURL = (
            f"{self._studies_url}/{header.study_uid}/series/{header.series_uid}"
            f"/instances/{header.instance_uid}"
        )
        self._stored_items.append(item)
        self._stored_study_uids.add(header.study_uid)

    def build_response(self, media_type: str) -> Response:
        """Return the Store Instances Response, with the HTTP status for all parts together."""
        if not self._stored_items and not self._failed_items:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "The body holds no objects.")
        response = Dataset()
        response.RetrieveURL = ""  # Type 2: empty unless the stored objects are of one study
        if len(self._stored_study_uids) == 1:
            response.RetrieveURL = f"{self._studies_url}/{min(self._stored_study_uids)}"
        for keyword, items in (
            ("ReferencedSOPSequence", self._stored_items),
            (
                "FailedSOPSequence",
                [item for item in self._failed_items if "ReferencedSOPInstanceUID" in item],
            ),
            (
                "OtherFailuresSequence",
                [item for item in self._failed_items if "ReferencedSOPInstanceUID" not in item],
            ),
        ):
            if items:
                setattr(response, keyword, items)
        status = HTTPStatus.OK
        if any(item.FailureReason == OUT_OF_RESOURCES for item in self._failed_items):
            status = HTTPStatus.SERVICE_UNAVAILABLE  # the only status that senders retry
        elif self._failed_items:
            status = HTTPStatus.ACCEPTED if self._stored_items else HTTPStatus.CONFLICT
        return Response(encode_response(response, media_type), status, media_type=media_type)
