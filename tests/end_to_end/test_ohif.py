"""The results as an endoscopist sees them: OHIF in Chromium, reading from Orthanc."""

import io

import numpy as np
import pytest
from PIL import Image

from testkit import dicom, ohif
from testkit.console import ConsoleClient
from testkit.dicom import build_study, filter_results
from testkit.harness import ServiceHarness
from testkit.orthanc import Orthanc
from testkit.processes import wait_until

VIEWPORT = "[data-cy=viewport-pane]"


@pytest.fixture(scope="module")
def open_named_study(tmp_path_factory, bundle):
    directory = tmp_path_factory.mktemp("ohif")
    orthanc = Orthanc()
    # Off centre in a larger frame, so that a wrong offset or scale cannot go unnoticed.
    shifted = [np.pad(dicom.get_frame_pixels(n), ((20, 120), (300, 20), (0, 0))) for n in range(3)]
    studies = {
        "positive": build_study(patient="DRAWN-1", frames=shifted),
        "negative": build_study(3, patient="DRAWN-2", positive=False),
        "dark": build_study(
            patient="DRAWN-3", frames=[dicom.get_frame_pixels(n) // 3 for n in range(3)]
        ),
        "signed": build_study(3, patient="DRAWN-4"),
    }
    harness = ServiceHarness(
        directory, bundle, [orthanc.destination], {"port": orthanc.antrum_port, "quiet_seconds": 2}
    )
    with orthanc.run(directory), ohif.open_viewer(orthanc) as open_study:
        with harness.run():
            orthanc.send_to_antrum([image for images in studies.values() for image in images])
            harness.wait_for_states(*["delivered"] * 4)
            signed_study_id = 1 + [summary.patient_id for summary in harness.get_studies()].index(
                "DRAWN-4"
            )
            reviewer = ConsoleClient(harness, "reviewer", "--full-name", "Reviewer")
            reviewer.open_study(signed_study_id).save(outcome="negative")
            assert reviewer.open_study(signed_study_id).sign().ok
            wait_until(lambda: len(orthanc.get_results(studies["signed"][0].StudyInstanceUID)) == 6)

        def open_by_name(name):
            study_uid = studies[name][0].StudyInstanceUID
            page, errors = open_study(study_uid)
            # OHIF throws, or stays black, if a series is replaced before it has been drawn.
            wait_until(lambda: get_mucosa_mask(capture_viewport(page)).mean() > 0.2)
            return page, errors, orthanc.get_results(study_uid)

        yield open_by_name


def capture_viewport(page):
    return np.asarray(
        Image.open(io.BytesIO(page.locator(VIEWPORT).screenshot())).convert("RGB")
    ).astype(int)


def get_mucosa_mask(pixels):
    return (
        (pixels[..., 0] > 1.4 * pixels[..., 1])
        & (pixels[..., 0] > 1.4 * pixels[..., 2])
        & (pixels[..., 0] > 35)
    )


def get_bounding_box(mask):
    xs, ys = (np.flatnonzero(mask.sum(axis) > 10) for axis in (0, 1))
    return np.array([[xs[0], ys[0]], [xs[-1] + 1, ys[-1] + 1]])


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("positive", "Suggests atrophic gastritis, seen in 3 of 3 assessed images"),
        ("negative", "no atrophic gastritis seen in 3 assessed images"),
        ("dark", "Not assessable"),
        ("signed", "Reviewed by Reviewer: no atrophic gastritis seen"),
    ],
)
def test_ohif_opens_every_result_without_error(open_named_study, name, expected_text):
    page, errors, _ = open_named_study(name)
    version = " 2" if name == "signed" else ""
    ohif.show_series(page, "Report")  # the first that OHIF lists must be the newest
    page.locator(VIEWPORT).get_by_text(expected_text).first.wait_for()
    ohif.save_screenshot(page, f"{name}-report")
    assert "research only" in page.locator(VIEWPORT).inner_text()

    ohif.show_series(page, "Outlines")
    if name == "positive":
        page.locator(
            f"{VIEWPORT} svg.svg-layer polyline, {VIEWPORT} svg.svg-layer path"
        ).first.wait_for()
    else:
        page.locator(VIEWPORT).get_by_text("without outlines").wait_for()
        assert expected_text in page.locator(VIEWPORT).inner_text()
    ohif.save_screenshot(page, f"{name}-outlines")

    ohif.show_series(page, f"Summary{version}, research only")
    wait_until(lambda: (capture_viewport(page) == (16, 20, 24)).all(-1).mean() > 0.2)
    ohif.save_screenshot(page, f"{name}-summary")

    ohif.show_series(page, "ES")
    wait_until(lambda: get_mucosa_mask(capture_viewport(page)).mean() > 0.2)
    assert errors == []
    assert page.get_by_text("Something went wrong").count() == 0
    page.close()


def test_ohif_draws_outlines_at_their_pixel_coordinates(open_named_study):
    page, errors, results = open_named_study("positive")
    ohif.show_series(page, "Outlines, research only")
    outline = page.locator(
        f"{VIEWPORT} svg.svg-layer polyline, {VIEWPORT} svg.svg-layer path"
    ).first
    outline.wait_for()
    wait_until(lambda: get_mucosa_mask(capture_viewport(page)).mean() > 0.2)
    assert "Atrophic gastritis" in page.locator(f"{VIEWPORT} svg.svg-layer").text_content()

    # The field of view is found on the screen and in the file; that maps one to the other.
    on_screen = get_bounding_box(get_mucosa_mask(capture_viewport(page)))
    in_file = get_bounding_box(get_mucosa_mask(dicom.get_frame_pixels(0).astype(int))) + np.array(
        [300, 20]
    )
    scale = np.diff(on_screen, axis=0) / np.diff(in_file, axis=0)
    points = np.reshape(
        next(dicom.iter_items(filter_results(results, "outlines")[0], "SCOORD")).GraphicData,
        (-1, 2),
    )
    expected = (np.array([points.min(0), points.max(0)]) - in_file[0]) * scale + on_screen[0]
    box, pane = outline.bounding_box(), page.locator(VIEWPORT).bounding_box()
    corner = np.array([box["x"] - pane["x"], box["y"] - pane["y"]])
    assert (
        np.abs(
            np.array([corner, corner + np.array([box["width"], box["height"]])]) - expected
        ).max()
        < 6
    )
    assert (points > in_file[0]).all()
    assert (points < in_file[1]).all()
    assert errors == []
