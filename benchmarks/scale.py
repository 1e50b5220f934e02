"""Response times with a thousand images in the database, and with a million.

    python -m benchmarks.scale DATA [IMAGES] [postgresql]

Both services run at once and are measured alternately, so that machine load affects both.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import requests

from benchmarks.environment import (
    OBJECTS_PER_STUDY,
    BenchmarkEnvironment,
    measure_seconds,
    open_environment,
)
from benchmarks.records import repeat_studies
from plugin.audit.history import iter_history
from plugin.cli.output import print_table
from testkit.console import ConsoleClient
from testkit.harness import ServiceHarness
from testkit.postgresql import run_postgresql
from testkit.processes import run_service

_ROUND_COUNT = 9


def create_populated_installation(
    environment: BenchmarkEnvironment, bundle: Path, image_count: int, settings: dict[str, str]
) -> ServiceHarness:
    with environment.run_service(bundle, **settings) as (harness, _):
        environment.measure_seconds_to_results(
            OBJECTS_PER_STUDY,
            lambda: environment.run_storescu(
                harness.port, environment.save_images(environment.build_studies(1))
            ),
        )
        harness.wait_for_states("delivered")
    repeat_studies(harness, image_count // 40 - 1)
    return harness


def build_actions(
    environment: BenchmarkEnvironment, harness: ServiceHarness
) -> dict[str, Callable[[], object]]:
    user = ConsoleClient(harness)
    token = harness.create_token("--label")
    files = [environment.save_images(environment.build_studies(1, 10)) for _ in range(_ROUND_COUNT)]

    def build_page_request(path: str, **query: str) -> Callable[[], object]:
        return lambda: user.get(path, **query).raise_for_status()

    def build_api_request(path: str) -> Callable[[], object]:
        return lambda: requests.get(harness.url + path, headers=token).raise_for_status()

    def read_patient_history() -> None:
        with harness.database.begin_read() as session:
            assert len(list(iter_history(session, "P0_7_", None))) > 80

    return {
        "worklist": build_page_request("/"),
        "worklist, searched": build_page_request("/", search="P0_7_"),
        "worklist, filtered": build_page_request("/", state="failed"),
        "a patient's history": read_patient_history,
        "study page": build_page_request("/studies/1"),
        "status page": build_page_request("/status"),
        "metrics": build_api_request("/metrics"),
        "most uncertain frame": build_api_request("/api/frames/next"),
        "count of frames": build_api_request("/api/frames/count"),
        "ingestion of 10 images": lambda: environment.run_storescu(harness.port, files.pop()),
    }


def main(environment: BenchmarkEnvironment, image_count: int, postgresql: bool) -> None:
    with ExitStack() as stack:
        server = stack.enter_context(run_postgresql()) if postgresql else None
        bundle = environment.train_bundle()
        action_sets = []
        for size in (1000, image_count):
            harness = create_populated_installation(
                environment,
                bundle,
                size,
                {"database_url": server.create_database()} if server else {},
            )
            stack.enter_context(run_service(harness.config, harness.port))
            action_sets.append(build_actions(environment, harness))
        rows = []
        for name in action_sets[0]:
            small_seconds, large_seconds = np.median(
                [
                    [measure_seconds(actions[name]) for actions in action_sets]
                    for _ in range(_ROUND_COUNT)
                ],
                0,
            )
            rows.append(
                (
                    name,
                    f"{1000 * small_seconds:.1f}",
                    f"{1000 * large_seconds:.1f}",
                    f"{large_seconds / small_seconds:.1f}",
                )
            )
        print_table(("ms", "1,000 images", f"{image_count:,}", "ratio"), rows)


if __name__ == "__main__":
    with open_environment(Path(sys.argv[1])) as environment:
        main(
            environment, int(sys.argv[2]) if len(sys.argv) > 2 else 10**6, "postgresql" in sys.argv
        )
