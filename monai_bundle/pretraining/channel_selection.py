"""Which channel of the wide backbone each channel of the narrow one corresponds to.

A channel stays in its convolution group where possible, because it is connected to no other group.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from monai_bundle.pretraining.least_squares import select_inputs, to_samples

NO_CHANNEL = -1  # the index of a narrow channel that has no counterpart


def pad_stem_channels(wide_count: int, narrow_count: int, group_count: int) -> Tensor:
    """Return indices (narrow_count,) of every wide channel, with NO_CHANNEL ending each group."""
    indices = torch.full((group_count, narrow_count // group_count), NO_CHANNEL)
    indices[:, : wide_count // group_count] = torch.arange(wide_count).view(group_count, -1)
    return indices.flatten()


def select_stream_channels(
    unit_outputs: Sequence[Tensor],
    input_indices: Tensor,
    branch_count: int,
    narrow_count: int,
    group_count: int,
) -> Tensor:
    """Return indices (narrow_count,) into the residual stream of one stage of the wide backbone.

    `unit_outputs` are that stream after each unit. The stage's strided unit concatenates its
    `branch_count` channels with its pooled input, so `input_indices` determine the last indices.
    The others are those that best reconstruct their group.
    """
    wide_count = unit_outputs[0].shape[1]
    is_inherited = input_indices != NO_CHANNEL
    indices = torch.full((narrow_count,), NO_CHANNEL)
    indices[-len(input_indices) :][is_inherited] = input_indices[is_inherited] + branch_count
    channels = torch.arange(wide_count)
    if narrow_count == wide_count:
        # The branch is wider here, and also predicts the channels that earlier stages dropped.
        indices[indices == NO_CHANNEL] = channels[~torch.isin(channels, indices)]
        return indices
    for group, candidates in zip(
        indices.chunk(group_count), channels.chunk(group_count), strict=True
    ):
        is_free = group == NO_CHANNEL
        if is_free.any():
            is_fixed = torch.isin(candidates, group)
            samples = torch.cat([to_samples(output[:, candidates]) for output in unit_outputs])
            counts = [int(is_free.sum()), int(is_fixed.sum())]
            is_kept = select_inputs(samples, samples, is_fixed.long(), counts)
            group[is_free] = candidates[is_kept & ~is_fixed]  # `group` is a view of `indices`
    return indices


def select_bottleneck_channels(
    bottleneck: Tensor, branch: Tensor, narrow_count: int, group_count: int
) -> Tensor:
    """Return indices (narrow_count,) of the channels of `bottleneck` that best predict `branch`.

    `bottleneck` is the output of a wide unit's depthwise convolution, after the channel shuffle.
    Its channel i comes from group i % group_count of the first convolution. So every group of the
    last convolution keeps equally many channels of each remainder, and interleaves them.
    """
    counts = [narrow_count // group_count**2] * group_count
    indices = []
    for candidates, targets in zip(
        torch.arange(bottleneck.shape[1]).chunk(group_count),
        branch.chunk(group_count, dim=1),
        strict=True,
    ):
        inputs = to_samples(bottleneck[:, candidates])
        is_kept = select_inputs(inputs, to_samples(targets), candidates % group_count, counts)
        kept = candidates[is_kept]
        by_source = [kept[kept % group_count == source] for source in range(group_count)]
        indices.append(torch.stack(by_source, dim=1).flatten())
    return torch.cat(indices)
