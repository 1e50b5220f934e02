import pytest
import torch

from monai_bundle.inference.network import Network, ShuffleNetExtractor
from monai_bundle.inference.shufflenet import ShuffleNet


def test_wide_network_has_sizes_of_paper():
    network = Network(ShuffleNetExtractor(ShuffleNet(wide=True), 224)).eval()
    backbone = network.features.backbone
    parameter_count = sum(parameter.numel() for parameter in backbone.parameters())
    assert parameter_count == pytest.approx(850_000, rel=0.01)
    assert network.head.select.in_features == 26656
    assert ShuffleNetExtractor(backbone, 96).feature_count == 4896
    assert network(torch.zeros(2, 3, 128, 128)).shape == (2, 545)
