"""The C-STORE handler and its statuses, shared by the server and by C-GET retrieval."""

from collections.abc import Callable, Iterable
from io import BytesIO
from typing import cast

import structlog
from pydicom import Dataset
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import encode_file_meta
from pynetdicom.events import Event

from dicom_listener.errors import InvalidObjectError, UnsupportedClassError
from dicom_listener.pynetdicom_patches import pause_polling

Chunks = Iterable[bytes | memoryview]
StoreFunction = Callable[[Chunks], None]
"""Stores a DICOM file durably before it returns. Raises InvalidObjectError to reject the file."""

# PS3.4 B.2.3 and PS3.7 C.5
SUCCESS = 0x0000
CLASS_NOT_SUPPORTED = 0x0122
NOT_AUTHORISED = 0x0124
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000

_PREAMBLE_AND_PREFIX = bytes(128) + b"DICM"  # PS3.10 7.1

log = structlog.get_logger()


def store_with_status(store_object: StoreFunction, chunks: Chunks) -> tuple[int, str]:
    """Call `store_object`, and return the DICOM status and the error message ("" on success)."""
    try:
        store_object(chunks)
    except UnsupportedClassError as error:
        return CLASS_NOT_SUPPORTED, str(error)
    except InvalidObjectError as error:
        return CANNOT_UNDERSTAND, str(error)
    except Exception:  # such as a full disk or an unavailable database: the sender should retry
        log.exception("store_failed")
        return OUT_OF_RESOURCES, "storage is temporarily unavailable; try again later"
    return SUCCESS, ""


def handle_store_request(event: Event, store_object: StoreFunction) -> Dataset | int:
    """Store a C-STORE's object, and return SUCCESS or a dataset with Status and ErrorComment."""
    # The dataset is not decoded: encoding it again would take time and could change its bytes.
    encoded_dataset = cast(BytesIO, cast(C_STORE, event.request).DataSet).getvalue()
    with pause_polling(event.assoc):
        chunks = [_PREAMBLE_AND_PREFIX, encode_file_meta(event.file_meta), encoded_dataset]
        status, error_message = store_with_status(store_object, chunks)
    if not error_message:
        return status
    response = Dataset()
    response.Status = status
    response.ErrorComment = error_message[:64]  # the maximum length of VR LO
    return response
