"""The time of each interface, at its usual load and at ten times that.

    python -m benchmarks.interfaces DATA [PART...]

The parts are commands, inputs, backfill and review.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import requests
from dicomweb_client import DICOMwebClient
from pydicom import Dataset

from benchmarks.environment import (
    OBJECTS_PER_STUDY,
    BenchmarkEnvironment,
    measure_median_seconds,
    measure_seconds,
    open_environment,
)
from benchmarks.records import repeat_studies
from benchmarks.training import write_augmented_images
from plugin.cli.output import print_table
from plugin.core.events import EventType
from plugin.database.audit_chain import record_event
from plugin.database.tables import ChainHead
from testkit import dicom
from testkit.console import ConsoleClient
from testkit.monai_label import run_monai_label
from testkit.orthanc import Orthanc
from testkit.processes import run_antrum, wait_until

Row = tuple[str, float, float]


def measure_both_scales(name: str, measure: Callable[[int], float]) -> Row:
    """Return `name`, and the seconds that `measure` gives at scales 1 and 10."""
    return name, measure(1), measure(10)


def measure_commands(environment: BenchmarkEnvironment, bundle: Path) -> Iterator[Row]:
    time_command = partial(measure_seconds, run_antrum, check=True)
    data = {
        scale: write_augmented_images(
            environment.data_directory, environment.create_directory(), 20 * scale, 20 * scale
        )
        for scale in (1, 10)
    }
    yield measure_both_scales(
        "train, 20 images",
        lambda scale: time_command("train", data[scale], "--out", environment.create_directory()),
    )
    yield measure_both_scales(
        "evaluate, 20 images", lambda scale: time_command("evaluate", data[scale])
    )
    directories = {
        scale: environment.save_images(environment.build_studies(scale))[0].parent
        for scale in (1, 10)
    }
    yield measure_both_scales(
        "predict, 40 images",
        lambda scale: time_command("predict", directories[scale], "--bundle", bundle),
    )


def measure_inputs(environment: BenchmarkEnvironment, bundle: Path) -> Iterator[Row]:
    """Yield the time of each transport, until the last result is at the PACS."""
    with environment.run_service(bundle) as (harness, _):
        dicomweb_client = DICOMwebClient(f"{harness.url}/dicom-web", headers=harness.create_token())

        def prepare_storescu(images: list[Dataset], batch_size: int = 400) -> Callable[[], object]:
            files = environment.save_images(images)
            starts = range(0, len(files), batch_size)
            return lambda: [
                environment.run_storescu(harness.port, files[start : start + batch_size])
                for start in starts
            ]

        def prepare_stow(images: list[Dataset]) -> Callable[[], object]:
            starts = range(0, len(images), 40)
            return lambda: [
                dicomweb_client.store_instances(images[start : start + 40]) for start in starts
            ]

        large_frames = [
            cv2.resize(frame, (3840, 2160), interpolation=cv2.INTER_CUBIC)
            for frame in environment.load_frames()
        ]
        transports = {
            "C-STORE, JPEG": lambda scale: prepare_storescu(environment.build_studies(scale)),
            "C-STORE, raw": lambda scale: prepare_storescu(
                [dicom.build_uncompressed(image) for image in environment.build_studies(scale)]
            ),
            "C-STORE, 4K JPEG": lambda scale: prepare_storescu(
                environment.build_studies(scale, frames=large_frames)
            ),
            "C-STORE, an association each": lambda scale: prepare_storescu(
                environment.build_studies(scale), batch_size=1
            ),
            "STOW-RS": lambda scale: prepare_stow(environment.build_studies(scale)),
        }
        for name, prepare in transports.items():
            yield measure_both_scales(
                f"{name}, 40 images",
                lambda scale, prepare=prepare: environment.measure_seconds_to_results(
                    scale * OBJECTS_PER_STUDY, prepare(scale)
                ),
            )


def measure_backfill(environment: BenchmarkEnvironment, bundle: Path) -> Iterator[Row]:
    """Yield the time of a C-GET backfill from Orthanc, until every study is reported."""

    def measure(study_count: int) -> float:
        orthanc = Orthanc()
        with (
            orthanc.run(environment.create_directory()),
            environment.run_service(bundle, destinations=[orthanc.destination]) as (harness, _),
        ):
            orthanc.upload(images := environment.build_studies(study_count))
            command = ("backfill", "--since", images[0].StudyDate, "--config", harness.config)
            fetch_seconds = measure_seconds(run_antrum, *command, check=True)
            return fetch_seconds + measure_seconds(
                harness.wait_for_states, *["reported"] * study_count
            )

    yield measure_both_scales("backfill, 40 images", measure)


def measure_review(environment: BenchmarkEnvironment, bundle: Path) -> Iterator[Row]:
    with environment.run_service(bundle, quiet_seconds=1) as (harness, _):
        files = environment.save_images(
            environment.build_studies(1) + environment.build_studies(1, 400)
        )
        environment.measure_seconds_to_results(
            2 * OBJECTS_PER_STUDY, partial(environment.run_storescu, harness.port, files)
        )
        wait_until(lambda: {study.state for study in harness.get_studies()} == {"delivered"})
        user = ConsoleClient(harness)
        token = harness.create_token("--label")
        study_id_by_scale = {1: 1, 10: 2}
        yield measure_both_scales(
            "study page, 40 images",
            lambda scale: measure_median_seconds(
                partial(user.get, f"/studies/{study_id_by_scale[scale]}"), 5
            ),
        )
        with run_monai_label(harness) as url:

            def infer_images(count: int) -> None:
                for image in range(1, count + 1):
                    requests.post(
                        f"{url}/infer/antrum?image={image}-1", headers=token
                    ).raise_for_status()

            yield measure_both_scales(
                "MONAI Label /infer, 40 images",
                lambda scale: measure_seconds(infer_images, 40 * scale),
            )

    with environment.run_service(bundle) as (harness, _):
        environment.measure_seconds_to_results(
            OBJECTS_PER_STUDY, partial(environment.run_storescu, harness.port, files[:40])
        )
        harness.wait_for_states("delivered")
    time_verification = partial(
        measure_seconds, run_antrum, "audit", "verify", "--config", harness.config, check=True
    )
    repeat_studies(harness, 249)
    usual_seconds = time_verification()
    with harness.database.begin_write() as session:
        for _ in range(9 * session.get_one(ChainHead, 1).length):
            record_event(session, EventType.IMAGE_RECEIVED, instance_uid="1" * 64)
    yield "audit verify, 10,000 images", usual_seconds, time_verification()


PARTS = {
    "commands": measure_commands,
    "inputs": measure_inputs,
    "backfill": measure_backfill,
    "review": measure_review,
}

if __name__ == "__main__":
    parts = [part for name, part in PARTS.items() if name in (sys.argv[2:] or PARTS)]
    with open_environment(Path(sys.argv[1])) as environment:
        bundle_path = environment.train_bundle()
        rows = [
            (name, f"{usual:.2f}", f"{tenfold:.2f}")
            for part in parts
            for name, usual, tenfold in part(environment, bundle_path)
        ]
    print_table(("seconds", "usual", "ten times"), rows)
