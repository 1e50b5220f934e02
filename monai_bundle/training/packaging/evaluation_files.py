"""Writing an evaluation's predictions, metrics and plots. They are private: they name patients."""

import os
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from monai_bundle.core.csv_files import save_csv
from monai_bundle.core.errors import DataError
from monai_bundle.core.private_files import create_private_file
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.labelled_image import format_truncated_list
from monai_bundle.training.evaluation.case_tables import (
    EXAM_TABLE_NAME,
    IMAGE_TABLE_NAME,
    Row,
    list_image_rows,
)
from monai_bundle.training.evaluation.levels import LevelPredictions
from monai_bundle.training.evaluation.validation import Evaluation
from monai_bundle.training.packaging.figures import draw_figures
from monai_bundle.training.packaging.flow_diagram import draw_flow_diagram

_JSON_NAME = "metrics.json"
_METRIC_TABLE_NAME = "metrics.csv"
_PLOT_FORMATS = ("svg", "pdf")
_FILE_NAMES = (
    EXAM_TABLE_NAME,
    IMAGE_TABLE_NAME,
    _JSON_NAME,
    _METRIC_TABLE_NAME,
    *(
        f"{stem}.{suffix}"
        for stem in ("roc", "calibration", "confusion", "flow")
        for suffix in _PLOT_FORMATS
    ),
)


def check_output_directory(directory: Path) -> None:
    """Raise DataError unless the files can be written to `directory` without replacing any."""
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise DataError(f"Cannot write to {directory}: {existing} is not a writable directory.")
    if names := [name for name in _FILE_NAMES if os.path.lexists(directory / name)]:
        raise DataError(
            f"{directory} already holds {format_truncated_list(names)}. Choose another directory, "
            "or remove them first."
        )


def write_evaluation_files(
    directory: Path,
    evaluation: Evaluation,
    dataset: FeatureDataset,
    repeats: Sequence[LevelPredictions],
    exam_rows: list[Row],
) -> None:
    """Write the files to `directory`. If `repeats` is empty, there is only the JSON file."""
    check_output_directory(directory)
    with create_private_file(directory / _JSON_NAME) as file:
        file.write(f"{evaluation.model_dump_json(indent=2)}\n".encode())
    if not repeats or evaluation.flow is None:
        return
    tables = {
        EXAM_TABLE_NAME: exam_rows,
        IMAGE_TABLE_NAME: list_image_rows(dataset, repeats),
        _METRIC_TABLE_NAME: evaluation.to_table(),
    }
    for name, rows in tables.items():
        if rows:
            save_csv(directory / name, list(rows[0]), (row.values() for row in rows))
    figures = draw_figures(evaluation, repeats)
    figures["flow"] = draw_flow_diagram(evaluation.flow, len(repeats))
    # Journals ask for editable text, and reject the Type 3 fonts that are the default.
    with matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
        for stem, figure in figures.items():
            for suffix in _PLOT_FORMATS:
                with create_private_file(directory / f"{stem}.{suffix}") as file:
                    figure.savefig(file, format=suffix)
