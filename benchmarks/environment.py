"""The benchmarks' common setup: studies as files, DCMTK as sender and PACS, and a service."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from pydicom import Dataset

from monai_bundle.frames.loader import load_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.training.data.discovery import read_labelled_images
from plugin.demo.endoscope import build_gastroscopy
from testkit import dicom, requirements
from testkit.harness import ServiceHarness
from testkit.processes import (
    ANY_FRAME,
    find_free_port,
    run_antrum,
    run_loopback_server,
    run_process,
    run_service,
    wait_until,
)

QUIET_SECONDS = 0.3
OBJECTS_PER_STUDY = 3

_TYPE_2_ATTRIBUTES = dict.fromkeys(
    ("PatientBirthDate", "PatientSex", "StudyID", "AccessionNumber"), ""
)


def measure_seconds(action: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def measure_median_seconds(action: Callable[[], object], repeat_count: int) -> float:
    return float(np.median([measure_seconds(action) for _ in range(repeat_count)]))


def measure_pss_megabytes(pid: int) -> float:
    """Return the summed proportional set size of process `pid` and its descendants."""
    service = psutil.Process(pid)
    processes = [service, *service.children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def _mark_patient(frame: Pixels, number: int) -> Pixels:
    """Darken a corner by `number`, because equal pixels under two patients cause a hold."""
    frame[:8, :8] = 3 * number % 256
    return frame


@dataclass
class BenchmarkEnvironment:
    """The test data, a temporary directory, and the port of a running storescp."""

    data_directory: Path
    directory: Path
    pacs_port: int

    def load_frames(self) -> list[Pixels]:
        return [
            load_frame(image.path)
            for image in read_labelled_images(self.data_directory / "lag/labels.csv")
        ]

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    def train_bundle(self, *options: object) -> Path:
        """Train on lag without evaluation, and return the bundle's path.

        Its scope is any frame, so that each is both classified and scored.
        """
        options += ANY_FRAME
        bundle = self.create_directory() / "bundle"
        labels_path = self.data_directory / "lag/labels.csv"
        run_antrum("train", labels_path, "--out", bundle, "--no-evaluate", *options, check=True)
        return bundle

    def build_studies(
        self, study_count: int, images_per_study: int = 40, frames: Sequence[Pixels] = ()
    ) -> list[Dataset]:
        """Return the images of studies with alternating labels. Each use of a frame shifts it."""
        frames = frames or self.load_frames()
        frames_by_label = frames[: len(frames) // 2], frames[len(frames) // 2 :]
        offsets = itertools.cycle(itertools.product(range(-20, 20), repeat=2))
        return [
            dicom.copy_with(image, **_TYPE_2_ATTRIBUTES)
            for number in range(study_count)
            for image in build_gastroscopy(
                (
                    _mark_patient(np.roll(frame, next(offsets), (0, 1)), number)
                    for frame in itertools.islice(
                        itertools.cycle(frames_by_label[number % 2]), images_per_study
                    )
                ),
                f"P{number}",
            )
        ]

    def save_images(self, images: Sequence[Dataset]) -> list[Path]:
        directory = self.create_directory()
        return [
            dicom.save_dataset(image, directory / f"{index:05}.dcm")
            for index, image in enumerate(images)
        ]

    def run_storescu(self, port: int, files: Sequence[Path]) -> None:
        options = ("--propose-jpeg8", "--required", "-aet", "PACS", "-aec", "ANTRUM")
        run_process(
            requirements.require_tool("storescu"), *options, "127.0.0.1", port, *files, check=True
        )

    def list_received(self) -> list[Path]:
        return list((self.directory / "pacs").iterdir())

    def measure_seconds_to_results(self, count: int, send: Callable[[], object]) -> float:
        """Return the seconds from calling `send` until the PACS has `count` more objects."""
        initial_count = len(self.list_received())
        start = time.time()
        send()
        wait_until(lambda: len(self.list_received()) >= initial_count + count, 3600)
        time.sleep(0.2)
        return max(path.stat().st_mtime for path in self.list_received()) - start

    @contextmanager
    def run_service(
        self, bundle: Path | None, quiet_seconds: float = QUIET_SECONDS, **settings: object
    ) -> Iterator[tuple[ServiceHarness, int]]:
        """Run `antrum serve` on a new installation, and yield its harness and process ID."""
        pacs = {"ae_title": "PACS", "host": "127.0.0.1", "port": self.pacs_port}
        settings = {"scoring": {"workers": 2}, "destinations": [pacs]} | settings
        harness = ServiceHarness(
            self.create_directory(), bundle, listener={"quiet_seconds": quiet_seconds}, **settings
        )
        with run_service(harness.config, harness.port) as process:
            yield harness, process.pid


@contextmanager
def open_environment(data_directory: Path) -> Iterator[BenchmarkEnvironment]:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        port = find_free_port()
        (directory / "pacs").mkdir()
        storescp = [
            requirements.require_tool("storescp"),
            "--output-directory",
            directory / "pacs",
            port,
        ]
        with run_loopback_server(storescp, port, directory):
            yield BenchmarkEnvironment(data_directory, directory, port)
