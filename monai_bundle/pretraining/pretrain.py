"""Pretraining the backbone on unlabelled frames, to predict a teacher's features."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from monai_bundle.core.errors import DataError, UnreadableImageError
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.frames.field_of_view import FIELD_OF_VIEW_SIZE, find_field_of_view
from monai_bundle.frames.image_operations import resize_image
from monai_bundle.frames.loader import load_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.backbone_file import load_backbone, load_teacher_projection
from monai_bundle.inference.shufflenet import ShuffleNet, select_device
from monai_bundle.pretraining.crops import sample_crops
from monai_bundle.pretraining.pruning import prune_backbone
from monai_bundle.pretraining.replay_buffer import ReplayBuffer
from monai_bundle.pretraining.student import Student
from monai_bundle.pretraining.teacher import BackboneTeacher, Dinov2Teacher, is_backbone_file

MAX_FRAMES = 4000  # 3 GB on the training device

_REPLAY_CAPACITY = 40_000  # crops with their targets: 2.5 GB
_PRUNING_CROP_COUNT = 1024  # 9,216 samples in the last stage, for 136 inputs per group
_PEAK_LEARNING_RATE = 0.005
_WARM_UP_FRACTION = 0.04  # of the steps
_MIN_WARM_UP_STEPS = 100  # with initial weights, which large first updates would degrade
_BATCH_NORM_FREEZE_FRACTION = 0.5  # of the steps; with initial weights, frozen from the start


def sample_frames(paths: Sequence[Path], report_skipped: Callable[[str], None]) -> Iterator[Pixels]:
    """Yield the first frame of at most MAX_FRAMES evenly spaced files.

    `report_skipped` is called with a message for each unreadable file.
    """
    for path in paths[:: math.ceil(len(paths) / MAX_FRAMES)]:
        try:
            yield load_frame(path)
        except UnreadableImageError as error:
            report_skipped(f"Skipped {path}: {error}")


def pretrain_backbone(
    frames: Iterable[Pixels],
    output_path: Path,
    *,
    teacher_name: str,
    steps: int,
    batch_size: int,
    reuse: int,
    start: Path | None = None,
    prune: Path | None = None,
    wide: bool = False,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
) -> float:
    """Write a backbone file to `output_path`, and return the final loss (2 is chance level).

    `teacher_name` is a DINOv2 model or a backbone file. The initial weights are those of the
    backbone file `start`, those of the wide backbone file `prune` after pruning, or random. The
    teacher costs several times as much as the student, so it runs once per `reuse` steps.
    """
    has_backbone_teacher = is_backbone_file(teacher_name)
    initial_path = start or prune
    if prune and start:
        raise DataError("--prune and --start both give the initial weights. Use only one.")
    if prune and wide:
        raise DataError("--prune produces a narrow backbone, so it cannot be combined with --wide.")
    if has_backbone_teacher and not initial_path:
        raise DataError(
            f"--teacher {teacher_name} is a backbone file, so it needs --prune or --start: "
            "the student's stem and batch norm statistics are not trained."
        )
    torch.manual_seed(seed)
    backbone = load_backbone(initial_path) if initial_path else ShuffleNet(wide=wide)
    if wide and not backbone.wide:
        raise DataError(f"{start} is a narrow backbone, so it cannot be combined with --wide.")
    if prune and not backbone.wide:
        raise DataError(f"--prune needs a wide backbone, but {prune} is narrow. Use --start.")
    teacher_projection = load_teacher_projection(initial_path) if initial_path else None

    device = select_device()
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    teacher = (
        BackboneTeacher(Path(teacher_name), device)
        if has_backbone_teacher
        else Dinov2Teacher(teacher_name, device)
    )
    images = _stack_fields_of_view(frames).to(device)
    if prune and teacher_projection is not None:
        batch_indices = range(math.ceil(_PRUNING_CROP_COUNT / batch_size))
        batches = [
            sample_crops(images, batch_size).cpu()
            for _ in progress(batch_indices, "Sampling crops for pruning")
        ]
        backbone, teacher_projection = prune_backbone(
            backbone, teacher_projection, torch.cat(batches)
        )
    student = Student(
        backbone,
        teacher_projection,
        teacher.feature_count,
        device,
        learns_maps=has_backbone_teacher,
    )
    if has_backbone_teacher:
        student.freeze_stem()
    replay_buffer = ReplayBuffer(_REPLAY_CAPACITY)
    warm_up_steps = max(_WARM_UP_FRACTION * steps, _MIN_WARM_UP_STEPS if initial_path else 0)
    for step in progress(range(steps), "Distilling"):
        if initial_path or step >= _BATCH_NORM_FREEZE_FRACTION * steps:
            student.freeze_batch_norm()
        if step % reuse == 0:
            new_crops = sample_crops(images, batch_size)
            replay_buffer.add_batch(new_crops, teacher(new_crops))
        schedule = min((step + 1) / warm_up_steps, 1 - step / steps)
        crops, targets = replay_buffer.sample_batch(batch_size)
        student.train_step(crops, targets, _PEAK_LEARNING_RATE * schedule)
    student.save_weights(output_path)
    return float(student.running_loss)


def _stack_fields_of_view(frames: Iterable[Pixels]) -> Tensor:
    """Return uint8 images of shape (n_images, 3, FIELD_OF_VIEW_SIZE, FIELD_OF_VIEW_SIZE)."""
    images = [
        resize_image(field_of_view.pixels, (FIELD_OF_VIEW_SIZE, FIELD_OF_VIEW_SIZE))
        for frame in frames
        if (field_of_view := find_field_of_view(frame))
    ]
    if not images:
        raise DataError("None of the files contains an endoscopy frame.")
    return torch.stack([torch.from_numpy(image).permute(2, 0, 1) for image in images])
