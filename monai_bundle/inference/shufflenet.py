"""ShuffleNet V1 with 4 groups (Zhang et al. 2018).

The wide variant is the paper's, with the widths of the ONNX model zoo. The narrow variant has about
a quarter of the bottleneck channels, and widths that ONNX Runtime's fastest kernels accept:
multiples of 8 channels in each group.

The names of submodules are keys in backbone files and in model.pt, so they cannot change.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

OUTPUT_CHANNELS = 544
OUTPUT_STRIDE = 32
WIDE_STEM_CHANNELS = 24

_GROUP_COUNT = 4
# The late layers start with a strided unit, because ONNX Runtime converts a graph's input to its
# own memory layout again in each residual unit that adds to it.
_EARLY_LAYER_COUNT = 7
# A depthwise filter after a mostly inactive ReLU has almost no variance. With torch's default
# epsilon its gain is several hundred, and the activations explode on a region that activates it.
_DEPTHWISE_EPSILON = 0.01
_UNITS_PER_STAGE = (4, 8, 4)
# Channels after the stem, and after each stage.
_WIDE_CHANNELS = (WIDE_STEM_CHANNELS, 136, 272, OUTPUT_CHANNELS)
_NARROW_CHANNELS = (32, 128, 256, OUTPUT_CHANNELS)
# By the output channels of a unit's residual branch.
_NARROW_BOTTLENECK_CHANNELS = {96: 32, 128: 32, 256: 64, 288: 64, OUTPUT_CHANNELS: 256}


class ShuffleNet(nn.Sequential):
    """Maps RGB minus 128, of shape (n, 3, size, size), to (n, 544, size / 32, size / 32)."""

    def __init__(self, *, wide: bool) -> None:
        channels, *stage_channels = _WIDE_CHANNELS if wide else _NARROW_CHANNELS
        stem = _create_convolution_block(3, channels, 3, stride=2)
        layers = [stem, nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        for out_channels, unit_count in zip(stage_channels, _UNITS_PER_STAGE, strict=True):
            for _ in range(unit_count):
                layers.append(_ShuffleUnit(channels, out_channels, wide))
                channels = out_channels
        super().__init__(*layers)
        self.wide = wide

    def forward(self, input: Tensor) -> Tensor:
        x = input / 64
        for layer in self:
            x = layer(x)
        return x

    def run_early_layers(self, image: Tensor) -> Tensor:
        """Return the output of the stem and the first stage in evaluation mode, at stride 8."""
        stem, relu, pool, *units = list(self)[:_EARLY_LAYER_COUNT]
        # ONNX Runtime's fast pooling needs a multiple of 16 channels.
        weight, scale, shift = map(_pad_channels, stem.parameters())
        mean, variance = (
            _pad_channels(stem.get_buffer(name)) for name in ("1.running_mean", "1.running_var")
        )
        x = functional.conv2d(image, weight / 64, stride=2, padding=1)
        x = pool(relu(functional.batch_norm(x, mean, variance, scale, shift)))
        return _apply_layers(units, x[:, :WIDE_STEM_CHANNELS] if self.wide else x)

    def run_late_layers(self, feature_maps: Tensor) -> Tensor:
        """Return the last ReLU's output, given the output of `run_early_layers`."""
        return _apply_layers(list(self)[_EARLY_LAYER_COUNT:], feature_maps)


@torch.no_grad()
def round_weights(backbone: ShuffleNet) -> None:
    """Round convolution weights in place, to bfloat16 precision after batch norm folding.

    Backbone format 1 includes this rounding: without it, a file would give different features.
    """
    for convolution, norm in pairwise(backbone.modules()):
        if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            std = (norm.get_buffer("running_var") + norm.eps).sqrt()
            gain = (norm.weight / std).view(-1, 1, 1, 1)
            rounded = (convolution.weight * gain).bfloat16() / gain
            convolution.weight.copy_(rounded.where(gain != 0, convolution.weight))


def select_device() -> torch.device:
    """Return the CUDA device if there is one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class _ShuffleUnit(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, wide: bool) -> None:
        super().__init__()
        self.is_strided = in_channels != out_channels
        branch_channels = out_channels - in_channels if self.is_strided else out_channels
        bottleneck = branch_channels if wide else _NARROW_BOTTLENECK_CHANNELS[branch_channels]
        self.mix_in = _create_convolution_block(in_channels, bottleneck, 1, groups=_GROUP_COUNT)
        self.depthwise = _create_convolution_block(
            bottleneck, bottleneck, 3, stride=1 + self.is_strided, groups=bottleneck
        )
        self.mix_out = _create_convolution_block(
            bottleneck, branch_channels, 1, groups=_GROUP_COUNT
        )

    def forward(self, x: Tensor) -> Tensor:
        branch = self.mix_out(self.depthwise(_shuffle_channels(self.mix_in(x).relu())))
        if self.is_strided:
            return torch.cat([branch, functional.avg_pool2d(x, 3, 2, 1)], dim=1).relu()
        output: Tensor = (branch + x).relu()
        return output


class _GroupedConvolution(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda or self.kernel_size != (1, 1):
            output: Tensor = self._conv_forward(input, self.weight, None)
            return output
        # Equivalent, but on a GPU one block-diagonal matrix is faster than groups.
        blocks = self.weight.reshape(self.groups, -1, 1, self.weight.shape[1])
        matrix = blocks * torch.eye(self.groups, device=input.device)[:, None, :, None]
        return functional.conv2d(input, matrix.reshape(self.out_channels, -1, 1, 1))


def _apply_layers(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _pad_channels(parameter: Tensor) -> Tensor:
    """Return `parameter` with its first channels repeated, up to a multiple of 16."""
    return torch.cat([parameter, parameter[: -len(parameter) % 16]])


def _shuffle_channels(x: Tensor, group_count: int = _GROUP_COUNT) -> Tensor:
    _, channels, height, width = x.shape
    if torch.jit.is_tracing():  # for ONNX Runtime, where a gather is faster than a transpose
        return x.index_select(1, torch.arange(int(channels)).view(group_count, -1).T.flatten())
    # In the channels-last layout, which trains fastest.
    group_size = channels // group_count
    grouped = x.permute(0, 2, 3, 1).reshape(-1, height, width, group_count, group_size)
    return grouped.mT.reshape(-1, height, width, channels).permute(0, 3, 1, 2)


def _create_convolution_block(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    padding = kernel_size // 2
    return nn.Sequential(
        _GroupedConvolution(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
        ),
        nn.BatchNorm2d(out_channels, eps=_DEPTHWISE_EPSILON if groups == in_channels else 1e-5),
    )
