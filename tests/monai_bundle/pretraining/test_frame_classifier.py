import shutil

import numpy as np
import pytest

from monai_bundle.core.errors import DataError
from monai_bundle.frames.preprocessing import preprocess_file
from monai_bundle.inference.frame_classifier import FrameClassifier
from monai_bundle.inference.frame_encoder import SHIPPED_ENCODER_PATH, FrameEncoder, cut_tiles
from monai_bundle.pretraining.frame_classifier import dataset
from testkit.processes import invoke_command

CLASS_NAMES = ("Esophagitis", "Pylorus", "Normal stomach", "Duodenal bulb", "Dyed-lifted-polyps")


@pytest.fixture
def download(drawn, tmp_path, monkeypatch):
    """Synthetic frames in GastroVision's layout, two in each class."""
    sources = iter(sorted(drawn.glob("*/*/*.jpg")))
    for class_index, class_name in enumerate(CLASS_NAMES):
        (directory := tmp_path / "Gastrovision" / class_name).mkdir(parents=True)
        for index in range(2):
            shutil.copy(next(sources), directory / f"{class_index}-{index}.jpg")
    labels = {"2-0.jpg": {"site": "corpus"}, "0-0.jpg": {"light": "narrow-band"}}
    monkeypatch.setattr(dataset, "get_labels", lambda path: labels.get(path.name, {}))
    (tmp_path / "test.csv").write_text("Filename,Class\n1-1.jpg,Pylorus\n")
    return tmp_path


@pytest.mark.usefixtures("untrained_timm")
def test_pretrain_sites_writes_classifier_without_test_split(download):
    options = "--test-split", download / "test.csv", "--steps", 1, "--out", download / "out"
    assert "from 9 of 9 frames" in " ".join(
        invoke_command("pretrain-sites", download, *options).stdout.split()
    )
    (frame,) = preprocess_file(download / "Gastrovision/Pylorus/1-1.jpg")
    assert FrameClassifier(download / "out/frame_classifier.onnx").classify_frame(frame)
    tiles = cut_tiles(frame.field_of_view)
    features = FrameEncoder(download / "out/frame_encoder.onnx").encode_tiles(tiles)
    assert features.shape == FrameEncoder(SHIPPED_ENCODER_PATH).encode_tiles(tiles).shape
    assert np.isfinite(features).all()


def test_pretrain_sites_names_missing_class(download):
    shutil.rmtree(download / "Gastrovision/Duodenal bulb")
    with pytest.raises(DataError, match="no frames of: duodenum"):
        invoke_command("pretrain-sites", download, "--out", download / "out")
