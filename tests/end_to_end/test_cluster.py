"""Scoring on a real Dask cluster, over TLS on loopback."""

import sys
from contextlib import ExitStack

import pytest
from sqlalchemy import select

from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import Bundle
from plugin.core.errors import ApplicationError
from plugin.database.tables import Image
from testkit.certificates import issue_certificates
from testkit.dicom import build_study
from testkit.harness import ServiceHarness, build_destination
from testkit.load import assert_nothing_lost, send_continuously, wait_for_acknowledgements
from testkit.processes import find_free_port, run_server, wait_until


def test_cluster_matches_local_results_after_worker_and_scheduler_crash(tmp_path, bundle, pacs):
    tls = issue_certificates(tmp_path)
    port = find_free_port()
    address = f"tls://127.0.0.1:{port}"
    common_options = [
        "--tls-ca-file",
        tls["trusted"],
        "--tls-cert",
        tls["certificate"],
        "--tls-key",
        tls["key"],
    ]
    common_options += [
        "--host",
        "127.0.0.1",
        "--protocol",
        "tls",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]

    def run_dask(program, port, *arguments):
        command = [
            sys.executable,
            "-m",
            f"distributed.cli.dask_{program}",
            *arguments,
            *common_options,
        ]
        return run_server(command, port, tmp_path / f"{program}-{port}.log")

    def run_scheduler():
        return run_dask("scheduler", port, "--port", port)

    def run_worker():
        worker_port = find_free_port()
        options = [
            "--worker-port",
            worker_port,
            "--nthreads",
            1,
            "--no-nanny",
            "--local-directory",
            tmp_path,
        ]
        return run_dask("worker", worker_port, address, *options)

    scoring = {"workers": 1, "cluster": address, "cluster_tls": tls}
    harness = ServiceHarness(tmp_path, bundle, [build_destination(pacs)], scoring=scoring)
    with harness.run():
        pacs.send_images(early_images := build_study(patient="EARLY"), harness.port)
        with ExitStack() as stack:
            first_scheduler = stack.enter_context(run_scheduler())
            assert harness.get_events("image_scored") == []
            workers = [stack.enter_context(run_worker()) for _ in range(2)]
            wait_until(lambda: harness.get_events("image_scored"))
            with send_continuously(pacs, harness.port, interval_seconds=0) as acknowledged:
                wait_for_acknowledgements(acknowledged, 10)
                workers[0].kill()
                wait_for_acknowledgements(acknowledged, 6)
            assert_nothing_lost(harness, pacs, early_images + acknowledged)
            workers[1].kill()
            pacs.send_images(late_images := build_study(patient="LATE"), harness.port)
            first_scheduler.kill()
        with run_scheduler(), run_worker():
            assert_nothing_lost(harness, pacs, late_images)

    scorer = load_scorer(Bundle.open(bundle))
    with harness.database.begin_read() as session:
        for image in session.scalars(select(Image)):
            frames = scorer.score_frames(harness.installation.spool.get_path(image.file))
            assert image.assessment.raw_results == [frame.result for _, frame in frames]


def test_cluster_setting_rejects_address_without_tls(tmp_path):
    with pytest.raises(ApplicationError, match="needs a tls:// address"):
        ServiceHarness(tmp_path, None, scoring={"cluster": "tcp://192.0.2.1:8786"})
