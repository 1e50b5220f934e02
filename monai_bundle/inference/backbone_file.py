"""The safetensors file that `antrum pretrain` writes and `antrum train` starts from."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from monai_bundle.core.errors import DataError
from monai_bundle.inference.shufflenet import WIDE_STEM_CHANNELS, ShuffleNet, round_weights

_FORMAT_METADATA = {"antrum_backbone": "1"}
_STEM_BIAS_KEY = "0.1.bias"
_TEACHER_PROJECTION_KEY = "to_teacher"


def save_backbone(backbone: ShuffleNet, teacher_projection: Tensor, path: Path) -> None:
    """Write the backbone's state and `teacher_projection` to `path`, with floats as float16."""
    tensors = backbone.state_dict() | {_TEACHER_PROJECTION_KEY: teacher_projection.detach()}
    stored_tensors = {
        key: (tensor.half() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for key, tensor in tensors.items()
    }
    path.write_bytes(save(stored_tensors, _FORMAT_METADATA))  # save_file would force mode 0600


def load_backbone(path: Path) -> ShuffleNet:
    """Return the backbone in evaluation mode. Raises DataError for any other kind of file."""
    format_error = DataError(f"{path} is not a backbone from this version's `antrum pretrain`.")
    try:
        with safe_open(path, "pt") as file:
            if file.metadata() != _FORMAT_METADATA:
                raise format_error
        tensors = load_file(path)
        del tensors[_TEACHER_PROJECTION_KEY]
        backbone = ShuffleNet(wide=tensors[_STEM_BIAS_KEY].numel() == WIDE_STEM_CHANNELS)
        backbone.load_state_dict(tensors)
    except (OSError, KeyError, RuntimeError, SafetensorError) as error:
        raise format_error from error
    round_weights(backbone)
    return backbone.eval()


def load_teacher_projection(path: Path) -> Tensor:
    """Return the matrix that predicts the teacher's features from the backbone's channels.

    Its shape is (n_teacher_features, OUTPUT_CHANNELS). `load_backbone` must have accepted `path`.
    """
    with safe_open(path, "pt") as file:
        projection: Tensor = file.get_tensor(_TEACHER_PROJECTION_KEY)
    return projection.float()
