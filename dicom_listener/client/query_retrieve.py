"""Hierarchical Study Root query and retrieval (PS3.4 C.6.2), by DIMSE or DICOMweb."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Literal, Protocol

from pydicom import Dataset
from pydicom.uid import UID
from pynetdicom import build_context, build_role, evt
from pynetdicom.association import Association
from pynetdicom.presentation import PresentationContext
from pynetdicom.sop_class import (  # type: ignore[attr-defined]
    StudyRootQueryRetrieveInformationModelFind,
    StudyRootQueryRetrieveInformationModelGet,
    StudyRootQueryRetrieveInformationModelMove,
)
from pynetdicom.status import code_to_category

from dicom_listener.client.association import (
    build_uncompressed_context,
    is_class_accepted,
    open_association,
)
from dicom_listener.client.dicomweb import DicomWebClient
from dicom_listener.config import DicomServerConfig, PeerConfig
from dicom_listener.errors import (
    AuthenticationError,
    ContextsRejectedError,
    InterruptedQueryError,
    PeerError,
    QueryRefusedError,
    TruncatedQueryError,
)
from dicom_listener.sop_classes import IMAGE_CLASSES, SYNTAXES_BY_CLASS
from dicom_listener.store_handler import SUCCESS, StoreFunction, handle_store_request

FIND_CLASS = StudyRootQueryRetrieveInformationModelFind
MOVE_CLASS = StudyRootQueryRetrieveInformationModelMove
GET_CLASS = StudyRootQueryRetrieveInformationModelGet

MAX_UIDS_PER_REQUEST = 100  # a UI element in explicit VR must be shorter than 64 KiB

_MAX_STORAGE_CONTEXTS = 125  # of 128, beside Verification, FIND and GET
_POLL_INTERVAL_SECONDS = 0.01
_PROGRESS_INTERVAL_SECONDS = 0.5

QueryLevel = Literal["STUDY", "SERIES", "IMAGE"]
QueryKeys = dict[str, str]
"""The value to match for each attribute keyword, or "" for a return key."""
FindFunction = Callable[[QueryLevel, QueryKeys], list[Dataset]]


class Archive(Protocol):
    """An open query/retrieve connection to a PACS."""

    def find_matches(self, level: QueryLevel, keys: QueryKeys) -> list[Dataset]:
        """Return one dataset for each match. `keys` must include the UIDs of the higher levels.

        Raises TruncatedQueryError if the peer indicates that it has more matches.
        """

    def retrieve_instances(
        self,
        study_uid: str,
        series_uid: str,
        instance_uids: Sequence[str],
        count_arrivals: Callable[[], int],
    ) -> None:
        """Retrieve up to MAX_UIDS_PER_REQUEST instances of a series, or with no UIDs all of it.

        A C-MOVE does not time out while `count_arrivals()` changes. Raises DicomError if the
        retrieval fails, which may be after some instances have arrived.
        """


@contextmanager
def open_archive(
    peer: PeerConfig, server_config: DicomServerConfig, store_object: StoreFunction, *, move: bool
) -> Iterator[Archive]:
    """Yield an Archive that passes retrieved images to `store_object`.

    With `move`, a DIMSE peer instead sends them by C-MOVE to the server that `server_config`
    describes. Raises PeerError if the peer is unreachable or lacks a required service.
    """
    if peer.url:
        yield _DicomWebArchive(DicomWebClient(peer), store_object, server_config.max_object_bytes)
        return
    ae_title = server_config.ae_title
    retrieve_class = MOVE_CLASS if move else GET_CLASS
    storage_classes = () if move else IMAGE_CLASSES
    storage_contexts = [
        context for uid in storage_classes for context in _build_storage_contexts(uid)
    ]
    connect = partial(
        open_association,
        peer,
        ae_title,
        [*map(build_uncompressed_context, (FIND_CLASS, retrieve_class)), *storage_contexts],
        event_handlers=[(evt.EVT_C_STORE, handle_store_request, [store_object])],
        roles=[build_role(uid, scp_role=True) for uid in storage_classes],
        max_object_bytes=server_config.max_object_bytes,
    )
    with ExitStack() as exit_stack:
        archive = _DimseArchive(connect, exit_stack, peer, ae_title if move else None)
        association = archive.ensure_association()
        if not is_class_accepted(association, FIND_CLASS):
            raise PeerError(f"{peer.address} does not offer C-FIND to {ae_title}")
        if not is_class_accepted(association, retrieve_class):
            service, hint = ("C-MOVE", "try without --move") if move else ("C-GET", "try --move")
            raise PeerError(f"{peer.address} does not offer {service}; {hint}")
        yield archive


@contextmanager
def open_query(peer: PeerConfig, calling_ae_title: str) -> Iterator[FindFunction]:
    """Yield a function that queries `peer`. Raises QueryRefusedError if it rejects C-FIND."""
    if peer.url:
        try:
            yield partial(_search_dicomweb, DicomWebClient(peer))
        except AuthenticationError as error:  # the credentials may permit only STOW-RS
            raise QueryRefusedError(str(error)) from error
        return
    contexts = [build_uncompressed_context(FIND_CLASS)]
    connect = partial(open_association, peer, calling_ae_title, contexts)
    supports_find = False
    with ExitStack() as exit_stack:
        archive = _DimseArchive(connect, exit_stack, peer, None)
        with suppress(ContextsRejectedError):
            supports_find = is_class_accepted(archive.ensure_association(), FIND_CLASS)
        if supports_find:
            yield archive.find_matches
    if not supports_find:  # raised outside the block, so that the association is not aborted
        raise QueryRefusedError(f"{peer.address} does not offer C-FIND to {calling_ae_title}")


def _build_storage_contexts(class_uid: UID) -> list[PresentationContext]:
    """Return one context for each transfer syntax, so that the PACS does not have to transcode.

    If they do not all fit in an association, the last syntaxes share one context.
    """
    syntaxes = list(SYNTAXES_BY_CLASS[class_uid])
    last_index = _MAX_STORAGE_CONTEXTS // len(IMAGE_CLASSES) - 1
    groups = [*([syntax] for syntax in syntaxes[:last_index]), syntaxes[last_index:]]
    return [build_context(class_uid, [*group]) for group in groups if group]


class _DimseArchive:
    """Retrieves by C-MOVE to the AE title `move_destination`, or by C-GET if that is None."""

    def __init__(
        self,
        connect: Callable[[], AbstractContextManager[Association]],
        exit_stack: ExitStack,
        peer: PeerConfig,
        move_destination: str | None,
    ) -> None:
        self._connect = connect
        self._exit_stack = exit_stack
        self._association: Association | None = None
        self._peer = peer
        self._move_destination = move_destination

    def ensure_association(self) -> Association:
        """Return the association, after opening a new one if a request has ended the last."""
        if not (self._association and self._association.is_established):
            self._exit_stack.close()
            self._association = self._exit_stack.enter_context(self._connect())
        return self._association

    def find_matches(self, level: QueryLevel, keys: QueryKeys) -> list[Dataset]:
        identifier = _build_identifier(level, keys)
        *pending, (status, _) = self.ensure_association().send_c_find(identifier, FIND_CLASS)
        matches = [match for _, match in pending if match]
        self._abort_if_unanswered(status)
        if status.get("Status") == SUCCESS:
            return matches
        description = _describe_status_category(status)
        if _is_truncation_status(status):
            raise TruncatedQueryError(
                f"{self._peer.address} truncated a C-FIND at {len(matches)} matches: {description}",
                matches,
            )
        message = f"{self._peer.address} failed a C-FIND: {description}"
        raise InterruptedQueryError(message, matches) if matches else QueryRefusedError(message)

    def retrieve_instances(
        self,
        study_uid: str,
        series_uid: str,
        instance_uids: Sequence[str],
        count_arrivals: Callable[[], int],
    ) -> None:
        keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid}
        if instance_uids:
            keys["SOPInstanceUID"] = "\\".join(instance_uids)
        identifier = _build_identifier("IMAGE" if instance_uids else "SERIES", keys)
        hint = ""
        if destination := self._move_destination:
            status = self._send_c_move(identifier, destination, count_arrivals)
            if not count_arrivals():
                hint = (
                    f"; if no image arrives, check that it has the move destination {destination}, "
                    "and that `antrum serve` is running"
                )
        else:
            *_, (status, _) = self.ensure_association().send_c_get(identifier, GET_CLASS)
        self._abort_if_unanswered(status)
        if status.get("Status") != SUCCESS:
            raise PeerError(
                f"{self._peer.address} failed a {'C-MOVE' if destination else 'C-GET'}: "
                f"{_describe_status_category(status)}{hint}"
            )

    def _send_c_move(
        self, identifier: Dataset, destination: str, count_arrivals: Callable[[], int]
    ) -> Dataset:
        """Return the final status, which is empty if the peer closed the association."""
        association = self.ensure_association()
        responses = association.send_c_move(identifier, destination, MOVE_CLASS)
        while True:
            self._wait_for_move_response(association, count_arrivals)
            status, _ = next(responses)
            if "Status" not in status or code_to_category(status.Status) != "Pending":
                return status

    def _wait_for_move_response(
        self, association: Association, count_arrivals: Callable[[], int]
    ) -> None:
        """Pending responses are optional (PS3.4 C.4.2.3.1), so an arrival restarts the timeout."""
        progress_time = check_time = time.monotonic()
        arrival_count = None
        while association.dimse.msg_queue.empty():  # a closed connection also queues an item
            time.sleep(_POLL_INTERVAL_SECONDS)
            if time.monotonic() - check_time < _PROGRESS_INTERVAL_SECONDS:
                continue
            check_time = time.monotonic()
            if (current_count := count_arrivals()) != arrival_count:
                arrival_count, progress_time = current_count, check_time
            elif check_time - progress_time > self._peer.timeout_seconds:
                association.abort()
                raise PeerError(
                    f"{self._peer.address} sent neither a C-MOVE response nor an image for "
                    f"{self._peer.timeout_seconds:g} s; if it is slow, raise its timeout_seconds"
                )

    def _abort_if_unanswered(self, status: Dataset) -> None:
        if "Status" not in status and self._association:
            self._association.abort()  # otherwise `is_established` can stay True briefly
            self._association = None


class _DicomWebArchive:
    def __init__(
        self, client: DicomWebClient, store_object: StoreFunction, max_object_bytes: int
    ) -> None:
        self._client = client
        self._store_object = store_object
        self._max_object_bytes = max_object_bytes

    def find_matches(self, level: QueryLevel, keys: QueryKeys) -> list[Dataset]:
        return _search_dicomweb(self._client, level, keys)

    def retrieve_instances(
        self,
        study_uid: str,
        series_uid: str,
        instance_uids: Sequence[str],
        count_arrivals: Callable[[], int],
    ) -> None:
        series = f"studies/{study_uid}/series/{series_uid}"
        for resource in [f"{series}/instances/{uid}" for uid in instance_uids] or [series]:
            self._client.retrieve_resource(resource, self._store_object, self._max_object_bytes)


def _search_dicomweb(client: DicomWebClient, level: QueryLevel, keys: QueryKeys) -> list[Dataset]:
    matching_keys = {keyword: value for keyword, value in keys.items() if value}
    return_keys = [keyword for keyword, value in keys.items() if not value]
    resource = "studies"
    if level != "STUDY":
        resource += f"/{matching_keys.pop('StudyInstanceUID')}/series"
    if level == "IMAGE":
        resource += f"/{matching_keys.pop('SeriesInstanceUID')}/instances"
    return client.search_resource(resource, matching_keys, return_keys)


def _build_identifier(level: QueryLevel, keys: QueryKeys) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in keys.items():
        setattr(identifier, keyword, value)
    return identifier


def _is_truncation_status(status: Dataset) -> bool:
    """Return whether `status` is Cancel, a warning or Out of Resources, which all signal limits."""
    return "Status" in status and (
        code_to_category(status.Status) in ("Cancel", "Warning") or status.Status >> 8 == 0xA7
    )


def _describe_status_category(status: Dataset) -> str:
    if "Status" not in status:
        return "no response"
    return f"0x{status.Status:04X} {code_to_category(status.Status)}"
