"""Whole-frame features from an ImageNet network, which see the folds and borders that regions miss.

The site network's own features would cost nothing, but fine-tuning makes them specific to sites.
"""

from pathlib import Path

import numpy as np

from monai_bundle.core.constants import FRAME_ENCODER_INPUT_SIZE, REGION_SIZE
from monai_bundle.frames.field_of_view import FieldOfView
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.graphs import GraphSource, OnnxGraph

SHIPPED_ENCODER_PATH = Path(__file__).parents[1] / "models" / "frame_encoder.onnx"

_TILES_PER_SIDE = FRAME_ENCODER_INPUT_SIZE // REGION_SIZE
TILE_COUNT = _TILES_PER_SIDE**2


class FrameEncoder:
    """It has no mutable state, so threads can share one."""

    def __init__(self, model: GraphSource) -> None:
        self._graph = OnnxGraph(model)

    def encode_tiles(self, tiles: Pixels) -> np.ndarray:
        """Return the features for the output of `cut_tiles`, of shape (FRAME_FEATURE_COUNT,)."""
        grid = tiles.reshape(_TILES_PER_SIDE, _TILES_PER_SIDE, REGION_SIZE, REGION_SIZE, 3)
        return self._graph.run_on_image(
            grid.swapaxes(1, 2).reshape(FRAME_ENCODER_INPUT_SIZE, -1, 3)
        )


def cut_tiles(field_of_view: FieldOfView) -> Pixels:
    """Return the encoder's input as TILE_COUNT patches with the shape of a region.

    MONAI gives an inferer one tensor, so the whole frame travels in it beside the regions.
    """
    square = field_of_view.resize_to_square(FRAME_ENCODER_INPUT_SIZE)
    grid = square.reshape(_TILES_PER_SIDE, REGION_SIZE, _TILES_PER_SIDE, REGION_SIZE, 3)
    return grid.swapaxes(1, 2).reshape(TILE_COUNT, REGION_SIZE, REGION_SIZE, 3)
