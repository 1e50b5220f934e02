import numpy as np
import simplejpeg
import torch
from sklearn.datasets import load_sample_image

from monai_bundle.pretraining.jpeg import simulate_jpeg_compression


def measure_libjpeg_error(image, quality):
    stream = simplejpeg.encode_jpeg(image, quality, colorsubsampling="420")
    return np.abs(simplejpeg.decode_jpeg(stream) - image.astype(float)).mean()


def test_simulated_compression_error_is_within_libjpeg_range():
    torch.manual_seed(0)
    image = load_sample_image("flower.jpg")[153:281, 251:379].copy()
    crops = torch.from_numpy(image).permute(2, 0, 1).expand(16, -1, -1, -1) / 255
    error = 255 * (simulate_jpeg_compression(crops) - crops).abs().mean()
    assert measure_libjpeg_error(image, 97) < error < measure_libjpeg_error(image, 70)
