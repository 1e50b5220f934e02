"""The networks whose features the backbone learns to predict: DINOv2, or another backbone."""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

from monai_bundle.core.constants import DEFAULT_INPUT_SIZE
from monai_bundle.core.errors import ModelError
from monai_bundle.inference.backbone_file import load_backbone, load_teacher_projection
from monai_bundle.inference.network import prepare_backbone_input
from monai_bundle.inference.shufflenet import OUTPUT_STRIDE

_GRID_SIZE = DEFAULT_INPUT_SIZE // OUTPUT_STRIDE
_INPUT_SIZE = 168  # at 112 it misses the fine texture of mucosa, and 224 adds nothing
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def is_backbone_file(teacher_name: str) -> bool:
    """Return whether `teacher_name` is meant as a backbone file, even one that does not exist."""
    return teacher_name.endswith(".safetensors") or Path(teacher_name).is_file()


class BackboneTeacher:
    """A frozen backbone, loaded from the backbone file `path`."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._backbone = load_backbone(path).to(device)
        self._projection = load_teacher_projection(path).to(device)[..., None, None]
        self.feature_count = len(self._projection)

    @torch.no_grad()
    def __call__(self, crops: Tensor) -> Tensor:
        """Return float16 (n_crops, feature_count + OUTPUT_CHANNELS, 3, 3) for uint8 `crops`.

        The channels are the backbone's prediction of its own teacher's features, then the square
        root of its last map. Both are averaged over four rotations, which reduces their noise.
        """
        images = prepare_backbone_input(crops.float(), DEFAULT_INPUT_SIZE)
        rotated_maps = [
            self._backbone(images.rot90(count, (2, 3))).rot90(-count, (2, 3)) for count in range(4)
        ]
        maps = torch.stack(rotated_maps).sqrt().mean(0)
        return torch.cat([functional.conv2d(maps, self._projection), maps], dim=1).half()


class Dinov2Teacher:
    """A frozen DINOv2 model, loaded from the Hugging Face name or the directory `name`."""

    def __init__(self, name: str, device: torch.device) -> None:
        try:
            from transformers import Dinov2Model
        except ImportError as error:
            raise ModelError(
                'A DINOv2 teacher needs an extra: pip install ".[pretrain]"'
            ) from error
        try:
            self._model: torch.nn.Module = Dinov2Model.from_pretrained(name)
        except OSError as error:
            raise ModelError(f"Cannot load the teacher {name}: {error}") from error
        self.feature_count: int = self._model.config.hidden_size
        self._model.to(device, torch.bfloat16 if device.type == "cuda" else torch.float32)
        mean, std = (255 * torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD])).tolist()
        self._preprocess = v2.Compose(
            [v2.Resize(_INPUT_SIZE, antialias=False), v2.Normalize(mean, std)]
        )

    @torch.no_grad()
    def __call__(self, crops: Tensor) -> Tensor:
        """Return the patch tokens of uint8 `crops`, pooled to (n_crops, feature_count, 3, 3).

        The class token is not used, because it carries less information about texture.
        """
        crops = crops.contiguous(memory_format=torch.channels_last).float()
        patches = self._model(self._preprocess(crops)).last_hidden_state[:, 1:]
        side = math.isqrt(patches.shape[1])
        return functional.adaptive_avg_pool2d(patches.mT.unflatten(2, (side, side)), _GRID_SIZE)
