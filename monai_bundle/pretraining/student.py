"""The backbone during distillation, with its projections, loss and optimisers."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from monai_bundle.core.constants import DEFAULT_INPUT_SIZE
from monai_bundle.inference.backbone_file import save_backbone
from monai_bundle.inference.network import prepare_backbone_input
from monai_bundle.inference.shufflenet import OUTPUT_CHANNELS, ShuffleNet
from monai_bundle.pretraining.muon import Muon

_CHANCE_LOSS = 2.0
_MAP_LOSS_WEIGHT = 0.1
_SQRT_EPSILON = 0.01  # the gradient of the square root at zero is infinite


class Student:
    """Trains `backbone` to predict the teacher's features, for each cell and pooled over cells.

    Both projections are linear in the head's input, which is the square root of the last map.
    With `learns_maps`, the targets end with a teacher backbone's map, which a third projection
    predicts: the two backbones need not order their channels alike.
    """

    def __init__(
        self,
        backbone: ShuffleNet,
        teacher_projection: Tensor | None,
        teacher_feature_count: int,
        device: torch.device,
        *,
        learns_maps: bool = False,
    ) -> None:
        self._backbone = backbone
        self._pooled_projection = nn.Linear(OUTPUT_CHANNELS, teacher_feature_count, bias=False)
        self._cell_projection = nn.Linear(OUTPUT_CHANNELS, teacher_feature_count, bias=False)
        if teacher_projection is not None and len(teacher_projection) == teacher_feature_count:
            for projection in (self._pooled_projection, self._cell_projection):
                projection.load_state_dict({"weight": teacher_projection})
        modules = nn.ModuleList([backbone, self._pooled_projection, self._cell_projection])
        self._map_projection: nn.Linear | None = None
        if learns_maps:
            self._map_projection = nn.Linear(OUTPUT_CHANNELS, OUTPUT_CHANNELS, bias=False)
            # A random projection would send noise into the backbone's gradients.
            nn.init.zeros_(self._map_projection.weight)
            modules.append(self._map_projection)
        modules.to(device).to(memory_format=torch.channels_last).train()
        self.running_loss = torch.tensor(_CHANCE_LOSS, device=device)

        pointwise_convolutions = [
            module
            for module in backbone.modules()
            if isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1)
        ]
        muon_parameters = {convolution.weight for convolution in pointwise_convolutions}
        other_parameters = [
            parameter for parameter in modules.parameters() if parameter not in muon_parameters
        ]
        self._optimisers = (
            Muon(pointwise_convolutions),
            torch.optim.AdamW(other_parameters, betas=(0.9, 0.99)),
        )
        self._compiled_loss = torch.compile(
            self._compute_loss, mode="reduce-overhead", disable=device.type != "cuda"
        )

    def freeze_batch_norm(self) -> None:
        """Train with the running statistics from now on, as at inference.

        Batch statistics damp exploding activations, so the loss would not penalise them. They
        would then occur on 1 to 2% of regions at inference.
        """
        self._backbone.eval()

    def freeze_stem(self) -> None:
        """Exclude the first convolution and its batch norm from training."""
        self._backbone[0].requires_grad_(False)

    def train_step(self, crops: Tensor, targets: Tensor, learning_rate: float) -> None:
        """Update the weights and `running_loss` on uint8 `crops` and the teacher's `targets`."""
        feature_loss, map_loss = self._compiled_loss(crops, targets)
        (feature_loss + _MAP_LOSS_WEIGHT * map_loss).backward()
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = learning_rate
            optimiser.step()
            optimiser.zero_grad()
        self.running_loss.lerp_(feature_loss.detach(), 0.02)

    def save_weights(self, path: Path) -> None:
        """Write a backbone file, with the pooled projection as its teacher projection."""
        save_backbone(self._backbone, self._pooled_projection.weight, path)

    def _compute_loss(self, crops: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the losses of the teacher's features and of its map."""
        crops = prepare_backbone_input(crops.float(), DEFAULT_INPUT_SIZE)
        with torch.autocast("cuda", torch.bfloat16, enabled=crops.is_cuda):
            feature_maps = self._backbone(crops.contiguous(memory_format=torch.channels_last))
        features = (_flatten_cells(feature_maps) + _SQRT_EPSILON).sqrt()
        features, targets = features - features.mean((0, 1)), _flatten_cells(targets)
        map_loss = features.new_zeros(())
        if self._map_projection is not None:
            targets, maps = targets[..., :-OUTPUT_CHANNELS], targets[..., -OUTPUT_CHANNELS:]
            # One scale for all channels, because standardising would amplify the inactive ones.
            maps = maps - maps.mean((0, 1))
            map_loss = functional.mse_loss(self._map_projection(features), maps / maps.std())
        cell_loss = _compute_error(
            self._cell_projection(features.flatten(0, 1)), targets.flatten(0, 1)
        )
        pooled_loss = _compute_error(self._pooled_projection(features.mean(1)), targets.mean(1))
        return cell_loss + pooled_loss, map_loss


def _flatten_cells(feature_maps: Tensor) -> Tensor:
    """Return float32 of shape (n_crops, n_cells, n_channels)."""
    return feature_maps.float().flatten(2).mT


def _compute_error(prediction: Tensor, target: Tensor) -> Tensor:
    # The target is standardised, or the teacher's few high-variance channels would dominate.
    return functional.mse_loss(prediction, functional.batch_norm(target, None, None, training=True))
