"""Fine-tuning the site network."""

import torch
from torch import Tensor

from monai_bundle.core.constants import THUMBNAIL_SIZE
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.inference.frame_classifier import CLASSIFIED_SITES
from monai_bundle.pretraining.frame_classifier.augmentation import (
    add_overlays,
    randomise_appearance,
    warp_frames,
)
from monai_bundle.pretraining.frame_classifier.networks import SiteNetwork

_BATCH_SIZE = 48
_PEAK_LEARNING_RATE = 0.001
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.03


def train_site_network(
    frames: Tensor,
    allowed_classes: Tensor,
    sampling_weights: Tensor,
    *,
    steps: int,
    progress: ProgressCallback = ignore_progress,
) -> SiteNetwork:
    """Return the network trained on uint8 `frames` of shape (n_frames, 3, side, side).

    `allowed_classes` is Boolean, of shape (n_frames, len(CLASSIFIED_SITES)): a stomach frame of
    uncertain part allows both antrum and corpus.
    """
    network = SiteNetwork().to(frames.device).to(memory_format=torch.channels_last).train()
    network.stem.requires_grad_(False).eval()  # its gradients would cost a third of each step
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    for step in progress(range(steps), "Training the site network"):
        indices = torch.multinomial(sampling_weights, _BATCH_SIZE, replacement=True)
        batch = warp_frames(frames[indices].float() / 255, THUMBNAIL_SIZE)
        batch = add_overlays(randomise_appearance(batch))
        logits = network(batch.contiguous(memory_format=torch.channels_last))
        _compute_partial_label_loss(logits, allowed_classes[indices]).backward()
        schedule = min((step + 1) / (0.03 * steps), 1 - step / steps)
        optimiser.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * schedule
        optimiser.step()
        optimiser.zero_grad()
    return network.cpu().to(memory_format=torch.contiguous_format).eval()


def _compute_partial_label_loss(logits: Tensor, allowed_classes: Tensor) -> Tensor:
    log_probabilities = logits.log_softmax(1)
    likelihood = log_probabilities.masked_fill(~allowed_classes, -torch.inf).logsumexp(1)
    uniform_likelihood = log_probabilities.sum(1) / len(CLASSIFIED_SITES)
    return -likelihood.lerp(uniform_likelihood, _LABEL_SMOOTHING).mean()
