"""Muon (Jordan et al. 2024) for 1 x 1 convolutions, one group at a time.

torch's own takes only 2-D parameters and computes in bfloat16, which many processors emulate.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.03


class Muon(torch.optim.Optimizer):
    """Momentum SGD with orthogonalised updates, for the weights of `convolutions`."""

    def __init__(self, convolutions: Sequence[nn.Conv2d], lr: float = 0.001) -> None:
        # Weights of equal shape are stacked, to avoid a thousand small GPU kernels per step.
        weights_by_shape = defaultdict(list)
        for convolution in convolutions:
            weights_by_shape[convolution.weight.shape, convolution.groups].append(
                convolution.weight
            )
        param_groups = [
            {"params": weights, "groups": groups}
            for (_, groups), weights in weights_by_shape.items()
        ]
        super().__init__(param_groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for param_group in self.param_groups:
            weights, learning_rate = param_group["params"], param_group["lr"]
            gradient = torch.stack([weight.grad for weight in weights])
            velocity = param_group.setdefault("velocity", torch.zeros_like(gradient))
            velocity.lerp_(gradient, 1 - _MOMENTUM)
            blocks = gradient.lerp(velocity, _MOMENTUM).reshape(
                len(weights) * param_group["groups"], -1, weights[0].shape[1]
            )
            # Scaled to the size of an AdamW step, so that both take the same learning rate.
            updates = _orthogonalise_blocks(blocks) * 0.2 * max(blocks.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates.reshape(gradient.shape), strict=True):
                weight.mul_(1 - learning_rate * _WEIGHT_DECAY).sub_(update, alpha=learning_rate)


def _orthogonalise_blocks(blocks: Tensor) -> Tensor:
    """Return `blocks` with singular values near 1, by Newton-Schulz iteration."""
    blocks = blocks / (blocks.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = blocks @ blocks.mT
        blocks = 3.4445 * blocks + (-4.775 * gram + 2.0315 * gram @ gram) @ blocks
    return blocks
