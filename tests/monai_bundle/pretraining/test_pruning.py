import pytest
import torch

from monai_bundle.core.constants import DEFAULT_INPUT_SIZE
from monai_bundle.inference.backbone_file import (
    load_backbone,
    load_teacher_projection,
    save_backbone,
)
from monai_bundle.inference.network import prepare_backbone_input
from monai_bundle.inference.shufflenet import ShuffleNet
from monai_bundle.pretraining import pruning
from monai_bundle.pretraining.crops import sample_crops
from monai_bundle.pretraining.least_squares import fit_ridge, to_samples
from monai_bundle.pretraining.random_fields import sample_smooth_noise
from monai_bundle.training.config import WIDE_BACKBONE_PATH


@pytest.fixture(scope="module")
def crops():
    """Crops of smooth noise in the colours of mucosa: 96 for fitting, and 32 held out."""
    torch.manual_seed(0)
    frames = torch.tensor([190.0, 110, 90]).view(1, 3, 1, 1).expand(8, 3, 128, 128)
    frames = frames * (0.15 * sample_smooth_noise(frames, 16)).exp()
    return sample_crops(frames.clamp(0, 255).byte(), 128).split(96)


@pytest.fixture(scope="module")
def wide():
    return load_backbone(WIDE_BACKBONE_PATH), load_teacher_projection(WIDE_BACKBONE_PATH)


@torch.no_grad()
def compute_maps(backbone, crops):
    return backbone(prepare_backbone_input(crops.float(), DEFAULT_INPUT_SIZE)).sqrt()


def predict_features(backbone, projection, crops):
    features = compute_maps(backbone, crops).mean((2, 3)) @ projection.T
    return features - features.mean(0)


def test_pruned_backbone_predicts_held_out_features_better_than_baselines(
    wide, crops, tmp_path, monkeypatch
):
    training_crops, held_out_crops = crops
    expected = predict_features(*wide, held_out_crops)

    def measure_correlation(backbone, projection):
        predicted = predict_features(backbone, projection, held_out_crops)
        return float(torch.cosine_similarity(predicted, expected, dim=0).mean())

    path = tmp_path / "pruned.safetensors"
    save_backbone(*pruning.prune_backbone(*wide, training_crops), path)
    refitted = measure_correlation(load_backbone(path), load_teacher_projection(path))

    # Both baselines also get a fitted teacher projection.
    monkeypatch.setattr(pruning, "_refit_block", lambda *_: None)
    not_refitted = measure_correlation(*pruning.prune_backbone(*wide, training_crops))
    random_backbone = ShuffleNet(wide=False).eval()
    targets = to_samples(compute_maps(wide[0], training_crops)) @ wide[1].double().T
    projection = fit_ridge(to_samples(compute_maps(random_backbone, training_crops)), targets)
    random = measure_correlation(random_backbone, projection.float())

    assert refitted > not_refitted + 0.1
    assert refitted > random + 0.2


@torch.no_grad()
def test_prune_unit_is_exact_when_removed_channels_are_unused(monkeypatch):
    """Without refitting, which could compensate for a wrong index across the channel shuffle."""
    torch.manual_seed(0)
    monkeypatch.setattr(pruning, "_refit_block", lambda *_: None)
    wide_unit, narrow_unit = ShuffleNet(wide=True).eval()[-1], ShuffleNet(wide=False).eval()[-1]
    # Of the 34 channels that connect each pair of groups, the narrow unit has room for 16.
    is_used = torch.rand(4, 34, 4).argsort(dim=1).flatten() < 16
    wide_unit.depthwise[1].weight.mul_(is_used)
    stream, indices = torch.rand(32, 544, 3, 3), torch.arange(544)
    expected = wide_unit(stream)
    pruning._prune_unit(
        wide_unit,
        narrow_unit,
        wide_input=stream,
        wide_output=expected,
        narrow_input=stream,
        input_indices=indices,
        output_indices=indices,
    )
    torch.testing.assert_close(narrow_unit(stream), expected)
