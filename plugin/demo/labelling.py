"""The demonstration's MONAI Label server, and the unlabelled studies for it."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, zip_longest
from pathlib import Path

from monai_bundle.training.data.labelled_image import LabelledImage
from plugin.core.errors import ApplicationError
from plugin.core.events import SERVICE
from plugin.operations.monai_label_launcher import LabelServerConfig, start_monai_label
from plugin.storage.installation import Installation

PATIENTS_PER_LABEL = 5
FRAMES_PER_PATIENT = 3

_START_TIMEOUT_SECONDS = 300


def group_into_studies(images: list[LabelledImage]) -> list[list[LabelledImage]]:
    """Return a study for each of the first PATIENTS_PER_LABEL patients, with alternating labels."""
    by_label: dict[str, dict[str, list[LabelledImage]]] = {}
    for image in images:
        by_label.setdefault(image.label, {}).setdefault(image.patient, []).append(image)
    columns = (list(by_patient.values())[:PATIENTS_PER_LABEL] for by_patient in by_label.values())
    return [
        study[:FRAMES_PER_PATIENT] for study in chain.from_iterable(zip_longest(*columns)) if study
    ]


@contextmanager
def run_label_server(
    installation: Installation,
    web_port: int,
    environment_directory: Path,
    log_path: Path,
    print_message: Callable[[str], None],
) -> Iterator[str]:
    """Run MONAI Label on a free loopback port, and yield its URL once it accepts connections."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        config = LabelServerConfig(environment_directory.absolute(), probe.getsockname()[1])
    with (
        log_path.open("wb") as log_file,
        start_monai_label(
            installation, config, SERVICE, print_message, web_port=web_port, log_file=log_file
        ) as server,
    ):
        if not _wait_until_listening(server, config):
            raise ApplicationError(f"MONAI Label did not start. See {log_path}.")
        yield config.url


def _wait_until_listening(server: subprocess.Popen[bytes], config: LabelServerConfig) -> bool:
    """Return True once `server` listens, or False if it exits or times out."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((config.host, config.port)) == 0:
                return True
        time.sleep(0.2)
    return False
