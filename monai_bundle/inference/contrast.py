"""Contrast normalisation of regions, applied before the backbone.

Illumination, distance and focus change the contrast of the same mucosa by a large factor. Without
normalisation, a small ReLU network would have to learn each pattern at every contrast.
"""

import torch
from torch import Tensor
from torch.nn import functional

_SHADING_GRID_SIZE = 8  # cells per side; lower spatial frequencies are preserved
_GAIN = 18.0
_NOISE_FLOOR = 1.5
_EXPONENT = 0.8  # below 1, so that regions keep their order of contrast


def normalise_contrast(
    regions: Tensor,
    gain: float = _GAIN,
    noise_floor: float = _NOISE_FLOOR,
    exponent: float = _EXPONENT,
) -> Tensor:
    """Return `regions` with their texture scaled to nearly equal contrast.

    Input and output have shape (n_regions, 3, side, side). The input ranges from 0 to 255, and
    the output may exceed that range.
    """
    shading = _estimate_shading(regions)
    texture = regions - shading
    contrast = texture.abs().mean((1, 2, 3), keepdim=True)
    return texture * (gain / (contrast + noise_floor) ** exponent) + shading


def _estimate_shading(regions: Tensor, grid_size: int = _SHADING_GRID_SIZE) -> Tensor:
    """Return `regions` pooled and upsampled. As matrix products, ONNX Runtime is 3 times faster."""
    side = int(regions.shape[-1])
    pixel_basis = torch.eye(side, device=regions.device)[None]
    cell_basis = torch.eye(grid_size, device=regions.device)[None]
    pooling = functional.avg_pool1d(pixel_basis, side // grid_size)[0]
    upsampling = functional.interpolate(cell_basis, side, mode="linear")[0]
    shading: Tensor = upsampling.T @ (pooling.T @ regions @ pooling @ upsampling)
    return shading
