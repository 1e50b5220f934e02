"""Random parameters, noise fields and filters for a batch of crops, on that batch's device.

`crops` has shape (n_crops, n_channels, side, side).
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import resize


def apply_randomly(
    transform: Callable[[Tensor], Tensor], crops: Tensor, *, probability: float
) -> Tensor:
    """Return `crops` with `transform` applied to each one independently with `probability`."""
    is_selected = sample_uniform(crops, 0, 1).flatten() < probability
    if not is_selected.any():
        return crops
    return crops.index_put((is_selected,), transform(crops[is_selected]))


def sample_uniform(crops: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """Return uniform values from `low` to `high`, of shape (n_crops, channels, 1, 1)."""
    return crops.new_empty(len(crops), channels, 1, 1).uniform_(low, high)


def sample_log_uniform(crops: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """Return log-uniform values from `low` to `high`, of shape (n_crops, channels, 1, 1)."""
    return sample_uniform(crops, math.log(low), math.log(high), channels).exp()


def sample_smooth_noise(crops: Tensor, grid_size: int, channels: int = 1) -> Tensor:
    """Return a grid of normal noise, upsampled to (n_crops, channels, side, side)."""
    noise = crops.new_empty(len(crops), channels, grid_size, grid_size).normal_()
    upsampled: Tensor = resize(noise, list(crops.shape[2:]), antialias=False)
    return upsampled


def sample_warped_grid(crops: Tensor, max_distortion: float) -> Tensor:
    """Return each pixel's (x, y), from about -1 to 1, after a random scale, shear and distortion.

    The shape is (n_crops, 2, side, side).
    """
    axis = torch.linspace(-1, 1, crops.shape[-1], device=crops.device)
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))
    scale, shear = sample_log_uniform(crops, 0.45, 1, 2), sample_uniform(crops, -0.3, 0.3)
    displacement = sample_smooth_noise(crops, 4, 2) + sample_smooth_noise(crops, 16, 2) / 4
    distortion = sample_uniform(crops, 0, max_distortion)
    return grid * scale + grid.flip(0) * shear + displacement * distortion


def sample_affine_grid(
    scale: Tensor, stretch: Tensor, max_offset: float, extent: float, side: int
) -> Tensor:
    """Return randomly rotated, mirrored and shifted grids, of shape (n_crops, side, side, 2).

    `scale` and `stretch` have shape (n_crops,). The shift is up to `max_offset * (extent - scale)`.
    """
    angle = sample_uniform(scale, 0, 2 * math.pi).flatten()
    x_scale = scale * stretch * sample_uniform(scale, -1, 1).sign().flatten()
    y_scale = scale / stretch
    x, y = sample_uniform(scale, -max_offset, max_offset, 2).flatten(1).T * (extent - scale)
    cos, sin = angle.cos(), angle.sin()
    matrix = torch.stack([x_scale * cos, -y_scale * sin, x, x_scale * sin, y_scale * cos, y], dim=1)
    shape = [len(scale), 3, side, side]
    return functional.affine_grid(matrix.view(-1, 2, 3), shape, align_corners=False)


def blur_crops(crops: Tensor, sigma: float | Tensor) -> Tensor:
    """Return `crops` with Gaussian blur. `sigma` is in pixels, and may be (n_crops, 1, 1, 1)."""
    # Two matrix products, because torchvision's gaussian_blur takes one sigma per batch.
    positions = torch.arange(crops.shape[-1], device=crops.device)
    exponents = (positions[:, None] - positions) ** 2 / (2 * sigma**2)
    weights = (-exponents.clamp(max=30)).softmax(-1)  # denormal numbers are slow
    return weights @ crops @ weights.mT


def extract_frequency_band(crops: Tensor, sigma: Tensor) -> Tensor:
    """Return the brightness's difference of Gaussians at unit local contrast, as one channel."""
    grey = crops.mean(1, keepdim=True)
    band = blur_crops(grey, sigma) - blur_crops(grey, 2 * sigma)
    return band / (blur_crops(band.square(), 10).sqrt() + 1e-3)
