"""Merging positive regions into areas."""

import cv2
from hypothesis import given
from hypothesis import strategies as st

from monai_bundle.core.results import Region
from plugin.reports.areas import merge_positive_regions


@given(
    st.lists(
        st.tuples(st.integers(0, 600), st.integers(0, 600), st.floats(0.01, 0.99)),
        min_size=1,
        max_size=20,
    )
)
def test_merge_positive_regions_encloses_each_region_in_one_closed_outline(region_values):
    regions = [
        Region(x=x, y=y, size=128, probability=probability) for x, y, probability in region_values
    ]
    areas = merge_positive_regions([region for region in regions if region.probability > 0.5])
    assert all((area.outline[0] == area.outline[-1]).all() for area in areas)
    for region in (region for region in regions if region.probability > 0.5):
        centre = region.x + 64, region.y + 64
        assert (
            sum(
                cv2.pointPolygonTest(area.outline.astype("f4"), centre, False) > 0 for area in areas
            )
            == 1
        )
