import threading
import time

from pydicom import Dataset
from pynetdicom import AE, evt
from pynetdicom.association import Association

from dicom_listener.client.association import build_uncompressed_context, open_association
from dicom_listener.client.query_retrieve import FIND_CLASS
from dicom_listener.config import PeerConfig


def test_association_loses_no_response_when_reactor_wakes_late(monkeypatch):
    original_wait = threading.Event.wait

    def wait_with_delay(event, timeout=None):
        is_set, thread = original_wait(event, timeout), threading.current_thread()
        if isinstance(thread, Association) and thread.is_requestor:
            time.sleep(0.1)
        return is_set

    monkeypatch.setattr(threading.Event, "wait", wait_with_delay)
    query = Dataset()
    query.QueryRetrieveLevel = "STUDY"
    pacs = AE()
    pacs.add_supported_context(FIND_CLASS)
    handlers = [(evt.EVT_C_FIND, lambda _: iter([(0xFF00, query)] * 3))]
    server = pacs.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    peer = PeerConfig(ae_title="PACS", host="127.0.0.1", port=server.server_address[1])
    match_counts = []
    try:
        with open_association(
            peer, "ANTRUM", [build_uncompressed_context(FIND_CLASS)]
        ) as association:
            for _ in range(4):
                responses = association.send_c_find(query, FIND_CLASS)
                time.sleep(0.2)
                match_counts.append(sum(match is not None for _, match in responses))
    finally:
        server.shutdown()
    assert match_counts == [3] * 4
