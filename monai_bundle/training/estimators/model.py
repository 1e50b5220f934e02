"""Fitting a model to labelled frames: everything except calibration."""

from dataclasses import dataclass

import numpy as np
import torch
from torchvision.transforms.v2.functional import horizontal_flip, vertical_flip

from monai_bundle.core.constants import REGION_COUNT, REGION_SIZE
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.frames.loader import load_numbered_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.frames.preprocessing import PreprocessedFrame, preprocess_frame
from monai_bundle.inference.backbone_file import load_teacher_projection
from monai_bundle.inference.network import Head, Network
from monai_bundle.inference.out_of_distribution import OutOfDistributionFilter
from monai_bundle.training.config import Profile, TrainingConfig
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.sampling import get_strata, sample_regions, sample_round_robin
from monai_bundle.training.estimators.cca import RidgeCCA
from monai_bundle.training.estimators.fine_tuning import MAX_FINE_TUNING_REGIONS, fine_tune_backbone
from monai_bundle.training.estimators.fusion import FrameFusion
from monai_bundle.training.estimators.head import fit_head
from monai_bundle.training.estimators.out_of_distribution import fit_filter

_MAX_CCA_SAMPLES = 1200  # the cost is cubic in this
_MAX_GAM_SAMPLES = 3200


@dataclass(frozen=True)
class FittedModel:
    """An uncalibrated model, with a dataset whose features come from the model's own backbone."""

    dataset: FeatureDataset
    head: Head
    distribution_filter: OutOfDistributionFilter

    def compute_scores(self, indices: np.ndarray) -> np.ndarray:
        """Return log-odds of shape (n_indices, REGION_COUNT), with NaN for rejected frames."""
        is_assessed = self.dataset.is_usable[indices]
        is_assessed[is_assessed] = [
            self.distribution_filter.find_rejection_reason(summary.descriptor, self.dataset.scope)
            is None
            for summary in self.dataset.get_summaries(indices)
        ]
        scores = np.full((len(indices), REGION_COUNT), np.nan)
        if is_assessed.any():
            batches = self.dataset.iter_frame_maps(indices[is_assessed])
            log_odds = torch.cat([self.head(batch) for batch in batches])
            scores[is_assessed] = log_odds.view(-1, REGION_COUNT).numpy()
        return scores

    def build_network(self) -> Network:
        """Return the backbone and the head as one module, in evaluation mode."""
        dataset = self.dataset
        whole_frame = dataset.frame_encoder is not None
        network = Network(dataset.feature_extractor, self.head, whole_frame=whole_frame)
        if whole_frame:
            summaries = dataset.get_summaries(np.arange(len(dataset)))
            mean = np.mean([summary.frame_features for summary in summaries], axis=0)
            network.mean_frame_features.copy_(torch.from_numpy(mean))
        return network.eval()


def fit_model(
    dataset: FeatureDataset,
    indices: np.ndarray,
    config: TrainingConfig,
    progress: ProgressCallback = ignore_progress,
) -> FittedModel:
    """Return a model fitted on the usable frames among `indices`, and on no others."""
    rng = np.random.default_rng(config.seed)
    indices = indices[dataset.is_usable[indices]]
    labelled_indices = indices[~dataset.is_other[indices]]
    if config.fine_tuning_epochs:
        frame_indices, region_indices = sample_regions(
            dataset, labelled_indices, MAX_FINE_TUNING_REGIONS, rng
        )
        classifier = fine_tune_backbone(
            dataset.feature_extractor,
            load_region_pixels(dataset, frame_indices, region_indices),
            dataset.region_labels[frame_indices, region_indices].tolist(),
            epochs=config.fine_tuning_epochs,
            seed=config.seed,
            progress=progress,
        )
        dataset = FeatureDataset(
            dataset.images,
            classifier.feature_extractor,
            dataset.scope,
            frame_encoder=dataset.frame_encoder,
        )
    cca = _fit_cca(dataset, labelled_indices, config, rng)
    head = fit_head(cca, *_build_head_samples(dataset, labelled_indices, config, rng))
    return FittedModel(dataset, head, fit_filter(dataset, indices, rng))


def load_region_pixels(
    dataset: FeatureDataset, frame_indices: np.ndarray, region_indices: np.ndarray
) -> Pixels:
    """Return each (frame, region) pair's pixels, of shape (n, REGION_SIZE, REGION_SIZE, 3)."""
    pixels = np.empty((len(frame_indices), REGION_SIZE, REGION_SIZE, 3), np.uint8)
    for index in np.unique(frame_indices):
        record, is_selected = dataset.records[index], frame_indices == index
        frame = preprocess_frame(load_numbered_frame(record.image.path, record.frame_number))
        assert isinstance(frame, PreprocessedFrame)
        pixels[is_selected] = frame.regions[region_indices[is_selected]]
    return pixels


def _fit_cca(
    dataset: FeatureDataset, indices: np.ndarray, config: TrainingConfig, rng: np.random.Generator
) -> RidgeCCA | FrameFusion:
    extractor = dataset.feature_extractor
    features = dataset.read_region_maps(*sample_regions(dataset, indices, _MAX_CCA_SAMPLES, rng))
    feature_maps = features[:, : extractor.feature_count]
    teacher_projection = None
    if config.profile is Profile.DEFAULT:
        feature_maps = _average_over_orientations(feature_maps, extractor.map_size)
        # The projection is valid only for the pretrained weights at the default input size.
        if not config.fine_tuning_epochs and not config.external_backbone:
            teacher_projection = load_teacher_projection(config.backbone_path).numpy()
    cca = RidgeCCA(
        config.get_component_count(len(indices)),
        teacher_projection=teacher_projection,
        channel_count=extractor.channel_count,
    ).fit(feature_maps.numpy())
    return FrameFusion(cca).fit(features.numpy()) if dataset.frame_encoder else cca


def _build_head_samples(
    dataset: FeatureDataset, indices: np.ndarray, config: TrainingConfig, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `feature_maps`, `is_positive` and `frame_ids` for `fit_head`.

    A sample is the mean of a group of one frame's regions. A group with both labels gives two.
    """
    groups_per_frame = REGION_COUNT // config.regions_per_sample
    order = sample_round_robin(get_strata(dataset, indices), rng)
    indices = indices[order][: _MAX_GAM_SAMPLES // groups_per_frame]
    # The axes are frame, region within its group, group and label.
    region_labels = dataset.region_labels[indices].reshape(len(indices), -1, groups_per_frame, 1)
    one_hot = region_labels == [False, True]
    weights = torch.from_numpy(one_hot / np.maximum(one_hot.sum(1, keepdims=True), 1)).float()
    means, start = [], 0
    for batch in dataset.iter_frame_maps(indices):
        grouped = batch.view(-1, config.regions_per_sample, groups_per_frame, batch.shape[1])
        batch_weights = weights[start : start + len(grouped)]
        start += len(grouped)
        batch_means = torch.einsum("frgl,frgm->fglm", batch_weights, grouped)
        means.append(batch_means[batch_weights.sum(1) > 0])
    positions, _, labels = np.nonzero(one_hot.any(1))
    return torch.cat(means).numpy(), labels > 0, 2 * indices[positions] + labels


def _average_over_orientations(feature_maps: torch.Tensor, side: int) -> torch.Tensor:
    """Return each flattened map's mean over its 8 flips and rotations, so that CCA is isotropic."""
    total: torch.Tensor = feature_maps.reshape(len(feature_maps), -1, side, side)
    total = total + vertical_flip(total)
    total = total + horizontal_flip(total)
    return (total + total.mT).flatten(1) / 8
