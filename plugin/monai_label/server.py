"""The server process: MONAI Label's own ASGI app and the review page, behind authorisation."""

import argparse
import os
import signal
import sys
import threading

import uvicorn

from plugin.monai_label.authorisation import AuthorisationMiddleware
from plugin.monai_label.page import create_page_app
from plugin.monai_label.threaded_app import ThreadedApp


def _terminate_on_parent_exit() -> None:
    """Send SIGTERM to this process when the parent's pipe on standard input closes."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _run_server() -> None:
    from monailabel.app import app

    parser = argparse.ArgumentParser()
    parser.add_argument("host")
    parser.add_argument("port", type=int)
    parser.add_argument("--certificate")
    parser.add_argument("--key")
    arguments = parser.parse_args()
    threading.Thread(target=_terminate_on_parent_exit, daemon=True).start()
    uvicorn.run(
        AuthorisationMiddleware(ThreadedApp(app), create_page_app()),
        host=arguments.host,
        port=arguments.port,
        ssl_certfile=arguments.certificate,
        ssl_keyfile=arguments.key,
        ws="none",
        access_log=False,
        proxy_headers=False,  # the client's address counts towards the limit on login attempts
        timeout_graceful_shutdown=2,
    )


if __name__ == "__main__":
    _run_server()
    os._exit(0)  # MONAI Label's scheduler thread would keep the process alive
