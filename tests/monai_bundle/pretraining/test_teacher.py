import torch

from monai_bundle.pretraining.teacher import BackboneTeacher
from monai_bundle.training.config import NARROW_BACKBONE_PATH


def test_backbone_teacher_targets_rotate_with_crop():
    torch.manual_seed(0)
    teacher = BackboneTeacher(NARROW_BACKBONE_PATH, torch.device("cpu"))
    crops = torch.randint(256, (1, 3, 128, 128), dtype=torch.uint8)
    crops[..., :50, :70] //= 4
    expected = teacher(crops).rot90(1, (2, 3))
    torch.testing.assert_close(teacher(crops.rot90(1, (2, 3))), expected, atol=0.02, rtol=0.01)
    assert not torch.allclose(teacher(crops), expected, atol=0.1)
