"""Random changes of whole frames that hide the equipment, in batches on the training device.

`frames` is RGB from about 0 to 1, of shape (n_frames, 3, side, side).
"""

import torch
from torch import Tensor
from torch.nn import functional

from monai_bundle.pretraining.random_fields import (
    apply_randomly,
    blur_crops,
    sample_affine_grid,
    sample_log_uniform,
    sample_smooth_noise,
    sample_uniform,
)


def warp_frames(frames: Tensor, size: int) -> Tensor:
    """Return rotated, mirrored, zoomed and stretched `frames`, with a side of `size` pixels."""
    scale = sample_log_uniform(frames, 0.62, 1.05).flatten()
    stretch = sample_log_uniform(frames, 0.88, 1.14).flatten()
    grid = sample_affine_grid(scale, stretch, max_offset=0.7, extent=1.08, side=size)
    return functional.grid_sample(frames, grid, align_corners=False)


def add_overlays(frames: Tensor) -> Tensor:
    """Return `frames`, some with text or a panel, which only colonoscopies have in GastroVision."""
    frames = apply_randomly(_add_text, frames, probability=0.3)
    return apply_randomly(_add_panel, frames, probability=0.3)


def randomise_appearance(frames: Tensor) -> Tensor:
    """Return `frames` with another processor's colour, contrast, sharpness and noise."""
    frames = apply_randomly(_transfer_texture, frames, probability=0.15)
    grey = frames.mean(1, keepdim=True)
    frames = grey.lerp(frames, sample_log_uniform(frames, 0.55, 1.7)).clamp(1e-3, 1)
    frames = frames ** (
        sample_log_uniform(frames, 0.65, 1.5) * sample_log_uniform(frames, 0.85, 1.18, 3)
    )
    shading = (sample_smooth_noise(frames, 3) * sample_uniform(frames, 0, 0.3)).exp()
    exposure = sample_uniform(frames, 0.35, 0.85) / frames[:, :1].mean((2, 3), keepdim=True)
    frames = frames * shading * exposure * sample_log_uniform(frames, 0.85, 1.18, 3)
    green = frames[:, 1:2]
    detail = green - blur_crops(green, sample_log_uniform(frames, 0.7, 6))
    frames = frames + detail * (sample_log_uniform(frames, 0.5, 2.3) - 1)
    frames = apply_randomly(_defocus_frames, frames, probability=0.15)
    noise = torch.randn_like(green)
    return (frames + noise * sample_log_uniform(frames, 0.001, 0.015)).clamp(0, 1)


def _transfer_texture(frames: Tensor) -> Tensor:
    """Multiply each frame by the fine detail of another, so that vessels do not imply the colon."""
    donors = frames.roll(1, 0) + 0.1
    detail = (donors / blur_crops(donors, 2.5)).clamp(0.8, 1.25)
    return frames * detail ** sample_uniform(frames, 0.4, 1)


def _defocus_frames(frames: Tensor) -> Tensor:
    return blur_crops(frames, sample_log_uniform(frames, 0.4, 1.3))


def _add_text(frames: Tensor) -> Tensor:
    side = frames.shape[-1]
    is_line = torch.arange(side, device=frames.device)[:, None] * 32 / side % 2 < 1
    is_stroke = sample_smooth_noise(frames, side * 2 // 3) > 0.2
    is_word = sample_smooth_noise(frames, 12) > 0
    mask = _sample_rectangle(frames, 0.25, 0.6) & is_line & is_stroke & is_word
    return frames.lerp(torch.ones_like(frames), mask * sample_uniform(frames, 0.4, 1))


def _add_panel(frames: Tensor) -> Tensor:
    """Add a green, black or random panel, or a picture-in-picture."""
    green = frames.new_tensor([0.05, 0.65, 0.53]).view(3, 1, 1)
    choice = sample_uniform(frames, 0, 1)
    colour = torch.where(choice < 0.4, green, sample_uniform(frames, 0, 1, 3) * (choice > 0.7))
    panel = torch.where(choice > 0.88, frames.roll(1, 0), colour)
    return torch.where(_sample_rectangle(frames, 0.33, 0.36), panel, frames)


def _sample_rectangle(frames: Tensor, max_width: float, max_height: float) -> Tensor:
    """Return the mask of a rectangle in a random corner. Sizes are fractions of the side."""
    axis = torch.linspace(0, 1, frames.shape[-1], device=frames.device)
    x, y = (
        torch.where(sample_uniform(frames, 0, 1) < 0.5, positions, 1 - positions)
        for positions in (axis, axis[:, None])
    )
    width, height = (sample_uniform(frames, 0.6, 1) * limit for limit in (max_width, max_height))
    return (x < width) & (y < height)
