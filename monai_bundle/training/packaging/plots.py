"""The model card's plots of the model itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from matplotlib.figure import Figure

from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.network import Head

_GAM_CURVE_COUNT = 8


def plot_gam_curves(head: Head, path: Path) -> None:
    """Write the GAM's curves with the largest range of log-odds to `path`."""
    x = torch.linspace(0, 1, 50)
    curves = head.compute_contributions(x[:, None].expand(-1, len(head.curves))).numpy()
    figure = Figure((7, 4), layout="tight")
    axes = figure.add_subplot(xlabel="feature, over its range in training", ylabel="log-odds added")
    for index in np.argsort(-np.ptp(curves, axis=0))[:_GAM_CURVE_COUNT]:
        axes.plot(x, curves[:, index] - curves[:, index].mean(), label=f"ReliefF rank {index + 1}")
    axes.legend(fontsize="small", ncols=2)
    figure.savefig(path)


def plot_heat_maps(heat_maps: Sequence[tuple[str, Pixels]], file: BinaryIO) -> None:
    """Write the (title, image) pairs in one row to `file`, as PNG."""
    figure = Figure((3 * len(heat_maps), 3), layout="tight")
    for axes, (title, image) in zip(
        figure.subplots(1, len(heat_maps), squeeze=False)[0], heat_maps, strict=True
    ):
        axes.imshow(image)
        axes.set_title(title, fontsize="medium")
        axes.axis("off")
    figure.savefig(file, format="png")
