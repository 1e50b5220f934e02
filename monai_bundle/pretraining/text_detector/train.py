"""The workflow behind `antrum pretrain-text`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn.functional import binary_cross_entropy_with_logits

from monai_bundle.core.errors import DataError
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.frames.field_of_view import find_field_of_view
from monai_bundle.frames.loader import load_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.pretraining.text_detector.synthesis import TextSynthesiser
from monai_bundle.redaction.text_detector import TextNetwork

_BATCH_SIZE = 24
_LEARNING_RATE = 0.006
_FONT_PATTERNS = ("DejaVuSans.ttf", "DejaVuSans-Bold.ttf", "DejaVuSansMono*.ttf", "DejaVuSerif.ttf")


def train_text_detector(
    frame_paths: Sequence[Path],
    cjk_font_path: Path,
    output_path: Path,
    *,
    steps: int,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Write the weights of a TextNetwork, trained on synthetic text over the frames."""
    backgrounds = list(_iter_backgrounds(frame_paths, progress))
    if not backgrounds:
        raise DataError("None of the frames has a field of view.")
    font_directory = Path(matplotlib.get_data_path(), "fonts/ttf")
    font_paths = sorted(path for pattern in _FONT_PATTERNS for path in font_directory.glob(pattern))
    synthesiser = TextSynthesiser(backgrounds, font_paths, cjk_font_path, seed)
    torch.manual_seed(seed)
    network = TextNetwork()
    optimiser = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, steps, pct_start=0.1)
    for _ in progress(range(steps), "Training"):
        samples = (synthesiser.generate_sample() for _ in range(_BATCH_SIZE))
        images, targets = (torch.from_numpy(np.stack(each)) for each in zip(*samples, strict=True))
        loss = binary_cross_entropy_with_logits(network(images.permute(0, 3, 1, 2)), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        scheduler.step()
    save_file(network.state_dict(), output_path)


def _iter_backgrounds(paths: Sequence[Path], progress: ProgressCallback) -> Iterator[Pixels]:
    """Yield the middle of each field of view. Processors draw their own text at its sides."""
    for path in progress(paths, "Reading images"):
        if field_of_view := find_field_of_view(load_frame(path)):
            height, width = field_of_view.mask.shape
            yield field_of_view.pixels[
                height // 8 : -height // 8, width * 3 // 10 : -width // 8
            ].copy()
