"""The parts of inference.json that only MONAI's engine uses: its input list and its output."""

import json
from pathlib import Path
from typing import Any

from monai_bundle.core.private_files import create_private_file
from monai_bundle.frames.discovery import find_images
from monai_bundle.inference.predict import expand_paths


def list_samples(dataset_dir: str) -> list[dict[str, str]]:
    """Return a dictionary for each image under `dataset_dir`, or for that file.

    A missing directory gives none, because MONAI builds the dataset just to check properties.
    """
    path = Path(str(dataset_dir))
    paths = find_images(path) if path.is_dir() else filter(Path.is_file, [path])
    return [{"image": str(each)} for each in paths]


def check_dataset(data: list[Any], dataset_dir: str) -> None:
    """Raise DataError that names the cause if `data` is empty. MONAI's engine would only warn."""
    if not data:
        expand_paths([Path(str(dataset_dir))])


class PredictionWriter:
    """An Ignite handler that writes predictions.jsonl, in the format of `antrum predict --json`."""

    def __init__(self, output_dir: str) -> None:
        self._path = Path(str(output_dir)) / "predictions.jsonl"

    def attach(self, engine: Any) -> None:
        from ignite.engine import Events

        engine.add_event_handler(Events.STARTED, self._create_file)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._append_frames)

    def _create_file(self) -> None:
        create_private_file(self._path).close()

    def _append_frames(self, engine: Any) -> None:
        with self._path.open("a") as file:
            file.writelines(f"{json.dumps(frame)}\n" for frame in engine.state.output["frames"])
