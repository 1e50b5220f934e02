"""Fine-tuning the backbone with a two-class output, with the hyperparameters of Yacob et al."""

import copy

import torch
from torch import nn
from torch.nn import functional

from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.network import FeatureExtractor, ShuffleNetExtractor, to_channels_first
from monai_bundle.inference.shufflenet import round_weights, select_device

MAX_FINE_TUNING_REGIONS = 6000  # 300 MB

_LEARNING_RATE = 0.0004
_BATCH_SIZE = 64


class RegionClassifier(nn.Module):
    """A copy of `feature_extractor` with a linear layer. Returns logits of shape (n_regions, 2)."""

    def __init__(self, feature_extractor: FeatureExtractor) -> None:
        super().__init__()
        self.feature_extractor = copy.deepcopy(feature_extractor)
        self.output = nn.Linear(feature_extractor.channel_count, 2)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        pooled_features = self.feature_extractor.compute_activations(image).mean((2, 3))
        logits: torch.Tensor = self.output(pooled_features)
        return logits


def fine_tune_backbone(
    feature_extractor: FeatureExtractor,
    regions: Pixels,
    is_positive: list[bool],
    *,
    epochs: int,
    seed: int,
    progress: ProgressCallback = ignore_progress,
) -> RegionClassifier:
    """Return a classifier trained on uint8 `regions` of shape (n_regions, height, width, 3).

    The classifier is on the CPU, and `feature_extractor` is not modified.
    """
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True  # so that a seed is reproducible on a GPU
    device = select_device()
    # Batch norm statistics stay frozen, or activations would explode on rare regions at inference.
    classifier = RegionClassifier(feature_extractor)
    classifier.to(device).to(memory_format=torch.channels_last).eval()
    optimiser = torch.optim.RMSprop(classifier.parameters(), _LEARNING_RATE, alpha=0.9)
    labels = torch.tensor(is_positive, device=device).long()
    for _ in progress(range(epochs), "Fine-tuning"):
        for indices in torch.randperm(len(regions)).split(_BATCH_SIZE):
            batch = torch.from_numpy(regions[indices.numpy()]).to(device)
            logits = classifier(to_channels_first(batch))
            optimiser.zero_grad()
            functional.cross_entropy(logits, labels[indices]).backward()
            optimiser.step()
    if isinstance(classifier.feature_extractor, ShuffleNetExtractor):
        round_weights(classifier.feature_extractor.backbone)
    return classifier.cpu().to(memory_format=torch.contiguous_format)
