"""A timm or Hugging Face model in place of ShuffleNet, for comparing backbones."""

import torch
from torch import Tensor, nn

from monai_bundle.core.errors import DataError, ModelError
from monai_bundle.inference.network import FeatureExtractor

_TIMM_PREFIXES = ("timm/", "hf-hub:")


class ExternalExtractor(FeatureExtractor):
    """The pooled features of the pretrained model `name`, as maps with a side of 1.

    A name without a slash, or with a prefix in _TIMM_PREFIXES, is a timm model. Any other is a
    transformers model on Hugging Face or in a directory. No code that comes with a model is run.
    """

    def __init__(self, name: str) -> None:
        is_timm = "/" not in name or name.startswith(_TIMM_PREFIXES)
        try:
            backbone = (_TimmBackbone if is_timm else _TransformersBackbone)(name).eval()
            with torch.no_grad():
                features = backbone(torch.zeros(1, 3, backbone.input_size, backbone.input_size))
        except ImportError as error:
            raise ModelError(
                f'The backbone {name} needs an extra: pip install ".[backbones]"'
            ) from error
        except Exception as error:  # the libraries raise many types for an unsuitable name
            raise DataError(
                f"--backbone {name} is neither a file from `antrum pretrain` nor an image model "
                f"that {'timm' if is_timm else 'transformers'} can load: {error}"
            ) from error
        super().__init__(backbone.input_size, features.shape[1], map_size=1)
        self.name = name
        self.backbone = backbone
        self.mean = nn.Buffer(255 * torch.tensor(backbone.mean).view(3, 1, 1))
        self.std = nn.Buffer(255 * torch.tensor(backbone.std).view(3, 1, 1))

    def normalise_input(self, resized: Tensor) -> Tensor:
        return (resized - self.mean) / self.std

    def run_early_layers(self, backbone_input: Tensor) -> Tensor:
        features: Tensor = self.backbone(backbone_input)
        return features

    def run_late_layers(self, feature_maps: Tensor) -> Tensor:
        return feature_maps[:, :, None, None]


class _TimmBackbone(nn.Module):
    def __init__(self, name: str) -> None:
        import timm

        super().__init__()
        self.model = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0)
        config = timm.data.resolve_model_data_config(self.model)
        self.input_size: int = config["input_size"][-1]
        self.mean, self.std = config["mean"], config["std"]

    def forward(self, image: Tensor) -> Tensor:
        features: Tensor = self.model(image)
        return features


class _TransformersBackbone(nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoImageProcessor, AutoModel

        super().__init__()
        model = AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32)
        self.model = getattr(model, "vision_model", model)  # of a model of images and text
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        self.mean, self.std = processor.image_mean, processor.image_std
        size = processor.crop_size or processor.size
        self.input_size: int = size.get("height") or size.get("shortest_edge")

    def forward(self, image: Tensor) -> Tensor:
        """Return the mean of the last feature map's cells, or of the last layer's tokens."""
        output: Tensor = self.model(pixel_values=image).last_hidden_state
        return output.mean((2, 3) if output.ndim == 4 else 1)
