"""Sending transactions to a FHIR R4 server."""

import json
import re
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import requests

from dicom_listener.client.http_session import get_root_cause
from dicom_listener.client.peer_session import PeerSession
from dicom_listener.client.store import StoreResponse
from dicom_listener.errors import PeerError
from plugin.core.settings import DestinationConfig
from plugin.records.fhir_bundle import IDENTIFIER_SYSTEM, build_transaction
from plugin.records.message import RecordMessage
from plugin.records.sockets import open_socket

_FHIR_JSON = "application/fhir+json"
_BODY_ERRORS = (ValueError, TypeError, LookupError, AttributeError)


class FhirClient:
    """An HTTP session with one FHIR server."""

    def __init__(self, destination: DestinationConfig) -> None:
        self._destination = destination
        self._session = PeerSession(destination, _FHIR_JSON)
        self._is_reachable = False

    def ensure_connection(self) -> None:
        """Raise PeerError now if the request cannot leave, so that it does not count as sent."""
        self._session.ensure_token()
        if not self._is_reachable:
            open_socket(self._destination).close()
            self._is_reachable = True

    def send_message(self, message: RecordMessage) -> StoreResponse:
        """Post `message` as a transaction. Raises PeerError if there is no response."""
        bundle = build_transaction(message, self._destination.identifier_systems)
        response = self._send_request(
            "POST",
            "",
            data=json.dumps(bundle, ensure_ascii=False).encode(),
            headers={"Content-Type": f"{_FHIR_JSON}; charset=utf-8", "Prefer": "return=minimal"},
        )
        description = _describe_response(response)
        if not HTTPStatus.OK <= response.status_code < HTTPStatus.MULTIPLE_CHOICES:
            # After a server or gateway error, the transaction may have been committed.
            is_refusal = response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR
            return StoreResponse(False, description, conclusive=is_refusal)
        with suppress(*_BODY_ERRORS):
            statuses = [entry["response"]["status"] for entry in response.json()["entry"]]
            if len(statuses) == len(bundle["entry"]) and all(s.startswith("2") for s in statuses):
                return StoreResponse(True, description)
        description += ", but the response does not confirm every entry of the transaction"
        return StoreResponse(False, description, conclusive=False)

    def check_access(self) -> None:
        """Verify the URL and the credentials with the search that a conditional update runs."""
        query = {"identifier": f"{IDENTIFIER_SYSTEM}|check"}
        response = self._send_request("GET", "DiagnosticReport", params=query)
        with suppress(*_BODY_ERRORS):
            if response.ok and response.json()["resourceType"] == "Bundle":
                return
        raise PeerError(
            f"{self._destination.address} returned {_describe_response(response)} and no Bundle "
            "for a search of DiagnosticReport; check the url and the credentials"
        )

    def close(self) -> None:
        """Release the session's connections."""
        self._session.close()

    def _send_request(self, method: str, resource: str, **options: Any) -> requests.Response:
        try:
            return self._session.send_request(method, resource, **options)
        except requests.RequestException as error:
            raise PeerError(
                f"{self._destination.address} cannot be reached: {get_root_cause(error)}"
            ) from error


def _describe_response(response: requests.Response) -> str:
    """Return the status and any issue type. Diagnostics may name the patient, so they are not."""
    description = f"HTTP {response.status_code}"
    with suppress(*_BODY_ERRORS):
        if re.fullmatch(r"[a-z-]{1,20}", issue_type := response.json()["issue"][0]["code"]):
            description += f" ({issue_type})"
    return description
