"""Simulated blue dye on white-light mucosa, which adds the patterns of chromoendoscopy."""

import torch
from torch import Tensor
from torch.nn import functional

from monai_bundle.core.constants import REGION_SIZE
from monai_bundle.pretraining.random_fields import (
    apply_randomly,
    blur_crops,
    extract_frequency_band,
    sample_log_uniform,
    sample_smooth_noise,
    sample_uniform,
    sample_warped_grid,
)

_MAX_VORONOI_CELLS = 12  # from a crop's centre to its edge


def simulate_dye(crops: Tensor) -> Tensor:
    """Return `crops` with dye in grooves, pits and patches, and as a uniform tint.

    Input and output are RGB from about 0 to 1, of shape (n_crops, 3, REGION_SIZE, REGION_SIZE).
    """

    def sample_strength(low: float, high: float, *, probability: float) -> Tensor:
        return sample_log_uniform(crops, low, high) * (sample_uniform(crops, 0, 1) < probability)

    patches, pits = _sample_patches(crops), _sample_pits(crops)
    density = (
        sample_strength(0.05, 1.0, probability=0.6)
        + sample_strength(0.2, 1.3, probability=0.65)
        * _sample_grooves(crops)
        * torch.sigmoid(1.5 + 2 * sample_smooth_noise(crops, 6))
        + sample_strength(0.1, 0.9, probability=0.65) * pits
        + sample_strength(0.25, 1.4, probability=0.5)
        * patches
        * (1 + sample_uniform(crops, 0, 1.2) * (pits - 0.5))
    )
    density = density * (sample_smooth_noise(crops, 3) * sample_uniform(crops, 0, 0.4)).exp()
    red = torch.ones_like(sample_uniform(crops, 0, 1))
    green, blue = sample_uniform(crops, 0.3, 0.75), sample_uniform(crops, -0.1, 0.35)
    absorption = torch.cat([red, green, blue], dim=1)
    grey = crops.mean(1, keepdim=True)
    # Chromoendoscopy images are close-ups, so their illumination is uniform.
    gain = sample_uniform(crops, 0.45, 0.75) / (blur_crops(grey, 25) + 0.02)
    desaturated = grey.lerp(crops, sample_uniform(crops, 0.15, 0.8)) * gain
    stained = desaturated * (-1.3 * density * absorption).exp()
    return blur_crops(stained, sample_log_uniform(crops, 0.6, 2.2))


def _sample_grooves(crops: Tensor) -> Tensor:
    """Return a mask, from 0 to 1, of the edges of a Voronoi diagram of jittered grid points."""
    cell_count = sample_log_uniform(crops, 0.9, _MAX_VORONOI_CELLS * 0.8)
    positions = sample_warped_grid(crops, 0.16) * cell_count + sample_uniform(crops, 0, 1, 2)
    side, corner = 2 * _MAX_VORONOI_CELLS, positions.floor()
    jitter = crops.new_empty(len(crops), 2, side * side).uniform_()
    nearest = second_nearest = torch.full_like(positions[:, :1], 9)
    for step in torch.cartesian_prod(*[torch.arange(-1, 2, device=crops.device)] * 2):
        cell = corner + step.view(2, 1, 1)
        index = (cell[:, :1] * side + cell[:, 1:]).long().flatten(2) % side**2
        offset = cell + jitter.gather(2, index.expand(-1, 2, -1)).view_as(positions) - positions
        distance = offset[:, :1].hypot(offset[:, 1:])
        second_nearest = second_nearest.minimum(nearest.maximum(distance))
        nearest = nearest.minimum(distance)
    width = sample_log_uniform(crops, 2.5, 8) * cell_count * 2 / REGION_SIZE
    return (-(second_nearest - nearest) / width).exp()


def _sample_pits(crops: Tensor) -> Tensor:
    """Return a mask, from 0 to 1, of one frequency band of warped noise or of the green channel."""

    def sample_warped_noise(template: Tensor) -> Tensor:
        grid = sample_warped_grid(template, 0.15).permute(0, 2, 3, 1)
        return functional.grid_sample(
            torch.rand_like(template), grid, padding_mode="reflection", align_corners=False
        )

    texture = apply_randomly(sample_warped_noise, crops[:, 1:2], probability=0.6)
    relief = extract_frequency_band(texture, sample_log_uniform(crops, 1, 4))
    relief = apply_randomly(lambda band: 1 - 2 * band.abs(), relief, probability=0.5)
    return torch.sigmoid(-relief * sample_log_uniform(crops, 0.8, 3) + sample_uniform(crops, -2, 1))


def _sample_patches(crops: Tensor) -> Tensor:
    """Return a mask, from 0 to 1, of large areas with irregular borders."""
    fine_noise = sum(
        sample_smooth_noise(crops, grid_size) * sample_uniform(crops, 0, 6 / grid_size)
        for grid_size in (7, 15, 31)
    )
    field = sample_smooth_noise(crops, 3) + fine_noise + sample_uniform(crops, -0.8, 0.8)
    return torch.sigmoid(field * sample_log_uniform(crops, 1.5, 12))
