"""The MONAI inferer, which runs the torch network and its ONNX graphs alike."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from monai.inferers import Inferer
from torch import Tensor

from monai_bundle.core.errors import ModelError
from monai_bundle.inference.frame_encoder import TILE_COUNT, FrameEncoder


class RegionInferer(Inferer):
    """Runs the network on one frame's patches at a time.

    It maps the output of ExtractRegionsd, of shape (..., n_patches, 3, 128, 128), to the network's
    output on the CPU, of shape (..., n_patches, 1 + n_channels). `frame_encoder` consumes the
    tiles, so they have no output.
    """

    def __init__(self, frame_encoder: FrameEncoder | None = None) -> None:
        self.frame_encoder = frame_encoder

    def __call__(
        self, inputs: Tensor, network: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        frames = torch.as_tensor(inputs).flatten(0, -5)
        outputs = [self._run_network(patches, network).numpy(force=True) for patches in frames]
        if not outputs:
            return torch.empty(*inputs.shape[:-3], 1)
        return torch.from_numpy(np.reshape(outputs, (*inputs.shape[:-4], *outputs[0].shape)))

    def _run_network(self, patches: Tensor, network: Callable[..., Tensor]) -> Tensor:
        if self.frame_encoder is None:
            if getattr(network, "whole_frame", False):
                raise ModelError("The network takes whole-frame features: give `frame_encoder`.")
            return network(patches)
        tiles = patches[-TILE_COUNT:].permute(0, 2, 3, 1).numpy(force=True)
        frame_features = torch.from_numpy(self.frame_encoder.encode_tiles(tiles))
        return network(patches[:-TILE_COUNT], frame_features.to(patches.device))
