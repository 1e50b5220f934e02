"""The service's memory over many images and many connections that send no data.

    python -m benchmarks.endurance DATA [IMAGES]

The frames are a quarter of the size, to save disk space. All are scored, reported and delivered.
"""

import socket
import sys
import time
from functools import partial
from pathlib import Path

import psutil
from pydicom.uid import generate_uid

from benchmarks.environment import (
    OBJECTS_PER_STUDY,
    BenchmarkEnvironment,
    measure_pss_megabytes,
    open_environment,
)
from monai_bundle.frames.image_operations import limit_image_size
from plugin.cli.output import print_table
from testkit import requirements
from testkit.processes import run_process

_STEP_COUNT = 5
_IMAGES_PER_STUDY = 200
_CONNECTION_COUNT = 5000


def main(environment: BenchmarkEnvironment, image_count: int) -> None:
    small_frames = [limit_image_size(frame, 640) for frame in environment.load_frames()]
    files = environment.save_images(environment.build_studies(1, _IMAGES_PER_STUDY, small_frames))
    studies_per_step = image_count // _STEP_COUNT // _IMAGES_PER_STUDY
    with environment.run_service(environment.train_bundle(), quiet_seconds=2) as (harness, pid):
        service = psutil.Process(pid)
        rows = []

        def record_usage(after: str) -> None:
            main_process_megabytes = service.memory_full_info().pss / 1e6
            rows.append(
                (
                    after,
                    f"{measure_pss_megabytes(pid):.0f}",
                    f"{main_process_megabytes:.0f}",
                    service.num_threads(),
                    service.num_fds(),
                )
            )

            print(*rows[-1], file=sys.stderr)

        def send_studies() -> None:
            for _ in range(studies_per_step):
                uid_assignment = f"(0020,000d)={generate_uid()}"
                run_process(
                    requirements.require_tool("dcmodify"),
                    "--gen-inst-uid",
                    "--no-backup",
                    "-m",
                    uid_assignment,
                    *files,
                    check=True,
                )
                environment.run_storescu(harness.port, files)

        for step in range(1, _STEP_COUNT + 1):
            environment.measure_seconds_to_results(
                studies_per_step * OBJECTS_PER_STUDY, send_studies
            )
            record_usage(f"{step * studies_per_step * _IMAGES_PER_STUDY:,} images")
        for port in (harness.port, harness.installation.settings.web.port):
            for _ in range(_CONNECTION_COUNT):
                socket.create_connection(("127.0.0.1", port)).close()
                time.sleep(0.001)  # or the listen backlog overflows, and each retry takes 1 s
        last_files = environment.save_images(environment.build_studies(1, 3))
        environment.measure_seconds_to_results(
            OBJECTS_PER_STUDY, partial(environment.run_storescu, harness.port, last_files)
        )
        record_usage(f"{_CONNECTION_COUNT:,} bare connections to each port")
        frames = [
            frame for event in harness.get_events("image_scored") for frame in event["frames"]
        ]
        print(f"{sum(frame['probability'] is not None for frame in frames)} frames were assessed.")
    print_table(("after", "summed PSS, MB", "the listener's", "threads", "open files"), rows)


if __name__ == "__main__":
    with open_environment(Path(sys.argv[1])) as environment:
        main(environment, int(sys.argv[2]) if len(sys.argv) > 2 else 20000)
