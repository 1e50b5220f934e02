"""A minimal PACS for the demonstration and the tests. It listens on loopback only."""

import threading
from collections.abc import Sequence
from types import TracebackType
from typing import Self

from pydicom import Dataset
from pynetdicom import AE, StoragePresentationContexts, build_context, evt
from pynetdicom.events import Event
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from dicom_listener.client.association import open_association
from dicom_listener.config import PeerConfig
from plugin.core.errors import ApplicationError


class EmbeddedPacs:
    """Sends images by C-STORE, and appends every object that it receives to `received`."""

    def __init__(self, ae_title: str = "PACS", port: int = 0) -> None:
        self.ae_title = ae_title
        self.received: list[Dataset] = []
        self._received_condition = threading.Condition()
        self._ae = AE(ae_title)
        self._ae.supported_contexts = [
            build_context(Verification),
            *StoragePresentationContexts,
        ]
        server = self._ae.start_server(
            ("127.0.0.1", port), block=False, evt_handlers=[(evt.EVT_C_STORE, self.handle_store)]
        )
        assert server
        self.port: int = server.server_address[1]

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._ae.shutdown()

    def send_images(self, images: Sequence[Dataset], port: int) -> list[int | None]:
        """Send `images` to Antrum on `port`. Return each C-STORE status, or None on no response."""
        syntax_pairs = {(image.SOPClassUID, image.file_meta.TransferSyntaxUID) for image in images}
        peer = PeerConfig(ae_title="ANTRUM", host="127.0.0.1", port=port)
        with open_association(
            peer, self.ae_title, [build_context(*pair) for pair in syntax_pairs]
        ) as association:
            return [association.send_c_store(image).get("Status") for image in images]

    def wait_for_results(
        self, study_uid: str, count: int = 3, timeout_seconds: float = 60
    ) -> list[Dataset]:
        """Return the received objects of the study, once there are at least `count`."""

        def get_study_objects() -> list[Dataset]:
            return [dataset for dataset in self.received if dataset.StudyInstanceUID == study_uid]

        with self._received_condition:
            if not self._received_condition.wait_for(
                lambda: len(get_study_objects()) >= count, timeout_seconds
            ):
                raise ApplicationError(
                    f"Only {len(get_study_objects())} of {count} results arrived within "
                    f"{timeout_seconds} seconds."
                )
            return get_study_objects()

    def handle_store(self, event: Event) -> int:
        """Keep the dataset of a C-STORE request, and return the success status."""
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        with self._received_condition:
            self.received.append(dataset)
            self._received_condition.notify_all()
        return 0
