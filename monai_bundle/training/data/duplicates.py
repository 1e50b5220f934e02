"""Detecting an image that occurs under two patients, even if it was resized or recompressed."""

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from monai_bundle.frames.field_of_view import FieldOfView
from monai_bundle.frames.image_operations import compute_channel_maximum

_THUMBNAIL_SIZE = 24
_MIN_CORRELATION = 0.98
_BATCH_SIZE = 512
_EDGE_KERNEL = np.ones((5, 5), np.uint8)  # covers the pixels that resizing blends with a box


def compute_thumbnail(field_of_view: FieldOfView) -> np.ndarray:
    """Return the greyscale centre of the field of view as a unit vector of shape (576,).

    It is high-pass filtered, because all endoscopy images have similar illumination. Overlays and
    the black boxes of an export get no weight, because other patients' frames have the same ones.
    """
    height, width = field_of_view.mask.shape
    centre = np.s_[height // 6 : -height // 6, width // 6 : -width // 6]
    pixels = field_of_view.pixels[centre]
    is_content = field_of_view.mask[centre] & (compute_channel_maximum(pixels) > 0)
    mask = cv2.erode(is_content.view(np.uint8), _EDGE_KERNEL).astype(np.float32)
    grey, weights = (
        cv2.resize(each, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
        for each in (cv2.transform(pixels.astype(np.float32), np.ones((1, 3))) * mask, mask)
    )
    local_mean = cv2.GaussianBlur(grey, (0, 0), 2) / (cv2.GaussianBlur(weights, (0, 0), 2) + 1e-6)
    high_pass = (grey - weights * local_mean).ravel()
    return np.asarray(high_pass / (np.linalg.norm(high_pass) + 1e-6))


def find_duplicates(thumbnails: np.ndarray, patient_ids: np.ndarray) -> list[tuple[int, int]]:
    """Return index pairs (first, copy) for each image with an earlier copy in another patient."""
    pairs: list[tuple[int, int]] = []
    for start in range(0, len(thumbnails), _BATCH_SIZE):
        indices = np.arange(start, min(start + _BATCH_SIZE, len(thumbnails)))
        is_copy = (thumbnails[indices] @ thumbnails.T > _MIN_CORRELATION) & (
            patient_ids[indices, None] != patient_ids
        )
        first_copies = is_copy.argmax(1)
        has_earlier = is_copy.any(1) & (first_copies < indices)
        pairs += zip(first_copies[has_earlier].tolist(), indices[has_earlier].tolist(), strict=True)
    return pairs


def group_patients(patient_ids: np.ndarray, duplicates: list[tuple[int, int]]) -> np.ndarray:
    """Return group IDs of shape (n_frames,). Patients connected by `duplicates` share a group."""
    edges = patient_ids[np.array(duplicates, int).reshape(-1, 2)]
    patient_count = patient_ids.max() + 1
    graph = coo_array(
        (np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(patient_count, patient_count)
    )
    return np.asarray(connected_components(graph, directed=False)[1][patient_ids])
