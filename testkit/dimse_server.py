"""A DIMSE server on loopback whose event handlers a test supplies."""

from contextlib import contextmanager

from pynetdicom import AE


@contextmanager
def run_dimse_server(class_uids, event_handlers, ssl_context=None):
    """Yield the server's [[destinations]] table."""
    ae = AE("PACS")
    for class_uid in class_uids:
        ae.add_supported_context(class_uid)
    server = ae.start_server(
        ("127.0.0.1", 0), block=False, evt_handlers=event_handlers, ssl_context=ssl_context
    )
    try:
        yield {"ae_title": "PACS", "host": "127.0.0.1", "port": server.server_address[1]}
    finally:
        ae.shutdown()
