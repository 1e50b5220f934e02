import pytest

from monai_bundle.core.constants import MANUFACTURER
from monai_bundle.frames.capture_order import (
    CapturePosition,
    read_capture_positions,
    sort_by_capture,
)
from testkit import dicom


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        pytest.param("a12 b11 b12 a11", "b11 b12 a11 a12", id="equal series numbers"),
        pytest.param("a21 b12 b11", "b11 b12 a21", id="distinct series numbers"),
        pytest.param("a13 b11 c12", "b11 c12 a13", id="one series for each image"),
    ],
)
def test_sort_by_capture_keeps_each_series_together(images, expected):
    """Each name is a series UID, a series number and an instance number."""
    positions = {
        name: CapturePosition("study", name[0], int(name[1]), int(name[2]))
        for name in images.split()
    }
    assert sort_by_capture(positions) == expected.split()


def test_read_capture_positions_sorts_other_files_in_natural_order(tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in (10, 2, 1)]
    assert list(read_capture_positions(paths)) == paths[::-1]


def test_read_capture_positions_recognises_own_results(tmp_path):
    image = dicom.build_study()[0]
    source = dicom.save_dataset(image, tmp_path / "source.dcm")
    result = dicom.save_dataset(
        dicom.copy_with(image, Manufacturer=MANUFACTURER), tmp_path / "summary.dcm"
    )
    positions = read_capture_positions([source, result])
    assert (positions[source].is_capture, positions[result].is_capture) == (True, False)
