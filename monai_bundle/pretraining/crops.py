"""Random augmented crops of a few hundred frames, generated in batches on the training device.

A student matches its teacher only on the distribution that it was trained on, and the frames come
from one processor in white light. So crops are also sharpened, recoloured, stained and compressed.
The teacher computes targets after augmentation, so no augmentation can invalidate them. Most crops
stay realistic, because the student has little capacity.

These transforms draw their parameters per crop. torchvision's take one set for a whole batch.
"""

import torch
from torch import Tensor
from torch.nn import functional

from monai_bundle.core.constants import REGION_SIZE
from monai_bundle.pretraining.dye import simulate_dye
from monai_bundle.pretraining.jpeg import simulate_jpeg_compression
from monai_bundle.pretraining.random_fields import (
    apply_randomly,
    blur_crops,
    extract_frequency_band,
    sample_affine_grid,
    sample_log_uniform,
    sample_smooth_noise,
    sample_uniform,
)


def sample_crops(frames: Tensor, count: int) -> Tensor:
    """Return uint8 crops (count, 3, 128, 128) of uint8 `frames` (n_frames, 3, side, side)."""
    indices = torch.randint(len(frames), (count,), device=frames.device)
    crops = _crop_with_random_affine(frames[indices].float() / 255)
    crops = apply_randomly(_amplify_texture, crops, probability=0.3)
    crops = apply_randomly(simulate_dye, crops, probability=0.55)
    crops = apply_randomly(_blend_pairs, crops, probability=0.25)
    crops = apply_randomly(_randomise_colours, crops, probability=0.12)
    crops = apply_randomly(_simulate_defocus, crops, probability=0.2)
    crops = apply_randomly(_shift_colour_channels, crops, probability=0.3)
    crops = apply_randomly(_normalise_brightness, crops, probability=0.3)
    crops = _randomise_exposure(crops)
    crops = apply_randomly(_sharpen_edges, crops, probability=0.5)
    crops = apply_randomly(simulate_jpeg_compression, crops, probability=0.7)
    crops = apply_randomly(_simulate_resampling, crops, probability=0.6)
    return (crops.clamp(0, 1) * 255).round().byte()


def _crop_with_random_affine(frames: Tensor) -> Tensor:
    """Return rotated, stretched and mirrored crops, most of them near the scale of a region."""
    scale = sample_log_uniform(frames, 0.13, 0.4)
    scale = apply_randomly(
        lambda selected: sample_log_uniform(selected, 0.4, 1), scale, probability=0.12
    ).flatten()
    stretch = sample_log_uniform(frames, 0.8, 1.25).flatten()
    # Supersampled by a factor of two, so that large crops do not alias.
    grid = sample_affine_grid(scale, stretch, max_offset=0.8, extent=1, side=2 * REGION_SIZE)
    crops = functional.grid_sample(frames, grid, padding_mode="reflection", align_corners=False)
    return functional.avg_pool2d(crops, 2)


def _amplify_texture(crops: Tensor) -> Tensor:
    band = extract_frequency_band(crops, sample_log_uniform(crops, 0.7, 3))
    gain = sample_log_uniform(crops, 0.01, 0.12)
    return crops * (band * gain * sample_log_uniform(crops, 0.6, 1.4, 3)).exp()


def _blend_pairs(crops: Tensor) -> Tensor:
    """Blend each crop with its neighbour in the batch, through a mask of random steepness."""
    coarse_noise, fine_noise = sample_smooth_noise(crops, 3), sample_smooth_noise(crops, 9)
    field = coarse_noise + fine_noise * sample_uniform(crops, 0, 0.7)
    return crops.lerp(crops.roll(1, 0), torch.sigmoid(field * sample_log_uniform(crops, 0.3, 12)))


def _randomise_colours(crops: Tensor) -> Tensor:
    """Permute the channels, and scale the saturation and each channel's gain."""
    crops = crops.gather(1, sample_uniform(crops, 0, 1, 3).argsort(1).expand_as(crops))
    grey = crops.mean(1, keepdim=True)
    return grey.lerp(crops, sample_uniform(crops, 0, 1.5)) * sample_log_uniform(crops, 0.7, 1.4, 3)


def _simulate_defocus(crops: Tensor) -> Tensor:
    return blur_crops(crops, sample_log_uniform(crops, 0.7, 2.5))


def _shift_colour_channels(crops: Tensor) -> Tensor:
    """Simulate motion in endoscopes that capture red, green and blue sequentially."""
    shifted = torch.stack([crops[:, 0].roll(1, 1), crops[:, 1], crops[:, 2].roll(-1, 2)], dim=1)
    return crops.lerp(shifted, sample_uniform(crops, 0, 1, 3))


def _normalise_brightness(crops: Tensor) -> Tensor:
    """Scale to the brightness of regions, which avoid shadows and so exceed random crops'."""
    brightness = crops.amax(1, keepdim=True).mean((2, 3), keepdim=True)
    return crops * sample_uniform(crops, 0.45, 0.8) / (brightness + 0.02)


def _randomise_exposure(crops: Tensor) -> Tensor:
    """Vary contrast, gamma, shading, gain and white balance, and add sensor noise."""
    crops = crops.mean((2, 3), keepdim=True).lerp(crops, sample_log_uniform(crops, 0.75, 1.4))
    crops = crops.clamp(1e-3, 1) ** sample_log_uniform(crops, 0.8, 1.3)
    shading = (sample_smooth_noise(crops, 2) * sample_uniform(crops, 0, 0.2)).exp()
    gain = sample_log_uniform(crops, 0.7, 1.2)
    crops = crops * shading * gain * sample_log_uniform(crops, 0.87, 1.15, 3)
    noise = torch.randn_like(crops[:, :1]) + torch.randn_like(crops) / 2
    noise = blur_crops(noise, sample_log_uniform(crops, 0.4, 1))
    return crops + noise * sample_log_uniform(crops, 0.002, 0.03)


def _simulate_resampling(crops: Tensor) -> Tensor:
    """Blur slightly, as resizing a field of view does."""
    return blur_crops(crops, sample_log_uniform(crops, 0.4, 0.9))


def _sharpen_edges(crops: Tensor) -> Tensor:
    """Apply an unsharp mask, as a processor's structure enhancement does."""
    grey = crops.mean(1, keepdim=True)
    high_pass = grey - blur_crops(grey, sample_log_uniform(crops, 1, 3))
    return crops + high_pass * sample_uniform(crops, 0, 1.2)
