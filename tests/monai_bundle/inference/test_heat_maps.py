import cv2
import numpy as np
import pytest

from monai_bundle.core.results import Region
from monai_bundle.frames.field_of_view import find_field_of_view
from monai_bundle.inference.heat_maps import draw_cropped_heat_map, draw_heat_map
from testkit import dicom


@pytest.mark.parametrize("zoom", [1, 2.5])
def test_cropped_heat_map_matches_full_frame_and_masks_text(zoom):
    screen = np.pad(dicom.get_frame_pixels(), ((40, 0), (200, 0), (0, 0)))
    frame = cv2.resize(screen, None, fx=zoom, fy=zoom)
    field_of_view = find_field_of_view(frame)
    cv2.putText(frame, "ID", (field_of_view.left, field_of_view.top + 12), 0, 0.5, (255, 255, 255))
    regions = [Region(*field_of_view.to_frame_coordinates(300, 120, 128), probability=1)]

    actual = draw_cropped_heat_map(frame, regions)
    expected = find_field_of_view(draw_heat_map(frame, regions))
    assert np.abs(actual.astype(int) - expected.apply_mask()).mean() < 1
    assert np.abs(actual.astype(int) - field_of_view.pixels)[140:230, 320:410].mean() > 20
    assert expected.pixels[:14, :20].any()
    assert not actual[:14, :20].any()
