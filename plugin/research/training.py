"""Training and evaluating, as `antrum train` and `antrum evaluate` do."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from monai_bundle.core.constants import ATROPHY_LABEL
from monai_bundle.core.errors import DataError
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.inference.evidence import TEST_NAME_PATTERN
from monai_bundle.inference.manifest import Bundle, Finding
from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.discovery import LabelledData, get_finding_label, read_labelled_data
from monai_bundle.training.data.labelled_image import normalise_text
from plugin.research.options import (
    Options,
    build_evaluation_config,
    build_sheet_config,
    build_training_config,
    check_option_names,
)
from plugin.research.results import StrPath

if TYPE_CHECKING:
    from monai_bundle.training.evaluation.validation import Evaluation

type MessageCallback = Callable[[str], object]


def train(
    data: StrPath,
    out: StrPath,
    *,
    evaluate: bool = True,
    report: StrPath | None = None,
    finding_name: str | None = None,
    finding_code: str | None = None,
    card_frames: bool = False,
    on_message: MessageCallback = print,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[Options],
) -> Evaluation:
    """Write a bundle trained on `data` to the new directory `out`, and return its cross-validation.

    `report` is a directory for the files that `evaluate` writes to its `out`. `on_message` gets
    each line of the account of how the label sheet was read.
    """
    check_option_names("train", options)
    config = build_training_config(options)
    evaluation_config = build_evaluation_config(options, report)
    named_finding = Finding.from_label(normalise_text(finding_name or "") or ATROPHY_LABEL)
    sheet_label = ATROPHY_LABEL if named_finding.is_atrophy else named_finding.label
    labelled_data = read_data(data, options, sheet_label, on_message)
    finding = Finding.from_label(
        get_finding_label(labelled_data.images), finding_name, finding_code
    )

    from monai_bundle.training.train import train_bundle

    return train_bundle(
        labelled_data.images,
        Path(out),
        config,
        finding,
        evaluate=evaluate,
        card_frames=card_frames,
        evaluation_config=replace(evaluation_config, exclusions=labelled_data.exclusions),
        progress=progress,
    )


def evaluate(
    data: StrPath,
    *,
    bundle: StrPath | None = None,
    out: StrPath | None = None,
    attach: str | None = None,
    on_message: MessageCallback = print,
    progress: ProgressCallback = ignore_progress,
    **options: Unpack[Options],
) -> Evaluation:
    """Test `bundle` on `data` or, without one, cross-validate training on it.

    `out` is a directory for predictions, metrics and plots. `attach` is a name under which the
    test is recorded in `bundle`, whether it passes or not.
    """
    check_option_names("evaluate", options)
    config = build_training_config(options)
    evaluation_config = build_evaluation_config(options, out)
    if bundle and config != TrainingConfig():
        raise DataError(
            "--profile, --epochs, --seed, --backbone, --sites, --light and --whole-frame are for "
            "training. A --bundle is evaluated as the service runs it."
        )
    tested_bundle = Bundle.open(Path(bundle)) if bundle else None
    if attach is not None:
        _check_attachment(tested_bundle, attach)
    label = tested_bundle.manifest.finding.label if tested_bundle else ATROPHY_LABEL
    labelled_data = read_data(data, options, label, on_message)
    images = labelled_data.images
    evaluation_config = replace(evaluation_config, exclusions=labelled_data.exclusions)

    from monai_bundle.training.packaging.external_test import attach_evaluation
    from monai_bundle.training.train import evaluate_bundle, evaluate_config

    if tested_bundle is None:
        return evaluate_config(images, config, progress, evaluation_config=evaluation_config)
    evaluation = evaluate_bundle(
        images, tested_bundle, progress, evaluation_config=evaluation_config
    )
    if attach and not attach_evaluation(tested_bundle, evaluation, attach):
        on_message("A test on the same frames and labels is already attached, so this one is not.")
    return evaluation


def read_data(
    data: StrPath, options: Options, finding_label: str, on_message: MessageCallback
) -> LabelledData:
    """Return the labelled images of `data`, and pass on the account of how they were read."""
    labelled_data = read_labelled_data(Path(data), build_sheet_config(options), finding_label)
    for line in labelled_data.report:
        on_message(line)
    return labelled_data


def _check_attachment(bundle: Bundle | None, name: str) -> None:
    if bundle is None:
        raise DataError("--attach records a test of a finished model, and so needs --bundle.")
    if not name.strip() or not re.fullmatch(TEST_NAME_PATTERN, name):
        raise DataError(f"The test's name {name!r} must have 1 to 64 characters and no backslash.")
    if not os.access(bundle.root, os.W_OK):
        raise DataError(f"This account may not write to {bundle.root}, so no test can be attached.")
