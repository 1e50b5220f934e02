"""A DICOMweb client (PS3.18): STOW-RS, QIDO-RS and WADO-RS."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

import requests
from pydicom import Dataset
from pydicom.uid import generate_uid

from dicom_listener.client.http_session import get_root_cause
from dicom_listener.client.peer_session import PeerSession
from dicom_listener.config import PeerConfig
from dicom_listener.errors import (
    AuthenticationError,
    InterruptedQueryError,
    PeerError,
    QueryRefusedError,
    TruncatedQueryError,
)
from dicom_listener.header import get_text
from dicom_listener.multipart import MultipartReader, encode_multipart
from dicom_listener.store_handler import StoreFunction

DICOM_JSON = "application/dicom+json"
DUPLICATE_INSTANCE = 0x0111
"""The status (PS3.7 C.5) and the Failure Reason for an instance that the peer already has."""

_PAGE_SIZE = 200
_CHUNK_BYTES = 2**20
# These usually indicate a problem with the server or its proxy, and not with the object sent.
_TEMPORARY_STATUSES = {
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
}
_UNAVAILABLE_STATUSES = {*_TEMPORARY_STATUSES, HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND}
# Azure's DICOM service uses 45070. Its 45071 means that an earlier attempt is incomplete.
_ALREADY_STORED_REASONS = {DUPLICATE_INSTANCE, 45070}
_MATCH_KEYWORDS = (
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "SOPInstanceUID",
    "PatientID",
    "IssuerOfPatientID",
    "PatientName",
)
_TRUNCATION_WARNING = re.compile(r"additional results|exceeded the maximum", re.IGNORECASE)


class DicomWebClient:
    """An HTTP session with one peer. Its methods raise PeerError if a request fails."""

    def __init__(self, peer: PeerConfig) -> None:
        self._peer = peer
        self._session = PeerSession(peer, DICOM_JSON)

    def ensure_token(self) -> None:
        """Obtain an OAuth access token, if the peer needs one and none is cached."""
        self._session.ensure_token()

    def check_connection(self) -> None:
        """Verify the URL and the credentials with a query for a study that does not exist."""
        self.search_resource("studies", {"StudyInstanceUID": generate_uid(None)})

    def store_instance(self, dataset: Dataset) -> tuple[bool, str]:
        """Return whether the peer stored `dataset`, and a description of its response.

        Raises PeerError if no response states the outcome for this object.
        """
        buffer = io.BytesIO()
        dataset.save_as(buffer, enforce_file_format=True)
        content_type, body = encode_multipart(buffer.getvalue())
        with self._send_request(
            "POST", "studies", data=body, headers={"Content-Type": content_type}
        ) as response:
            description = f"HTTP {response.status_code}"
            if response.status_code == HTTPStatus.CONFLICT:
                try:
                    result = _parse_store_response(response)
                except ValueError, TypeError, KeyError, AttributeError:
                    return False, description
            elif not response.ok and response.status_code not in _UNAVAILABLE_STATUSES:
                return False, description
            else:
                self._require_status(
                    response, HTTPStatus.OK, HTTPStatus.CREATED, HTTPStatus.ACCEPTED
                )
                # 202 indicates warnings or failures. A body that is not JSON raises PeerError.
                result = _parse_store_response(response)
        for failure in result.get("FailedSOPSequence") or ():
            reason = failure.get("FailureReason") or 0
            failed_uid = failure.get("ReferencedSOPInstanceUID") or dataset.SOPInstanceUID
            if reason in _ALREADY_STORED_REASONS and failed_uid == dataset.SOPInstanceUID:
                return True, f"{description}, already stored"
            return False, f"{description}, failure 0x{reason:04X}"
        referenced_uids = {
            item.get("ReferencedSOPInstanceUID") or dataset.SOPInstanceUID
            for item in result.get("ReferencedSOPSequence") or ()
        }
        if dataset.SOPInstanceUID in referenced_uids:
            return response.ok, description
        for failure in result.get("OtherFailuresSequence") or ():
            return False, f"{description}, failure 0x{failure.get('FailureReason') or 0:04X}"
        if referenced_uids:
            return False, f"{description}, but the response references another SOP instance"
        return response.status_code == HTTPStatus.OK, description

    def search_resource(
        self, resource: str, query: dict[str, str], include_fields: Sequence[str] = ()
    ) -> list[Dataset]:
        """Return the matches of `query` under the path `resource`.

        A server may return fewer matches than the limit, or ignore the offset, so pagination ends
        only at a page with no new match. Raises TruncatedQueryError if the server may have more
        matches than it returns, AuthenticationError for HTTP 401, and QueryRefusedError for
        another permanent HTTP error.
        """
        matches: list[Dataset] = []
        previous_page: list[Dataset] = []
        seen_keys: set[tuple[str, ...]] = set()
        has_more = False
        while True:
            parameters = {"limit": _PAGE_SIZE, "offset": len(matches)}
            try:
                page, has_warning = self._fetch_page(
                    resource, query | parameters | {"includefield": include_fields}
                )
            except QueryRefusedError as error:
                if not matches:
                    raise
                raise InterruptedQueryError(f"{error} for a later page", matches) from error
            if not page or page == previous_page:
                break
            page_keys = {
                tuple(get_text(match, keyword) for keyword in _MATCH_KEYWORDS) for match in page
            }
            if page_keys <= seen_keys:
                raise InterruptedQueryError(
                    f"{self._peer.address} returned no new match at offset {len(matches)}", matches
                )
            seen_keys |= page_keys
            matches += page
            previous_page, has_more = page, has_warning
        if has_more or len(page) >= _PAGE_SIZE:
            raise TruncatedQueryError(
                f"{self._peer.address} truncated a query at {len(matches)} matches", matches
            )
        return matches

    def _fetch_page(self, resource: str, parameters: dict[str, Any]) -> tuple[list[Dataset], bool]:
        """Return the matches of one request, and whether the server indicates that it has more."""
        # Orthanc does not decode percent escapes. RFC 3986 3.4 allows these characters in a query.
        query_string = urlencode(parameters, doseq=True, safe="*?/:", quote_via=quote)
        with self._send_request("GET", resource, params=query_string) as response:
            error_type: type[PeerError] = QueryRefusedError
            if response.status_code in _TEMPORARY_STATUSES:
                error_type = PeerError
            elif response.status_code == HTTPStatus.CONTENT_TOO_LARGE:
                error_type = TruncatedQueryError
            elif response.status_code == HTTPStatus.UNAUTHORIZED:
                error_type = AuthenticationError
            self._require_status(
                response,
                HTTPStatus.OK,
                HTTPStatus.NO_CONTENT,
                HTTPStatus.PARTIAL_CONTENT,
                error_type=error_type,
            )
            page = response.json() if response.content else []
            has_warning = _TRUNCATION_WARNING.search(response.headers.get("Warning", ""))
            is_partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
            return [Dataset.from_json(match) for match in page], bool(has_warning) or is_partial

    def retrieve_resource(
        self, resource: str, store_object: StoreFunction, max_object_bytes: int
    ) -> None:
        """Pass each object under the path `resource` to `store_object`, without transcoding."""
        headers = {"Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*'}
        with self._send_request("GET", resource, headers=headers, stream=True) as response:
            self._require_status(response, HTTPStatus.OK)
            content_type = response.headers.get("Content-Type", "")
            reader = MultipartReader(content_type, store_object, max_object_bytes)
            for chunk in response.iter_content(_CHUNK_BYTES):
                reader.feed_chunk(chunk)
            reader.finish_body()

    @contextmanager
    def _send_request(
        self, method: str, resource: str, **options: Any
    ) -> Iterator[requests.Response]:
        """Yield the response. Network and parsing errors in the block become PeerError."""
        try:
            with self._session.send_request(method, resource, **options) as response:
                yield response
        except (ValueError, TypeError, KeyError) as error:
            raise PeerError(
                f"{self._peer.address} did not return a DICOMweb response; check the url"
            ) from error
        except requests.RequestException as error:
            raise PeerError(
                f"{self._peer.address} cannot be reached: {get_root_cause(error)}"
            ) from error

    def _require_status(
        self,
        response: requests.Response,
        *expected_statuses: int,
        error_type: type[PeerError] = PeerError,
    ) -> None:
        if response.status_code not in expected_statuses:
            is_denied = response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            hint = "; check the token, or the username and password"
            if self._peer.oauth:
                hint = "; check the scope, the audience and the permissions of the OAuth client"
            hint = hint if is_denied else ""
            raise error_type(f"{self._peer.address} returned HTTP {response.status_code}{hint}")


def _parse_store_response(response: requests.Response) -> Dataset:
    """Return the dataset of a STOW-RS response, which some servers wrap in a JSON array."""
    body = response.json() if response.content else {}
    return Dataset.from_json(body[0] if body and isinstance(body, list) else body or {})
