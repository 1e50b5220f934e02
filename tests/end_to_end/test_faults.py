"""Fault injection into real processes. `--long` runs it for the duration that the docs state."""

import json
import os
import random
import resource
import signal
import socket
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import requests

from plugin.database.tables import get_utc_now
from plugin.delivery import worker
from plugin.delivery.dicom_transport import DicomTransport
from plugin.demo.pacs import EmbeddedPacs
from plugin.runtime import backoff
from testkit import requirements
from testkit.console import ConsoleClient
from testkit.dicom import build_study
from testkit.harness import ServiceHarness, build_destination
from testkit.load import assert_nothing_lost, send_continuously, wait_for_acknowledgements
from testkit.postgresql import run_postgresql
from testkit.processes import run_process, run_service, wait_until


def list_workers(service):
    """Return the worker processes, which are children of the service's fork server."""
    return [
        worker_process
        for child in psutil.Process(service.pid).children()
        for worker_process in child.children()
    ]


def have_exited(processes):
    def has_exited(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_exited, processes))


def get_http_status(harness, path):
    return requests.get(harness.url + path, timeout=30).status_code


def test_service_loses_no_acknowledged_image_on_sigkill(tmp_path, bundle, pacs, is_long_run):
    settings = {"scoring": {"workers": 2}, "listener": {"quiet_seconds": 0.3}}
    harness = ServiceHarness(tmp_path, bundle, [build_destination(pacs)], **settings)
    rng = random.Random(0)
    with send_continuously(pacs, harness.port) as acknowledged:
        for _ in range(25 if is_long_run else 1):  # three workers and the service each time
            with run_service(harness.config, harness.port) as service:
                for _ in range(3):
                    time.sleep(rng.uniform(0.2, 1.2))
                    with suppress(psutil.NoSuchProcess):
                        rng.choice(wait_until(lambda: list_workers(service))).kill()
                time.sleep(rng.uniform(0, 1.5))
                descendants = psutil.Process(service.pid).children(recursive=True)
                service.kill()
            wait_until(lambda: have_exited(descendants))  # noqa: B023
    with harness.run():
        assert_nothing_lost(harness, pacs, acknowledged)
    study_count = len(harness.get_studies())
    print(f"{len(acknowledged)} images, {study_count} studies, {len(pacs.received)} objects")


def test_service_survives_full_disk_logs_no_patient_data_and_stops_on_sigterm(
    tmp_path, bundle, pacs
):
    identifiers = {"PatientName": "Secretname^Hidden", "AccessionNumber": "SECRETACCESSION"}
    with socket.create_server(("127.0.0.1", 0)) as silent_socket:
        hanging_destination = build_destination(
            pacs, name="hangs", port=silent_socket.getsockname()[1], senders=["ROOM"]
        )
        listener = {"allowed_callers": ["PACS", "ROOM"]}
        harness = ServiceHarness(
            tmp_path, bundle, [build_destination(pacs), hanging_destination], listener
        )
        with run_service(harness.config, harness.port) as service:
            images = build_study(
                8, patient="SECRETID", PatientBirthDate="SECRETDATE", **identifiers
            )
            assert pacs.send_images(images[:4], harness.port) == [0] * 4
            # Every write past a file's first byte now fails, in the spool and in the database.
            limits = resource.prlimit(
                service.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY)
            )
            assert pacs.send_images(images[4:], harness.port) == [0xA700] * 4
            time.sleep(2)
            resource.prlimit(service.pid, resource.RLIMIT_FSIZE, limits)
            assert pacs.send_images(images[4:], harness.port) == [0] * 4
            assert_nothing_lost(harness, pacs, images)

            assert pacs.send_images(
                build_study(1, patient="SECRETID", StudyInstanceUID="x"), harness.port
            ) == [0xC000]
            ConsoleClient(harness).get("/", search="Secretname", since="Secretname")
            metrics = requests.get(f"{harness.url}/metrics", headers=harness.create_token()).text
            assert 'antrum_frames_total{outcome="positive"} 8' in metrics
            assert 'antrum_failures_total{step="store"} 5' in metrics
            assert 'antrum_outbox_objects{destination="PACS"} 0' in metrics

            pacs.ae_title = "ROOM"
            pacs.send_images(build_study(patient="SECRETID"), harness.port)
            silent_socket.settimeout(30)
            with (
                silent_socket.accept()[0],
                send_continuously(pacs, harness.port, interval_seconds=0) as acknowledged,
            ):
                wait_for_acknowledgements(acknowledged, 10)
                descendants = psutil.Process(service.pid).children(recursive=True)
                start = time.monotonic()
                # The kernel may deliver a signal to any thread, so target a non-main thread.
                threads = {thread.id for thread in psutil.Process(service.pid).threads()}
                os.kill(min(threads - {service.pid}), signal.SIGTERM)
                assert service.wait(10) == 0
                wait_until(lambda: have_exited(descendants), 10 - (time.monotonic() - start))

    log = harness.config.with_suffix(".log").read_text()
    assert "secret" not in (log + metrics).lower()
    events = [json.loads(line)["event"] for line in log.splitlines()]
    assert (events[0], events[-1]) == ("service_started", "service_stopped")


def test_store_is_refused_while_database_is_unavailable(tmp_path, bundle, pacs):
    with run_postgresql() as server:
        harness = ServiceHarness(
            tmp_path, bundle, [build_destination(pacs)], database_url=server.create_database()
        )
        with harness.run():
            with send_continuously(pacs, harness.port) as acknowledged:
                wait_for_acknowledgements(acknowledged, 6)
                server.crash()
                assert pacs.send_images(build_study(1), harness.port) == [0xA700]
                assert (
                    get_http_status(harness, "/healthz"),
                    get_http_status(harness, "/readyz"),
                ) == (200, 503)
                server.start()
                wait_for_acknowledgements(acknowledged, 6)
            assert get_http_status(harness, "/readyz") == 200
            assert_nothing_lost(harness, pacs, acknowledged)


@pytest.mark.parametrize("killed_index", [0, 1], ids=["leader", "follower"])
def test_two_services_send_one_report_and_fail_over(
    tmp_path, bundle, pacs, postgresql, killed_index
):
    shared_settings = {"database_url": postgresql.create_database(), "data_dir": tmp_path / "data"}
    harnesses = []
    for name in "ab":
        (tmp_path / name).mkdir()
        harnesses.append(
            ServiceHarness(tmp_path / name, bundle, [build_destination(pacs)], **shared_settings)
        )
    ports = [harness.port for harness in harnesses]
    with ExitStack() as stack:
        service = stack.enter_context(
            run_service(harnesses[killed_index].config, ports[killed_index])
        )
        stack.enter_context(harnesses[1 - killed_index].run())
        for image, port in zip(images := build_study(4), ports * 2, strict=True):
            assert pacs.send_images([image], port) == [0]
        assert_nothing_lost(harnesses[0], pacs, images)
        assert len({result.SOPInstanceUID for result in pacs.received}) == 3

        for process in list_workers(service):  # so that it is killed with jobs in progress
            process.suspend()
        with send_continuously(pacs, *ports, interval_seconds=0) as acknowledged:
            wait_for_acknowledgements(acknowledged, 12)
            for process in (psutil.Process(service.pid), *list_workers(service)):
                process.kill()
        assert_nothing_lost(harnesses[0], pacs, acknowledged)


def test_delivery_after_day_long_outage_sends_each_object_once(
    tmp_path, bundle, pacs, monkeypatch, is_long_run
):
    """The delivery worker's simulated clock skips each backoff, so every attempt is made."""
    with EmbeddedPacs() as stopped_pacs:
        pass
    with ServiceHarness(tmp_path, bundle, [build_destination(stopped_pacs)]).run() as harness:
        pacs.send_images(images := build_study() + build_study(patient="P2"), harness.port)
        harness.wait_for_states("failed", "failed")

    elapsed = timedelta()
    attempt_count = 0
    minutes = 24 * 60 if is_long_run else 30
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: elapsed.total_seconds()))
    for module in (worker, backoff):
        monkeypatch.setattr(module, "get_utc_now", lambda: get_utc_now() + elapsed)
    (destination,) = harness.installation.settings.destinations
    transport = DicomTransport(destination, "ANTRUM")
    delivery_worker = worker.DeliveryWorker(harness.installation, destination, transport, None)
    failure_count = len(harness.get_events("delivery_failed"))
    while elapsed < timedelta(minutes=minutes):
        wait = delivery_worker._run_step()
        elapsed += timedelta(seconds=1 if wait is None else wait)  # None: nothing is due yet
        attempt_count += wait == 0
    assert minutes / 2 <= attempt_count <= minutes / 2 + 10
    assert len(harness.get_events("delivery_failed")) == failure_count
    with EmbeddedPacs(port=stopped_pacs.port) as restarted_pacs:
        elapsed += timedelta(minutes=2)
        delivery_worker._run_step()
        assert_nothing_lost(harness, restarted_pacs, images)
        assert len(restarted_pacs.received) == 6


def test_store_succeeds_with_many_idle_http_connections(tmp_path, pacs):
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    harness = ServiceHarness(tmp_path, None)
    with run_service(harness.config, harness.port):
        with ExitStack() as idle_connections:
            for _ in range(1100):
                address = "127.0.0.1", harness.installation.settings.web.port
                idle_connections.enter_context(socket.create_connection(address))
                time.sleep(0.001)
            # From another process, because this one has no low file descriptors left.
            echo_arguments = ("-aet", "PACS", "-aec", "ANTRUM", "127.0.0.1", harness.port)
            assert (
                run_process(requirements.require_tool("echoscu"), *echo_arguments).returncode == 0
            )
        assert pacs.send_images(build_study(1), harness.port) == [0]
