"""Training the light network, mostly on simulations: GastroVision has few enhanced frames."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.pretraining.frame_classifier.augmentation import add_overlays, warp_frames
from monai_bundle.pretraining.frame_classifier.dataset import LIGHT_LABELS
from monai_bundle.pretraining.frame_classifier.networks import COLOUR_MAP_SIZE, LightNetwork
from monai_bundle.pretraining.random_fields import (
    apply_randomly,
    blur_crops,
    sample_log_uniform,
    sample_smooth_noise,
    sample_uniform,
)

_PEAK_LEARNING_RATE = 0.01
_SOURCE_SIZE = 80  # larger than COLOUR_MAP_SIZE, so that zooming in keeps detail


def train_light_network(
    frames: Tensor,
    modes: Sequence[str],
    sampling_weights: Tensor,
    *,
    steps: int,
    progress: ProgressCallback = ignore_progress,
) -> LightNetwork:
    """Return the network trained on uint8 `frames` of shape (n_frames, 3, side, side).

    `modes` has each frame's `TrainingFrame.light`.
    """
    frames = torch.cat(
        [
            functional.adaptive_avg_pool2d(batch.float(), _SOURCE_SIZE).round().byte()
            for batch in frames.split(64)
        ]
    )
    weights = {
        name: sampling_weights * sampling_weights.new_tensor([mode == name for mode in modes])
        for name in LIGHT_LABELS
    }

    def sample_frames(mode: str, count: int) -> Tensor:
        indices = torch.multinomial(weights[mode], count, replacement=True)
        return warp_frames(frames[indices].float() / 255, COLOUR_MAP_SIZE)

    network = LightNetwork().to(frames.device).train()
    optimiser = torch.optim.AdamW(network.parameters())
    for step in progress(range(steps), "Training the light network"):
        classes = (
            _randomise_white_balance(sample_frames("white", 36)),
            torch.cat(
                [_simulate_narrow_band(sample_frames("white", 16)), sample_frames("narrow-band", 3)]
            ),
            torch.cat([_simulate_dye(sample_frames("white", 7)), sample_frames("dye", 3)]),
        )
        labels = torch.cat([torch.full((len(each),), index) for index, each in enumerate(classes)])
        batch = add_overlays(_randomise_exposure(torch.cat(classes)))
        functional.cross_entropy(network(batch), labels.to(frames.device)).backward()
        optimiser.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * (1 - step / steps)
        optimiser.step()
        optimiser.zero_grad()
    return network.cpu().eval()


def _randomise_white_balance(frames: Tensor) -> Tensor:
    grey = frames.mean(1, keepdim=True)
    frames = grey.lerp(frames, sample_log_uniform(frames, 0.9, 1.4)).clamp(min=0)
    return frames * sample_log_uniform(frames, 0.94, 1.07, 3)


def _simulate_narrow_band(frames: Tensor) -> Tensor:
    """Show the green signal as red, and the blue signal as both green and blue."""
    logs = (frames + 0.02).log()
    red, green, blue = (logs - logs.mean((2, 3), keepdim=True)).split(1, dim=1)
    long_band = green.lerp(red, sample_uniform(frames, 0, 0.5))
    short_band = green.lerp(blue, sample_uniform(frames, 0.3, 1))
    redness = (long_band - short_band) * sample_uniform(frames, 0.8, 2.2)
    redness = redness + sample_uniform(frames, -0.15, 0.5)
    # Haemoglobin absorbs the short band strongly, so vessels and pits are darker and redder.
    detail = (short_band - blur_crops(short_band, 2)) * sample_uniform(frames, 0, 0.9)
    short_band, redness = short_band + detail, redness - detail * sample_uniform(frames, 0, 0.8)
    yellowness = sample_uniform(frames, 0.08, 0.27) + redness * sample_uniform(frames, -0.05, 0.12)
    yellowness = yellowness - short_band * sample_uniform(frames, -0.02, 0.08)
    simulated = torch.cat([short_band + redness, short_band, short_band - yellowness], dim=1)
    return (simulated.exp() * sample_uniform(frames, 0.25, 0.5) - 0.02).clamp(min=0)


def _simulate_dye(frames: Tensor) -> Tensor:
    """Absorb red and some green, in patches and in the mucosa's grooves."""
    green = frames[:, 1:2] + 0.05
    grooves = (blur_crops(green, 2) / green - 1) * sample_uniform(frames, 0, 15)
    field = sample_smooth_noise(frames, 4) + sample_smooth_noise(frames, 20) * sample_uniform(
        frames, 0, 1
    )
    coverage = torch.sigmoid(
        (field + grooves + sample_uniform(frames, -1.3, 1.5)) * sample_log_uniform(frames, 1, 6)
    )
    absorption = torch.cat(
        [
            torch.ones_like(green[..., :1, :1]),
            sample_uniform(frames, 0.1, 0.6),
            sample_uniform(frames, -0.3, 0.1),
        ],
        dim=1,
    )
    return frames * (-coverage * sample_log_uniform(frames, 0.35, 2) * absorption).exp()


def _randomise_exposure(frames: Tensor) -> Tensor:
    frames = frames.clamp(min=1e-3) ** sample_log_uniform(frames, 0.85, 1.2)
    frames = frames * sample_log_uniform(frames, 0.75, 1.3)
    frames = apply_randomly(lambda each: blur_crops(each, 0.7), frames, probability=0.3)
    noise = torch.randn_like(frames) * sample_log_uniform(frames, 0.0005, 0.005)
    return (frames + noise).clamp(0, 1)
