import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from monai_bundle.core.errors import DataError
from monai_bundle.frames.discovery import find_images
from monai_bundle.frames.preprocessing import PreprocessedFrame, preprocess_file
from monai_bundle.inference.backbone_file import load_backbone
from monai_bundle.inference.graphs import OnnxFeatureExtractor, export_feature_extractor
from monai_bundle.inference.network import ShuffleNetExtractor
from monai_bundle.training.config import (
    NARROW_BACKBONE_PATH,
    WIDE_BACKBONE_PATH,
    Profile,
    TrainingConfig,
)
from testkit import requirements


@pytest.mark.parametrize(
    "config",
    [TrainingConfig(), TrainingConfig(backbone=WIDE_BACKBONE_PATH), TrainingConfig(Profile.PAPER)],
    ids=["default", "wide", "paper"],
)
def test_shipped_backbone_has_bounded_activations_on_real_regions(config):
    paths = (
        find_images(requirements.require_data("lag"))
        + find_images(requirements.require_data("chgastro"))[::8]
    )
    frames = [frame for path in paths for frame in preprocess_file(path)]
    module = ShuffleNetExtractor(load_backbone(config.backbone_path), config.input_size)
    extractor = OnnxFeatureExtractor(*export_feature_extractor(module))
    feature_maps = np.concatenate(
        [extractor(frame.regions) for frame in frames if isinstance(frame, PreprocessedFrame)]
    )
    norms = np.linalg.norm(feature_maps.reshape(len(feature_maps), -1), axis=1)
    assert len(norms) > 800
    assert norms.max() < 2 * np.median(norms)


def test_load_backbone_rejects_other_format_or_truncated_file(tmp_path):
    save_file(load_file(NARROW_BACKBONE_PATH), tmp_path / "newer", {"antrum_backbone": "2"})
    save_file({"weight": torch.zeros(1)}, tmp_path / "another network", {"antrum_backbone": "1"})
    (tmp_path / "truncated").write_bytes(NARROW_BACKBONE_PATH.read_bytes()[:100_000])
    for name in ("newer", "another network", "truncated", "missing"):
        with pytest.raises(DataError, match=f"{name} is not a backbone"):
            load_backbone(tmp_path / name)


def test_load_backbone_rejects_extra_or_missing_tensor(tmp_path):
    tensors = load_file(NARROW_BACKBONE_PATH)
    save_file(tensors | {"extra": torch.zeros(1)}, tmp_path / "more", {"antrum_backbone": "1"})
    del tensors["to_teacher"]
    save_file(tensors, tmp_path / "fewer", {"antrum_backbone": "1"})
    for name in ("more", "fewer"):
        with pytest.raises(DataError, match=f"{name} is not a backbone"):
            load_backbone(tmp_path / name)
