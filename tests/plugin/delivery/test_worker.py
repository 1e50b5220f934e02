import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydicom import uid

from plugin.demo.pacs import EmbeddedPacs
from testkit import dicom
from testkit.console import ConsoleClient
from testkit.dicom import build_study
from testkit.harness import ServiceHarness, build_destination
from testkit.processes import find_free_port, wait_until


class RejectingPacs(EmbeddedPacs):
    """Responds to summary images with `status`."""

    status = 0xA700

    def handle_store(self, event):
        if event.request.AffectedSOPClassUID != uid.SecondaryCaptureImageStorage:
            return super().handle_store(event)
        self.offered = event.request.AffectedSOPInstanceUID
        return self.status if self.status == 0xA700 else super().handle_store(event) or self.status


def test_results_wait_for_a_pacs_that_is_down_across_a_restart(tmp_path, bundle, pacs):
    unavailable = {"ae_title": "AWAY", "host": "127.0.0.1", "port": find_free_port()}
    with ServiceHarness(tmp_path, bundle, [unavailable]).run() as harness:
        pacs.send_images(images := build_study(), harness.port)
        assert "Connection refused" in harness.wait_for_states("failed")[0].note
    with (
        ServiceHarness(tmp_path, bundle, [unavailable]).run() as harness,
        EmbeddedPacs("AWAY", unavailable["port"]) as restarted,
    ):
        results = restarted.wait_for_results(images[0].StudyInstanceUID)
        harness.wait_for_states("delivered")
    (reported,) = harness.get_events("study_reported")
    assert {result.SOPInstanceUID for result in results} == {
        o["uid"] for o in reported["objects"].values()
    }


def test_failure_status_is_not_a_delivery_but_a_warning_is(tmp_path, bundle):
    with (
        RejectingPacs() as pacs,
        ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).run() as harness,
    ):
        pacs.send_images(build_study(), harness.port)
        assert "0xA700" in harness.wait_for_states("failed")[0].note
        assert {e["object"] for e in harness.get_events("object_delivered")} == {"text", "outlines"}
        refused, pacs.status = pacs.offered, 0xB000
        harness.wait_for_states("delivered")
    assert [result.SOPInstanceUID for result in pacs.received[2:]] == [refused]


def test_destination_that_hangs_delays_no_other(tmp_path, bundle, pacs):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        unresponsive = {
            "ae_title": "HUNG",
            "host": "127.0.0.1",
            "port": silent.getsockname()[1],
            "timeout_seconds": 300,
        }
        with ServiceHarness(
            tmp_path, bundle, [unresponsive, build_destination(pacs)]
        ).run() as harness:
            pacs.send_images(images := build_study(), harness.port)
            assert len(pacs.wait_for_results(images[0].StudyInstanceUID)) == 3
            assert harness.get_events("delivery_failed") == []
            silent.close()


def test_results_can_go_back_to_whoever_sent_the_study(tmp_path, bundle):
    with EmbeddedPacs("EAST") as east, EmbeddedPacs("WEST") as west, EmbeddedPacs("ALL") as archive:
        destinations = [
            build_destination(east, senders=["EAST"]),
            build_destination(west, senders=["WEST"]),
            build_destination(archive),
        ]
        with ServiceHarness(
            tmp_path, bundle, destinations, {"allowed_callers": ["EAST", "WEST"]}
        ).run() as harness:
            east.send_images(build_study(patient="E"), harness.port)
            west.send_images(build_study(patient="W"), harness.port)
            harness.wait_for_states("delivered", "delivered")
    patients = [
        "".join(sorted(result.PatientID for result in p.received)) for p in (east, west, archive)
    ]
    assert patients == ["EEE", "WWW", "EEEWWW"]


def test_pacs_without_storage_commitment_still_counts_as_delivered(tmp_path, bundle, pacs):
    with ServiceHarness(
        tmp_path, bundle, [build_destination(pacs, storage_commitment=True)]
    ).run() as harness:
        pacs.send_images(build_study(), harness.port)
        harness.wait_for_states("delivered")
    assert {e["answer"] for e in harness.get_events("object_delivered")} == {
        "stored; it has no storage commitment"
    }


def test_old_version_is_rejected_only_after_its_replacement_has_arrived(tmp_path, bundle):
    *images, late = build_study(5)
    with (
        RejectingPacs() as pacs,
        ServiceHarness(
            tmp_path, bundle, [build_destination(pacs, rejection_notes=True)]
        ).run() as harness,
    ):
        pacs.status = 0
        pacs.send_images(images, harness.port)
        old = [result.SOPInstanceUID for result in pacs.wait_for_results(late.StudyInstanceUID)]
        pacs.status = 0xA700
        pacs.send_images([late], harness.port)
        pacs.wait_for_results(late.StudyInstanceUID, 7)
        wait_until(lambda: len(harness.get_events("delivery_failed")) >= 2)
        assert get_rejected_uids(pacs) == set(old[:2])
        pacs.status = 0
        note = pacs.wait_for_results(late.StudyInstanceUID, 9)[-1]
    assert get_rejected_uids(pacs) == set(old)
    assert note.ConceptNameCodeSequence[0].CodeValue == "113001"
    assert dicom.run_dciodvfy(note, tmp_path) == []


def get_rejected_uids(pacs):
    return {
        each
        for result in pacs.received
        if result.Modality == "KO"
        for each in dicom.get_evidence_uids(result)
    }


class AbortingPacs(EmbeddedPacs):
    def handle_store(self, event):
        if event.dataset.PatientID != "BAD":
            return super().handle_store(event)
        event.assoc.abort()
        return 0


def test_object_that_draws_an_abort_blocks_no_other(tmp_path, bundle):
    with (
        AbortingPacs() as pacs,
        ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).run() as harness,
    ):
        pacs.send_images(build_study(3, patient="BAD") + build_study(3), harness.port)
        harness.wait_for_states("failed", "delivered")


@pytest.mark.parametrize("status", [403, 422, 500, 503, None])
def test_object_that_draws_an_http_error_blocks_no_other(tmp_path, bundle, pacs, status):
    class StowHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            is_bad = b"REFUSED" in self.rfile.read(int(self.headers["Content-Length"]))
            if status or not is_bad:
                self.send_response(status if is_bad else 200)
                self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), StowHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        web = {"url": f"http://127.0.0.1:{server.server_port}/dicom-web"}
        with ServiceHarness(tmp_path, bundle, [web], {"quiet_seconds": 0.5}).run() as harness:
            pacs.send_images(build_study(3, patient="REFUSED"), harness.port)
            harness.wait_for_states("failed")
            pacs.send_images(build_study(3), harness.port)
            harness.wait_for_states("failed", "delivered")
        server.shutdown()


@pytest.mark.parametrize("wrong", [{"port": 1}, {}], ids=["other address", "same address"])
def test_results_follow_a_corrected_ae_title(tmp_path, bundle, pacs, wrong):
    pacs._ae.require_called_aet = True
    with ServiceHarness(
        tmp_path, bundle, [build_destination(pacs, ae_title="TYPO", **wrong)]
    ).run() as harness:
        pacs.send_images(build_study(3), harness.port)
        harness.wait_for_states("failed")
    with ServiceHarness(tmp_path, bundle, [build_destination(pacs)]).run() as harness:
        if wrong:
            admin = ConsoleClient(harness, "admin", "--role", "admin")
            assert "Send to PACS" in admin.get("/status").text
            assert pacs.received == []
            admin.post("/status/retry", destination="TYPO")
        harness.wait_for_states("delivered")
    assert len(pacs.received) == 3
