"""Finding burned-in text with a small fully convolutional network."""

import math
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from monai_bundle.frames.image_operations import resize_image
from monai_bundle.frames.pixels import Mask, Pixels

SHIPPED_DETECTOR_PATH = Path(__file__).parents[1] / "models" / "text_detector.safetensors"

CELL_SIZE = 4
"""The network gives one value for each CELL_SIZE x CELL_SIZE pixels."""

_MAX_SIDE = 720  # at which a processor's text is as high as in training, 9 to 44 pixels
# Hysteresis: a line of text has some certain cells, and extends over the doubtful ones beside them.
_SEED_PROBABILITY, _EXTENSION_PROBABILITY = 0.7, 0.15
_MIN_SEED_CELLS = 4
_MARGIN_CELLS = (1, 3)  # above and below; left and right


class TextNetwork(nn.Sequential):
    """Maps images of shape (n, 3, h, w), from 0 to 255, to log-odds of shape (n, h / 4, w / 4)."""

    def __init__(self) -> None:
        def build_block(
            in_channels: int, out_channels: int, stride: int, dilation: tuple[int, int] = (1, 1)
        ) -> list[nn.Module]:
            convolution = nn.Conv2d(
                in_channels, out_channels, 3, stride, dilation, dilation, bias=False
            )
            return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]

        super().__init__(
            *build_block(3, 16, 2),
            *build_block(16, 16, 1),
            *build_block(16, 32, 2),
            *build_block(32, 32, 1),
            *build_block(32, 32, 1, (2, 2)),
            *build_block(32, 32, 1, (1, 4)),
            *build_block(32, 32, 1, (1, 2)),
            nn.Conv2d(32, 1, 1),
        )

    def forward(self, input: Tensor) -> Tensor:
        scaled = (input.float() / 128 - 1).contiguous(memory_format=torch.channels_last)
        log_odds: Tensor = super().forward(scaled)  # type: ignore[no-untyped-call]
        return log_odds[:, 0]


def find_text(pixels: Pixels) -> Mask:
    """Return the mask of rectangles around the text in an RGB image, of shape (height, width)."""
    # In whole cells, as in training. Otherwise the convolutions' padding would look like an edge.
    scale = min(_MAX_SIDE / max(pixels.shape[:2]), 1) / CELL_SIZE
    height, width = (CELL_SIZE * math.ceil(scale * side) for side in pixels.shape[:2])
    image = torch.tensor(resize_image(pixels, (width, height))).permute(2, 0, 1)
    with torch.inference_mode():
        probabilities = _load_shipped_network()(image[None])[0].sigmoid().numpy()
    candidates = (probabilities > _EXTENSION_PROBABILITY).astype(np.uint8)
    count, components, boxes, _ = cv2.connectedComponentsWithStats(candidates)
    seed_counts = np.bincount(components[probabilities > _SEED_PROBABILITY], minlength=count)
    cells, (margin_y, margin_x) = np.zeros_like(candidates), _MARGIN_CELLS
    for left, top, width, height, _ in boxes[seed_counts >= _MIN_SEED_CELLS]:
        rows = slice(max(top - margin_y, 0), top + height + margin_y)
        cells[rows, max(left - margin_x, 0) : left + width + margin_x] = 1
    return np.asarray(cv2.resize(cells, pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST) > 0)


@cache
def _load_shipped_network() -> TextNetwork:
    network = TextNetwork()
    network.load_state_dict(load_file(SHIPPED_DETECTOR_PATH))
    return network.eval()
