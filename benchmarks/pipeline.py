"""Antrum against the baseline, end to end, with its latency, memory and start-up.

    python -m benchmarks.pipeline DATA

10 studies of 40 frames of lag, as 1280x1024 JPEG, from DCMTK's storescu to its storescp. Each
side first gets two images to warm up on. The default model's round is short enough for transient
load to dominate it, so its result is the median of three: one before the baseline's, two after.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
from pynetdicom import build_context

from benchmarks.environment import (
    OBJECTS_PER_STUDY,
    QUIET_SECONDS,
    BenchmarkEnvironment,
    measure_median_seconds,
    measure_pss_megabytes,
    measure_seconds,
    open_environment,
)
from dicom_listener.client.association import open_association
from dicom_listener.config import PeerConfig
from plugin.cli.output import print_table
from testkit.harness import ServiceHarness
from testkit.processes import find_free_port, run_antrum, run_process, run_server

STUDY_COUNT = 10


def measure_throughput(
    environment: BenchmarkEnvironment, port: int, files: list[Path], objects_per_study: int
) -> float:
    """Return the images per second from sending `files` to the last result, after a warm-up."""
    warm_up_files = environment.save_images(environment.build_studies(1, 2))
    environment.measure_seconds_to_results(
        objects_per_study, partial(environment.run_storescu, port, warm_up_files)
    )
    return len(files) / environment.measure_seconds_to_results(
        STUDY_COUNT * objects_per_study, partial(environment.run_storescu, port, files)
    )


def measure_baseline_throughput(environment: BenchmarkEnvironment, files: list[Path]) -> float:
    port = find_free_port()
    command = [
        sys.executable,
        "-m",
        "benchmarks.baseline",
        port,
        environment.pacs_port,
        QUIET_SECONDS,
    ]
    with run_server(command, port, environment.directory / "baseline.log"):
        return measure_throughput(environment, port, files, objects_per_study=1)


def measure_antrum_throughput(
    environment: BenchmarkEnvironment, bundle: Path, files: list[Path]
) -> float:
    with environment.run_service(bundle) as (harness, _):
        images_per_second = measure_throughput(environment, harness.port, files, OBJECTS_PER_STUDY)
        frames = [
            frame for event in harness.get_events("image_scored") for frame in event["frames"]
        ]
    if any(frame["probability"] is None for frame in frames):
        sys.exit("Some frames were rejected, which would overstate the throughput.")
    return images_per_second


def measure_store_latencies(
    environment: BenchmarkEnvironment, harness: ServiceHarness
) -> list[float]:
    """Return the seconds of each C-STORE from a sender that is faster than scoring."""
    images = environment.build_studies(STUDY_COUNT)
    latencies = []
    context = build_context(images[0].SOPClassUID, images[0].file_meta.TransferSyntaxUID)

    def send() -> None:
        listener = PeerConfig(ae_title="ANTRUM", host="127.0.0.1", port=harness.port)
        with open_association(listener, "PACS", [context]) as association:
            latencies.extend(measure_seconds(association.send_c_store, image) for image in images)

    environment.measure_seconds_to_results(STUDY_COUNT * OBJECTS_PER_STUDY, send)
    return latencies


def measure_result_delay(environment: BenchmarkEnvironment, bundle: Path) -> float:
    """Return the most seconds, of 4 studies, from the inactivity timeout to the last result.

    The timeout is long enough for scoring to finish within it.
    """
    quiet_seconds = 2
    delays = []
    with environment.run_service(bundle, quiet_seconds) as (harness, _):
        files = environment.save_images(environment.build_studies(4))
        for study in batched(files, 40, strict=True):
            environment.run_storescu(harness.port, study)
            delays.append(
                environment.measure_seconds_to_results(OBJECTS_PER_STUDY, lambda: None)
                - quiet_seconds
            )
    return max(delays)


def measure_cold_start(command: Callable[..., object], *arguments: object) -> float:
    return measure_median_seconds(partial(command, *arguments, check=True), 3)


def main(environment: BenchmarkEnvironment) -> None:
    default_bundle = environment.train_bundle()
    paper_bundle = environment.train_bundle("--profile", "paper", "--epochs", 0)
    files = environment.save_images(environment.build_studies(STUDY_COUNT))
    rounds = {"default model": [measure_antrum_throughput(environment, default_bundle, files)]}
    baseline_rate = measure_baseline_throughput(environment, files)
    rounds["default model"] += [
        measure_antrum_throughput(environment, default_bundle, files) for _ in range(2)
    ]
    whole_frame_bundle = environment.train_bundle("--whole-frame")
    rounds["--whole-frame"] = [measure_antrum_throughput(environment, whole_frame_bundle, files)]
    rounds["paper profile"] = [measure_antrum_throughput(environment, paper_bundle, files)]
    rows = [("baseline", f"{baseline_rate:.2f} images/s")]
    for name, rates in rounds.items():
        formatted_rates = ", ".join(f"{value:.1f}" for value in rates)
        rows.append((name, f"{formatted_rates} images/s, {np.median(rates) / baseline_rate:.1f}x"))
    with environment.run_service(default_bundle) as (harness, pid):
        measure_throughput(environment, harness.port, files, OBJECTS_PER_STUDY)
        latencies = measure_store_latencies(environment, harness)
        pss_megabytes = measure_pss_megabytes(pid)
    result_delay = measure_result_delay(environment, default_bundle)
    help_seconds = measure_cold_start(run_antrum, "--help")
    predict_arguments = ("predict", files[0], "--bundle", default_bundle)
    predict_seconds = measure_cold_start(run_antrum, *predict_arguments)
    import_seconds = measure_cold_start(run_process, sys.executable, "-c", "import monai")
    rows += [
        ("end of quiet time to results", f"{result_delay:.2f} s"),
        ("C-STORE answer, 99th percentile", f"{1000 * np.percentile(latencies, 99):.0f} ms"),
        ("summed PSS with 2 workers", f"{pss_megabytes / 1000:.2f} GB"),
        ("antrum --help", f"{help_seconds:.2f} s"),
        ("antrum predict, one image", f"{predict_seconds:.1f} s"),
        ("import monai", f"{import_seconds:.1f} s"),
    ]
    print_table(("measure", "result"), rows)


if __name__ == "__main__":
    with open_environment(Path(sys.argv[1])) as environment:
        main(environment)
