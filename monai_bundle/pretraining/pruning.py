"""Pruning a wide backbone to the narrow architecture, one unit at a time.

Each 1 x 1 convolution is refitted from the narrow network's activations to the wide network's, so
it also corrects the errors of the units before it.
"""

from itertools import groupby
from typing import cast

import torch
from torch import Tensor, nn

from monai_bundle.core.constants import DEFAULT_INPUT_SIZE
from monai_bundle.inference.network import prepare_backbone_input
from monai_bundle.inference.shufflenet import ShuffleNet
from monai_bundle.pretraining.channel_selection import (
    NO_CHANNEL,
    pad_stem_channels,
    select_bottleneck_channels,
    select_stream_channels,
)
from monai_bundle.pretraining.least_squares import fit_ridge, to_samples

_FIRST_UNIT_INDEX = 3  # after the stem, its ReLU and its pooling
_BATCH_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


@torch.no_grad()
def prune_backbone(
    wide: ShuffleNet, teacher_projection: Tensor, crops: Tensor
) -> tuple[ShuffleNet, Tensor]:
    """Return a narrow backbone and its teacher projection, which approximate those of `wide`.

    `crops` is uint8 (n_crops, 3, side, side). Everything is on the CPU and in evaluation mode.
    """
    narrow = ShuffleNet(wide=False).eval()
    wide_units, narrow_units = (list(network)[_FIRST_UNIT_INDEX:] for network in (wide, narrow))
    # streams[i] is the input of wide unit i, and streams[i + 1] is its output.
    streams = _record_streams(wide, prepare_backbone_input(crops.float(), DEFAULT_INPUT_SIZE))
    group_count = _get_convolution(wide_units[0], "mix_in").groups

    # The narrow stem has more channels than the wide one. The additional ones are zero.
    stem_count = _get_convolution(narrow, "0").out_channels
    indices = pad_stem_channels(streams[0].shape[1], stem_count, group_count)
    _copy_block(wide[0], narrow[0], indices)
    narrow_stream = _gather_channels(streams[0], indices, dim=1)

    for _, members in groupby(range(len(wide_units)), lambda index: streams[index + 1].shape[1]):
        stage = list(members)
        stream_indices = select_stream_channels(
            [streams[index + 1] for index in stage],
            indices,
            branch_count=_get_convolution(wide_units[stage[0]], "mix_out").out_channels,
            narrow_count=_get_convolution(narrow_units[stage[-1]], "mix_out").out_channels,
            group_count=group_count,
        )
        for index in stage:
            _prune_unit(
                wide_units[index],
                narrow_units[index],
                wide_input=streams[index],
                wide_output=streams[index + 1],
                narrow_input=narrow_stream,
                input_indices=indices,
                output_indices=stream_indices,
            )
            narrow_stream, indices = narrow_units[index](narrow_stream), stream_indices

    inputs = to_samples(narrow_stream.sqrt())
    targets = to_samples(streams[-1].sqrt()) @ teacher_projection.double().T
    return narrow, _refit_weights(teacher_projection[:, indices].double(), inputs, targets).float()


def _record_streams(backbone: ShuffleNet, backbone_input: Tensor) -> list[Tensor]:
    """Return the input of the first unit, followed by the output of every unit."""
    streams: list[Tensor] = []
    hooks = [
        layer.register_forward_hook(lambda _module, _inputs, output: streams.append(output))
        for layer in list(backbone)[_FIRST_UNIT_INDEX - 1 :]
    ]
    backbone(backbone_input)
    for hook in hooks:
        hook.remove()
    return streams


def _prune_unit(
    wide: nn.Module,
    narrow: nn.Module,
    *,
    wide_input: Tensor,
    wide_output: Tensor,
    narrow_input: Tensor,
    input_indices: Tensor,
    output_indices: Tensor,
) -> None:
    """Set the weights of the unit `narrow`. The indices map its input and output to `wide`'s."""
    wide_in, wide_depthwise, wide_out = _get_blocks(wide)
    narrow_in, narrow_depthwise, narrow_out = _get_blocks(narrow)
    convolution = _get_convolution(narrow, "mix_out")
    group_count = convolution.groups

    mixed = wide_in(wide_input)
    bottleneck = wide_depthwise(torch.channel_shuffle(mixed.relu(), group_count))
    branch = wide_out(bottleneck)
    kept = select_bottleneck_channels(bottleneck, branch, convolution.in_channels, group_count)

    # The same channels, as both networks number and order them before the shuffle.
    unshuffled = kept % group_count * (mixed.shape[1] // group_count) + kept // group_count
    unshuffled = unshuffled.view(-1, group_count).T.flatten()
    _copy_block(wide_in, narrow_in, unshuffled, input_indices)
    _refit_block(narrow_in, narrow_input, mixed[:, unshuffled])
    _copy_block(wide_depthwise, narrow_depthwise, kept)

    branch_count = branch.shape[1]
    branch_indices = output_indices[: convolution.out_channels]
    if branch_count < wide_output.shape[1]:  # a strided unit
        targets = torch.cat([branch, wide_output[:, branch_count:]], dim=1)[:, branch_indices]
    else:
        targets = (branch + wide_input)[:, branch_indices] - narrow_input
    source_indices = branch_indices.where(branch_indices < branch_count, NO_CHANNEL)
    _copy_block(wide_out, narrow_out, source_indices, kept)
    shuffled = torch.channel_shuffle(narrow_in(narrow_input).relu(), group_count)
    _refit_block(narrow_out, narrow_depthwise(shuffled), targets)


def _copy_block(
    wide: nn.Module, narrow: nn.Module, output_indices: Tensor, input_indices: Tensor | None = None
) -> None:
    """Copy the given channels of a convolution and its batch norm.

    `input_indices` is for 1 x 1 convolutions. Weights that would cross groups are dropped.
    """
    (source, source_norm), (target, target_norm) = _split_block(wide), _split_block(narrow)
    if input_indices is None:
        target.weight.copy_(_gather_channels(source.weight, output_indices))
    else:
        matrix = torch.block_diag(*source.weight.flatten(1).chunk(source.groups))
        matrix = _gather_channels(_gather_channels(matrix, output_indices), input_indices, dim=1)
        blocks = [
            rows.chunk(target.groups, dim=1)[group]
            for group, rows in enumerate(matrix.chunk(target.groups))
        ]
        target.weight.copy_(torch.cat(blocks)[..., None, None])
    for name in _BATCH_NORM_TENSORS:
        getattr(target_norm, name).copy_(
            _gather_channels(getattr(source_norm, name), output_indices)
        )


def _refit_block(block: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    """Fit a grouped 1 x 1 convolution and its batch norm to map `inputs` to `targets`."""
    convolution, norm = _split_block(block)
    running_mean, running_variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
    weight = convolution.weight.flatten(1)
    folded = (weight * (norm.weight / (running_variance + norm.eps).sqrt())[:, None]).double()
    # The optimiser's step size is absolute, so the rows keep their typical norm from training.
    row_norm = weight.norm(dim=1).mean()
    for channels, group_inputs in zip(
        torch.arange(len(weight)).chunk(convolution.groups),
        inputs.chunk(convolution.groups, dim=1),
        strict=True,
    ):
        samples, expected = to_samples(group_inputs), to_samples(targets[:, channels])
        fitted = _refit_weights(folded[channels], samples, expected)
        gain = (fitted.norm(dim=1) / row_norm).clamp(min=1e-8)
        rows = fitted / gain[:, None]
        variance, mean = torch.var_mean(samples @ rows.T, dim=0)
        convolution.weight[channels] = rows.float()[..., None, None]
        running_mean[channels], running_variance[channels] = mean.float(), variance.float()
        norm.weight[channels] = (gain * (variance + norm.eps).sqrt()).float()
        norm.bias[channels] = expected.mean(0).float()


def _refit_weights(weights: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the ridge solution that shrinks towards `weights` (n_targets, n_inputs).

    An input that is inactive on the sampled crops therefore keeps its weights.
    """
    return weights + fit_ridge(inputs, targets - inputs @ weights.T)


def _gather_channels(tensor: Tensor, indices: Tensor, dim: int = 0) -> Tensor:
    """Return `tensor` at `indices` along `dim`, with zeros for NO_CHANNEL."""
    gathered = tensor.index_select(dim, indices.clamp(min=0))
    return gathered.index_fill_(dim, (indices == NO_CHANNEL).nonzero().flatten(), 0)


def _get_blocks(unit: nn.Module) -> list[nn.Module]:
    return [unit.get_submodule(name) for name in ("mix_in", "depthwise", "mix_out")]


def _get_convolution(module: nn.Module, block_name: str) -> nn.Conv2d:
    return _split_block(module.get_submodule(block_name))[0]


def _split_block(block: nn.Module) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    return cast("tuple[nn.Conv2d, nn.BatchNorm2d]", tuple(block.children()))
