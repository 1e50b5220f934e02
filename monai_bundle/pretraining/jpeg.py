"""Simulated JPEG artifacts, since most archives compress their frames.

torchvision's JPEG transform runs only on the CPU, on uint8, and with one quality per batch.
"""

import torch
from scipy.fft import dct
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import resize

from monai_bundle.core.constants import REGION_SIZE
from monai_bundle.pretraining.random_fields import blur_crops, sample_log_uniform

_BLOCK_SIZE = 8
_BLOCK_COUNT = REGION_SIZE // _BLOCK_SIZE
_DCT_MATRIX = torch.block_diag(
    *[torch.from_numpy(dct(torch.eye(_BLOCK_SIZE), axis=0, norm="ortho"))] * _BLOCK_COUNT
)
_FREQUENCIES = (torch.arange(_BLOCK_SIZE)[:, None] + torch.arange(_BLOCK_SIZE)).repeat(
    _BLOCK_COUNT, _BLOCK_COUNT
)
_RGB_TO_YCBCR = torch.tensor(
    [[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]]
)


def simulate_jpeg_compression(crops: Tensor) -> Tensor:
    """Return `crops` with the artifacts of quality about 70 to 97 and 4:2:0 chroma subsampling.

    Input and output are RGB from about 0 to 1, of shape (n_crops, 3, REGION_SIZE, REGION_SIZE).
    """
    offset = torch.randint(_BLOCK_SIZE, (2,)).tolist()  # regions are not aligned to blocks
    planes = _convert_colours(_RGB_TO_YCBCR, crops.clamp(0, 1).roll(offset, (2, 3)))
    step_scale, frequency = sample_log_uniform(crops, 0.06, 0.6) / 255, _FREQUENCIES.to(crops)
    luma = _quantise_blocks(planes[:, :1], step_scale * (10 + 3 * frequency + frequency**2 / 2))
    chroma = functional.avg_pool2d(planes[:, 1:], 2)
    chroma = _quantise_blocks(chroma, step_scale * (17 + 4 * frequency**2).clamp(max=99))
    chroma = blur_crops(resize(chroma, [REGION_SIZE, REGION_SIZE], InterpolationMode.NEAREST), 0.6)
    crops = _convert_colours(_RGB_TO_YCBCR.inverse(), torch.cat([luma, chroma], dim=1))
    return crops.roll([-shift for shift in offset], (2, 3))


def _convert_colours(matrix: Tensor, planes: Tensor) -> Tensor:
    return torch.einsum("ij,njhw->nihw", matrix.to(planes), planes)


def _quantise_blocks(planes: Tensor, steps: Tensor) -> Tensor:
    side = planes.shape[-1]
    basis, steps = _DCT_MATRIX[:side, :side].to(planes), steps[..., :side, :side]
    coefficients = (basis @ planes @ basis.T / steps).round() * steps
    reconstructed: Tensor = basis.T @ coefficients @ basis
    return reconstructed
