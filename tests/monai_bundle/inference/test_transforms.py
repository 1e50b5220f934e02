import pickle

import numpy as np
import pytest
from monai.transforms import Compose

from monai_bundle.core.constants import FRAME_ENCODER_INPUT_SIZE
from monai_bundle.core.errors import DataError
from monai_bundle.frames.field_of_view import find_field_of_view
from monai_bundle.inference.frame_encoder import SHIPPED_ENCODER_PATH, FrameEncoder, cut_tiles
from monai_bundle.inference.graphs import OnnxGraph
from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import Bundle
from monai_bundle.inference.transforms import (
    CropFieldOfViewd,
    ExtractRegionsd,
    LoadFramesd,
    SelectFramesd,
)
from testkit import dicom


def test_transforms_cut_regions_from_array_without_bundle():
    stages = CropFieldOfViewd, SelectFramesd, ExtractRegionsd
    sample = Compose([stage("view") for stage in stages])(
        {"view": dicom.get_frame_pixels(), "id": 7}
    )
    (frame,) = sample["view_frames"]
    x, y = frame.corners[3]
    assert (sample["view"].shape, sample["id"]) == ((1, 20, 3, 128, 128), 7)
    np.testing.assert_array_equal(
        sample["view"][0, 3, 1], frame.field_of_view.pixels[y : y + 128, x : x + 128, 1]
    )


def test_load_frames_rejects_channels_first_array():
    with pytest.raises(DataError, match=r"must be uint8 RGB of shape \(height, width, 3\)"):
        LoadFramesd("image")({"image": dicom.get_frame_pixels().transpose(2, 0, 1)})


def test_frame_encoder_reassembles_tiles():
    field_of_view = find_field_of_view(dicom.get_frame_pixels())
    square = field_of_view.resize_to_square(FRAME_ENCODER_INPUT_SIZE)
    np.testing.assert_array_equal(
        FrameEncoder(SHIPPED_ENCODER_PATH).encode_tiles(cut_tiles(field_of_view)),
        OnnxGraph(SHIPPED_ENCODER_PATH).run_on_image(square),
    )


def test_preprocessing_and_its_lazy_output_can_be_pickled_and_reused(bundle, drawn):
    preprocessing = pickle.loads(pickle.dumps(load_scorer(Bundle.open(bundle)).preprocessing))
    cropped = preprocessing({"image": min(drawn.glob("*/*/*"))}, end=2)
    for sample in (cropped, cropped, pickle.loads(pickle.dumps(cropped))):
        assert preprocessing(sample, start=2)["image"].shape == (1, 20, 3, 128, 128)
