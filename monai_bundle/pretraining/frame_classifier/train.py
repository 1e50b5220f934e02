"""The workflow behind `antrum pretrain-sites`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from monai_bundle.core.errors import DataError, UnreadableImageError
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.core.threads import map_in_threads
from monai_bundle.frames.field_of_view import find_field_of_view
from monai_bundle.frames.image_operations import resize_image
from monai_bundle.frames.loader import load_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.frame_classifier import SHIPPED_CLASSIFIER_PATH
from monai_bundle.inference.frame_encoder import SHIPPED_ENCODER_PATH
from monai_bundle.inference.shufflenet import select_device
from monai_bundle.pretraining.frame_classifier.dataset import TrainingFrame, build_site_targets
from monai_bundle.pretraining.frame_classifier.light_training import train_light_network
from monai_bundle.pretraining.frame_classifier.networks import export_classifier, export_encoder
from monai_bundle.pretraining.frame_classifier.site_training import train_site_network

_SOURCE_SIZE = 256  # larger than a thumbnail, so that zooming in keeps detail
_MAX_LIGHT_STEPS = 800


def train_frame_classifier(
    frames: Sequence[TrainingFrame],
    output_directory: Path,
    *,
    steps: int,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> int:
    """Write the classifier's and the encoder's graphs, and return the number of frames used.

    A frame without a field of view is left out. Raises DataError for an unreadable file.
    """
    images = map_in_threads(_load_field_of_view, [frame.path for frame in frames])
    usable = [
        (frame, image)
        for frame, image in zip(progress(frames, "Reading images"), images, strict=True)
        if image is not None
    ]
    frames, device = [frame for frame, _ in usable], select_device()
    pixels = torch.from_numpy(np.stack([image for _, image in usable])).permute(0, 3, 1, 2)
    pixels = pixels.to(device)
    allowed_classes, weights = (tensor.to(device) for tensor in build_site_targets(frames))
    torch.manual_seed(seed)
    site_network = train_site_network(
        pixels, allowed_classes, weights, steps=steps, progress=progress
    )
    torch.manual_seed(seed)
    light_network = train_light_network(
        pixels,
        [frame.light for frame in frames],
        weights,
        steps=min(steps, _MAX_LIGHT_STEPS),
        progress=progress,
    )
    output_directory.mkdir(exist_ok=True)
    classifier_graph = export_classifier(site_network, light_network)
    (output_directory / SHIPPED_CLASSIFIER_PATH.name).write_bytes(classifier_graph)
    (output_directory / SHIPPED_ENCODER_PATH.name).write_bytes(export_encoder())
    return len(frames)


def _load_field_of_view(path: Path) -> Pixels | None:
    try:
        field_of_view = find_field_of_view(load_frame(path))
    except UnreadableImageError as error:
        raise DataError(f"{path} cannot be read: {error}.") from error
    if field_of_view is None:
        return None
    return resize_image(field_of_view.apply_mask(), (_SOURCE_SIZE, _SOURCE_SIZE))
