import torch

from monai_bundle.inference.contrast import normalise_contrast

UNIFORM_REGION = torch.tensor([200.0, 110, 90]).view(1, 3, 1, 1).expand(1, 3, 128, 128)


def create_textured_regions(*amplitudes):
    noise = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    return torch.cat([UNIFORM_REGION + amplitude * noise for amplitude in amplitudes])


def test_normalise_contrast_reduces_ratio_and_keeps_order_and_colour():
    normalised = normalise_contrast(create_textured_regions(3, 30))
    low_contrast, high_contrast = normalised[:, 1].std((1, 2))
    assert 1.2 < high_contrast / low_contrast < 3
    torch.testing.assert_close(
        normalised.mean((2, 3)), UNIFORM_REGION[..., 0, 0].expand(2, 3), atol=1, rtol=0
    )


def test_normalise_contrast_leaves_uniform_region_unchanged():
    torch.testing.assert_close(
        normalise_contrast(UNIFORM_REGION), UNIFORM_REGION, atol=0.01, rtol=0
    )


def test_normalise_contrast_is_independent_of_batch():
    torch.testing.assert_close(
        normalise_contrast(create_textured_regions(3, 30))[:1],
        normalise_contrast(create_textured_regions(3)),
    )
