"""`antrum export`."""

import csv
import json

import cv2
import numpy as np
import pytest
from PIL import Image

from plugin.core.errors import ApplicationError
from plugin.demo.drawing import draw_frame
from testkit.console import ConsoleClient
from testkit.dicom import build_study
from testkit.harness import ServiceHarness
from testkit.permissions import get_mode
from testkit.processes import ANY_FRAME, invoke_command

TEXT_AREA = np.s_[392:412, 180:330]  # in an exported frame


def draw_named_frame(seed, positive):
    frame = draw_frame(seed, positive=positive)
    return cv2.putText(
        frame, "QUIXOTE 1931-05-17", (200, 410), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255,) * 3, 1
    )


def read_rows(directory):
    return list(csv.DictReader((directory / "labels.csv").read_text("utf-8-sig").splitlines()))


def test_export_is_pseudonymised_stable_and_cannot_pass_as_external_test(tmp_path, pacs):
    with ServiceHarness(tmp_path, None).run() as harness:
        with pytest.raises(ApplicationError, match="no labelled frame"):
            harness.run_command("export", tmp_path / "empty")
        user = ConsoleClient(harness)

        def review_study(study_id, patient_number):
            is_positive = patient_number % 2 == 0
            frames = [draw_named_frame(700 + 3 * study_id + n, is_positive) for n in range(3)]
            document = np.full((512, 640, 3), 250, np.uint8)
            patient = f"ZX8190{patient_number}"
            pacs.send_images(build_study(frames=[*frames, document], patient=patient), harness.port)
            harness.wait_for_states(*["reviewed"] * (study_id - 1), "collected")
            user.open_study(study_id).save(outcome="positive" if is_positive else "negative")

        for number in range(1, 6):
            review_study(number, number)
        assert "Wrote 15 frames of 5 patients" in harness.run_command("export", tmp_path / "all")
        assert len(harness.get_events("data_set_exported")) == 5
        harness.run_command("train", "--reviewed", "--no-evaluate", *ANY_FRAME)
        review_study(6, 1)
        harness.run_command("export", tmp_path / "training", "--training")
        harness.run_command("export", tmp_path / "held-out", "--held-out")

    rows = read_rows(tmp_path / "all")
    assert {(row["patient"], row["source_hash"]) for row in rows} < {
        (row["patient"], row["source_hash"])
        for name in ("training", "held-out")
        for row in read_rows(tmp_path / name)
    }
    assert get_mode(tmp_path / "all") == 0o700
    for path in (tmp_path / "all").rglob("*.*"):
        assert b"ZX8190" not in path.read_bytes().upper() + str(path).upper().encode()
    for row in rows:
        with Image.open(tmp_path / "all" / row["path"]) as image:
            assert not image.info
            assert not np.asarray(image)[TEXT_AREA].any()
    assert (tmp_path / "all/contact-sheet-001.jpg").is_file()

    def list_failures(name):
        (candidate,) = (tmp_path / "data/models").iterdir()
        result = invoke_command("evaluate", tmp_path / name, "--bundle", candidate, "--json")
        return " ".join(json.loads(result.stdout)["not_validated_because"])

    assert "trained on 15 of these frames" in list_failures("training"), "3 are of a later exam"
    assert "trained on" not in list_failures("held-out")
    invoke_command("train", tmp_path / "all", "--out", tmp_path / "b", "--no-evaluate", *ANY_FRAME)
