"""Rejecting frames that are outside the distribution of a bundle's training frames."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file, save

from monai_bundle.core.anatomy import Light
from monai_bundle.core.results import RejectionReason
from monai_bundle.frames.image_operations import (
    compute_channel_maximum,
    compute_quantile,
    resize_image,
)
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.scope import Scope

# Where the frame classifier excludes enhanced light, the limits need only exclude gross faults.
# These pass white light from other endoscopes, but not red-outs or the wrong colour space.
_WHITE_LIGHT_COLOUR_LIMIT = 0.2
_WHITE_LIGHT_EMBEDDING_FACTOR = 1.3

# The key in gate.safetensors for each field of OutOfDistributionFilter.
_STORED_KEYS = {
    "min_sharpness": "min_sharpness",
    "reference_colours": "known_colours",
    "max_colour_distance": "max_colour_distance",
    "embedding_mean": "look_mean",
    "embedding_std": "look_spread",
    "reference_embeddings": "known_looks",
    "max_embedding_distance": "max_look_distance",
    "other_view_weights": "other_weights",
    "other_view_intercept": "other_offset",
}


@dataclass(frozen=True)
class FrameDescriptor:
    """The input of the out-of-distribution filter for one frame."""

    sharpness: float
    colour: np.ndarray
    """Exposure-invariant colour features, of shape (3,)."""
    embedding: np.ndarray
    """The regions' mean features and then the overview's, of shape (2 * n_channels,)."""

    @classmethod
    def from_features(cls, regions: Pixels, sharpness: float, pooled_features: np.ndarray) -> Self:
        """Return the descriptor. `pooled_features` has a row for each region, then the overview's.

        Without the overview's row, that half of the embedding is zero.
        """
        region_features, overview_features = np.split(pooled_features, [len(regions)])
        embedding = np.concatenate([region_features.mean(0), overview_features.sum(0)])
        return cls(sharpness, _compute_colour_features(regions), embedding)


@dataclass(frozen=True)
class OutOfDistributionFilter:
    """Limits on sharpness and on the distances in colour and embedding from training frames."""

    min_sharpness: np.ndarray
    reference_colours: np.ndarray
    """Of shape (n_references, 3)."""
    max_colour_distance: np.ndarray
    embedding_mean: np.ndarray
    embedding_std: np.ndarray
    reference_embeddings: np.ndarray
    """Standardised region embeddings, of shape (n_references, n_channels)."""
    max_embedding_distance: np.ndarray
    other_view_weights: np.ndarray
    """A linear classifier of the frames labelled `other`. All zero if there were none."""
    other_view_intercept: np.ndarray

    @property
    def detects_other_views(self) -> bool:
        """If false, the overview's half of an embedding is ignored."""
        return bool(self.other_view_weights.any())

    def find_rejection_reason(
        self, descriptor: FrameDescriptor, scope: Scope
    ) -> RejectionReason | None:
        """Return the reason of the first check that the frame fails, or None if it passes all."""
        colour_distance = compute_neighbour_distance(self.reference_colours, descriptor.colour)
        colour_limit = float(self.max_colour_distance)
        embedding_limit = float(self.max_embedding_distance)
        if scope.light is Light.WHITE:
            colour_limit = max(colour_limit, _WHITE_LIGHT_COLOUR_LIMIT)
            embedding_limit *= _WHITE_LIGHT_EMBEDDING_FACTOR
        if colour_distance > colour_limit:
            return RejectionReason.COLOUR_OUTLIER
        if descriptor.sharpness < self.min_sharpness:
            return RejectionReason.BLURRED
        embedding = (descriptor.embedding - self.embedding_mean) / self.embedding_std
        if embedding @ self.other_view_weights + self.other_view_intercept > 0:
            return RejectionReason.OTHER_VIEW
        embedding_distance = compute_neighbour_distance(
            self.reference_embeddings, get_region_embedding(embedding)
        )
        if embedding_distance > embedding_limit:
            return RejectionReason.EMBEDDING_OUTLIER
        return None


def save_filter(distribution_filter: OutOfDistributionFilter, path: Path) -> None:
    """Write the filter to the safetensors file `path`, as float32."""
    arrays = {
        key: np.array(getattr(distribution_filter, field), np.float32, order="C")
        for field, key in _STORED_KEYS.items()
    }
    path.write_bytes(save(arrays))  # save_file would force mode 0600


def load_filter(path: str | Path) -> OutOfDistributionFilter:
    """Return the filter that `save_filter` wrote to `path`."""
    fields_by_key = {key: field for field, key in _STORED_KEYS.items()}
    arrays = load_file(path)
    return OutOfDistributionFilter(**{fields_by_key[key]: array for key, array in arrays.items()})


def get_region_embedding(embeddings: np.ndarray) -> np.ndarray:
    """Return the regions' half of `embeddings`, of shape (..., n_channels).

    The overview's half separates anatomical sites, but varies too much for a distance limit.
    """
    return embeddings[..., : embeddings.shape[-1] // 2]


def compute_neighbour_distance(references: np.ndarray, point: np.ndarray) -> float:
    """Return the 2nd percentile of the root mean square differences of `point` to `references`.

    The shapes are (n_features,) and (n_references, n_features). Unlike the minimum, the percentile
    is robust to a few outliers among the references.
    """
    squared_distances = (
        np.einsum("ij,ij->i", references, references) - 2 * references @ point + point @ point
    )
    rank = len(references) // 50
    return float(np.sqrt(max(np.partition(squared_distances, rank)[rank], 0) / len(point)))


def _compute_colour_features(regions: Pixels) -> np.ndarray:
    """Return the median log(red / green) and log(green / blue), and their log dispersion ratio.

    The first two do not change with exposure. The third separates light modes of equal hue:
    narrow-band imaging derives green and blue from one signal, and linked colour expands them.
    """
    stacked = regions.reshape(-1, *regions.shape[2:])
    downsampled = resize_image(stacked, (stacked.shape[1] // 8, stacked.shape[0] // 8))
    brightness = compute_channel_maximum(downsampled).ravel()
    # Clipping shifts colours.
    is_unclipped = brightness <= max(240, compute_quantile(brightness, 0.25))
    log_colours = np.log(downsampled.reshape(-1, 3).T.compress(is_unclipped, axis=1) + 8.0)
    log_ratios = log_colours[:2] - log_colours[1:]
    luminance = log_colours[1] - log_colours[1].mean()
    basis = np.stack([np.ones_like(luminance), luminance, luminance * luminance])
    fitted = np.linalg.lstsq(basis @ basis.T, basis @ log_ratios.T)[0].T @ basis
    dispersions = [compute_quantile(row, 0.5) + 0.002 for row in np.abs(log_ratios - fitted)]
    medians = [compute_quantile(row, 0.5) for row in log_ratios]
    return np.array([*medians, 0.25 * np.log(dispersions[1] / dispersions[0])], np.float32)
