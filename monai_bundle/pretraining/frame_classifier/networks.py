"""The frame classifier's two networks. Both take RGB from 0 to 1, of shape (n, 3, side, side)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.core.anatomy import ImagingMode
from monai_bundle.core.constants import FRAME_ENCODER_INPUT_SIZE, THUMBNAIL_SIZE
from monai_bundle.core.errors import ModelError
from monai_bundle.inference.frame_classifier import CLASSIFIED_SITES
from monai_bundle.inference.graphs import export_function

COLOUR_MAP_SIZE = THUMBNAIL_SIZE // 3
"""The side that the light network reduces its input to, in pixels."""

_MOBILENET_NAME = "mobilenetv4_conv_small.e2400_r224_in1k"


def build_disc_mask(images: Tensor) -> Tensor:
    """Return 1 inside the inscribed disc and 0 outside, of shape (side, side).

    The shape of a field of view identifies the equipment, which predicts the organ in GastroVision.
    """
    axis = torch.linspace(-1, 1, int(images.shape[-1]), device=images.device)
    return (axis[:, None] ** 2 + axis**2 <= 1).to(images)


class SiteNetwork(nn.Module):
    """MobileNetV4 on the inscribed disc, with each channel divided by its own mean."""

    def __init__(self) -> None:
        super().__init__()
        network = _load_mobilenet()
        self.stem = nn.Sequential(network.conv_stem, network.bn1, network.blocks[0])
        self.stages = network.blocks[1:]
        self.classifier = nn.Linear(network.num_features, len(CLASSIFIED_SITES))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of CLASSIFIED_SITES."""
        mask = build_disc_mask(images)
        means = (images * mask).sum((2, 3), keepdim=True) / mask.sum()
        features = self.stages(self.stem(2 * (images / (means + 0.01) - 1) * mask)).mean((2, 3))
        logits: Tensor = self.classifier(features)
        return logits


class LightNetwork(nn.Module):
    """A small CNN on log colour ratios. It has too few layers to recognise an organ."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_build_convolution(6, 16, kernel_size=1),
            *_build_convolution(16, 24, kernel_size=3, stride=2),
            *_build_convolution(24, 32, kernel_size=3, stride=2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(32, 32),
            nn.ReLU(),
            nn.Linear(32, len(ImagingMode)),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of each ImagingMode."""
        images = functional.avg_pool2d(images, int(images.shape[-1]) // COLOUR_MAP_SIZE)
        red, green, blue = (images + 0.03).log().split(1, dim=1)
        ratios = torch.cat([red - green, green - blue, green / 4], dim=1)
        # The colours of shadows and of clipped pixels do not depend on the light.
        is_exposed = (images.amax(1, keepdim=True) > 0.15) & (images.amin(1, keepdim=True) < 0.9)
        mask = is_exposed * build_disc_mask(images)
        means = (ratios * mask).sum((2, 3), keepdim=True) / (mask.sum((2, 3), keepdim=True) + 1)
        logits: Tensor = self.layers(torch.cat([ratios, 4 * (ratios - means)], dim=1) * mask)
        return logits


def export_classifier(site_network: SiteNetwork, light_network: LightNetwork) -> bytes:
    """Return the serialised graph that `FrameClassifier` runs."""
    networks = nn.ModuleList([site_network, light_network])

    def classify_frames(images: Tensor) -> Tensor:
        return torch.cat([network(images / 255).softmax(1) for network in networks], dim=1)

    example_input = torch.zeros(1, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return export_function(networks, classify_frames, input=example_input)


def export_encoder() -> bytes:
    """Return the serialised graph that `FrameEncoder` runs: MobileNetV4 with ImageNet weights."""
    network = _load_mobilenet()
    mean, std = (
        255 * torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )

    def encode_frames(images: Tensor) -> Tensor:
        feature_maps: Tensor = network.forward_features((images - mean) / std)
        return feature_maps.mean((2, 3)).sqrt()

    example_input = torch.zeros(1, 3, FRAME_ENCODER_INPUT_SIZE, FRAME_ENCODER_INPUT_SIZE)
    return export_function(network, encode_frames, input=example_input)


def _load_mobilenet() -> Any:
    try:
        import timm
    except ImportError as error:
        raise ModelError('Pretraining needs an extra: pip install ".[pretrain]"') from error
    try:
        return timm.create_model(_MOBILENET_NAME, pretrained=True)
    except OSError as error:
        raise ModelError(f"Cannot load timm/{_MOBILENET_NAME}: {error}") from error


def _build_convolution(
    in_channels: int, out_channels: int, *, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    ]
