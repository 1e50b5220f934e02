import shutil

import pytest
import transformers

from monai_bundle.core.errors import DataError
from monai_bundle.inference.external_backbone import ExternalExtractor
from monai_bundle.inference.loading import load_component
from monai_bundle.inference.manifest import Bundle
from testkit.processes import ANY_FRAME, invoke_command
from tests.monai_bundle.helpers import assert_graphs_match_network


def save_vision_transformer(directory):
    """Return `directory`, holding a tiny model with random weights in Hugging Face's layout."""
    transformers.set_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=2, image_size=56
    )
    transformers.Dinov2Model(config).save_pretrained(directory)
    transformers.BitImageProcessor(crop_size={"height": 56, "width": 56}).save_pretrained(directory)
    return directory


@pytest.mark.usefixtures("untrained_timm")
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_train_exports_external_backbone(drawn, tmp_path, library):
    for patient in ("normal/n0", "normal/n1", "atrophic/p0", "atrophic/p1"):
        (tmp_path / "data" / patient).mkdir(parents=True)
        shutil.copy(min((drawn / patient).iterdir()), tmp_path / "data" / patient)
    name, channel_count = (
        ("timm/test_resnet.r160_in1k", 96)
        if library == "timm"
        else (save_vision_transformer(tmp_path / "model"), 64)
    )
    options = "--backbone", name, "--no-evaluate", *ANY_FRAME
    invoke_command("train", tmp_path / "data", "--out", tmp_path / "bundle", *options)
    network = load_component(Bundle.open(tmp_path / "bundle"), "torch_network")
    assert network.head.select.in_features == channel_count
    assert_graphs_match_network(tmp_path / "bundle")


def test_external_extractor_names_unknown_model():
    with pytest.raises(DataError, match=r"--backbone resnet51 is neither.*timm"):
        ExternalExtractor("resnet51")
