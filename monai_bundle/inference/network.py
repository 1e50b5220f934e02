"""The model as one torch module: the backbone, CCA and ReliefF as one matrix, and the GAM.

The names of submodules and buffers are the keys of a bundle's model.pt, so they cannot change.
Each `forward` must compile to TorchScript, which reads constants only as arguments' defaults.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.core.constants import FRAME_FEATURE_COUNT, PAPER_INPUT_SIZE
from monai_bundle.inference.contrast import normalise_contrast
from monai_bundle.inference.shufflenet import OUTPUT_CHANNELS, OUTPUT_STRIDE, ShuffleNet

SELECTED_FEATURE_COUNT = 50
SPLINE_COUNT = 6


def to_channels_first(regions: Tensor) -> Tensor:
    """Return uint8 `regions` of shape (n, height, width, 3) as float32 (n, 3, height, width)."""
    return regions.float().permute(0, 3, 1, 2)


def prepare_backbone_input(regions: Tensor, size: int) -> Tensor:
    """Return `regions` resized and normalised, of shape (n_regions, 3, size, size)."""
    return normalise_input(functional.interpolate(regions, size, mode="bilinear"))


def normalise_input(resized: Tensor, paper_size: int = PAPER_INPUT_SIZE) -> Tensor:
    """Return `resized` minus 128, with normalised contrast unless its side is `paper_size`."""
    return (resized if resized.shape[-1] == paper_size else normalise_contrast(resized)) - 128


class Head(nn.Module):
    """Maps features of shape (n_regions, feature_count) to log-odds (n_regions, 1)."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        # CCA and feature selection, scaled so that each output ranged from 0 to 1 in training.
        self.select = nn.Linear(feature_count, SELECTED_FEATURE_COUNT)
        # The GAM's coefficients over the spline basis.
        basis_size = compute_spline_basis(torch.zeros(1)).shape[1]
        self.curves = nn.Buffer(torch.zeros(SELECTED_FEATURE_COUNT, basis_size))
        self.intercept = nn.Buffer(torch.zeros(1))

    def forward(self, feature_maps: Tensor) -> Tensor:
        contributions = self.compute_contributions(self.select(feature_maps))
        return contributions.sum(1, keepdim=True) + self.intercept

    def compute_contributions(self, selected_features: Tensor) -> Tensor:
        """Return each feature's log-odds. Both have shape (n_regions, SELECTED_FEATURE_COUNT)."""
        return (compute_spline_basis(selected_features) * self.curves).sum(-1)


def compute_spline_basis(x: Tensor, spline_count: int = SPLINE_COUNT) -> Tensor:
    """Return the basis functions' values at `x`, of shape (*x.shape, spline_count + 1).

    With a constant, they span pyGAM's splines: cubic on uniform knots from 0 to 1, linear outside.
    """
    clamped = x.clamp(0, 1)
    segment_count = spline_count - 3
    cubics = [(clamped - knot / segment_count).relu() ** 3 for knot in range(segment_count)]
    basis = [clamped, clamped**2]
    basis += cubics + [(-x).relu(), (x - 1).relu()]  # noqa: RUF005 (TorchScript has no unpacking)
    return torch.stack(basis, dim=-1)


class FeatureExtractor(nn.Module, ABC):
    """Maps RGB regions (n, 3, height, width), from 0 to 255, to maps (n, channels, side, side).

    It runs in three stages, which become separate ONNX graphs.
    """

    def __init__(self, input_size: int, channel_count: int, map_size: int) -> None:
        super().__init__()
        self.input_size = input_size
        self.channel_count = channel_count
        self.map_size = map_size
        self.feature_count = channel_count * map_size**2

    def forward(self, image: Tensor) -> Tensor:
        return self.run_late_layers(self.run_early_layers(self._prepare_input(image)))

    def compute_activations(self, image: Tensor) -> Tensor:
        """Return the feature maps that fine-tuning differentiates."""
        return self.forward(image)

    @abstractmethod
    def normalise_input(self, resized: Tensor) -> Tensor:
        """Return the backbone's input, given regions with a side of `input_size`."""

    @abstractmethod
    def run_early_layers(self, backbone_input: Tensor) -> Tensor:
        """Return the output of the layers with large feature maps."""

    @abstractmethod
    def run_late_layers(self, feature_maps: Tensor) -> Tensor:
        """Return the final feature maps, given the output of `run_early_layers`."""

    def _prepare_input(self, image: Tensor) -> Tensor:
        resized = functional.interpolate(image.float(), self.input_size, mode="bilinear")
        return self.normalise_input(resized)


class ShuffleNetExtractor(FeatureExtractor):
    """At PAPER_INPUT_SIZE it follows the paper: no contrast normalisation, and no square root."""

    def __init__(self, backbone: ShuffleNet, input_size: int) -> None:
        super().__init__(input_size, OUTPUT_CHANNELS, input_size // OUTPUT_STRIDE)
        self.backbone = backbone
        self.takes_square_root = input_size != PAPER_INPUT_SIZE

    def forward(self, image: Tensor) -> Tensor:
        return self._compress_activations(self.compute_activations(image))

    def normalise_input(self, resized: Tensor) -> Tensor:
        return normalise_input(resized)

    def run_early_layers(self, backbone_input: Tensor) -> Tensor:
        return self.backbone.run_early_layers(backbone_input)

    def run_late_layers(self, feature_maps: Tensor) -> Tensor:
        return self._compress_activations(self.backbone.run_late_layers(feature_maps))

    def compute_activations(self, image: Tensor) -> Tensor:
        """Return the feature maps before the square root, whose gradient at zero is infinite."""
        activations: Tensor = self.backbone(self._prepare_input(image))
        return activations

    def _compress_activations(self, activations: Tensor) -> Tensor:
        """The square root compresses channels with sparse, heavy-tailed activations."""
        return activations.sqrt() if self.takes_square_root else activations


class Network(nn.Module):
    """The feature extractor followed by `run_head`.

    With `whole_frame`, the head also takes the frame encoder's features of the regions' frame.
    """

    def __init__(
        self, features: FeatureExtractor, head: Head | None = None, *, whole_frame: bool = False
    ) -> None:
        super().__init__()
        self.features = features
        self.whole_frame = whole_frame
        self.head = head or Head(features.feature_count + whole_frame * FRAME_FEATURE_COUNT)
        if whole_frame:
            self.mean_frame_features = nn.Buffer(torch.zeros(FRAME_FEATURE_COUNT))

    def forward(self, image: Tensor, frame_features: Tensor | None = None) -> Tensor:
        return self.run_head(self.features(image), frame_features)

    def run_head(self, feature_maps: Tensor, frame_features: Tensor | None = None) -> Tensor:
        """Return shape (n_regions, 1 + n_channels): the log-odds, then the pooled features.

        `frame_features` has shape (FRAME_FEATURE_COUNT,), and defaults to their mean in training.
        """
        features = feature_maps.flatten(1)
        if hasattr(self, "mean_frame_features"):  # `whole_frame`, decided at compile time
            frame_features = self.mean_frame_features if frame_features is None else frame_features
            features = torch.cat([features, frame_features.expand(features.shape[0], -1)], dim=1)
        return torch.cat([self.head(features), feature_maps.mean((2, 3))], dim=1)


def load_weights(network: Network, path: str) -> Network:
    """Return `network` in evaluation mode, with the state in the file `path`."""
    network.load_state_dict(torch.load(path, weights_only=True))
    return network.eval()
