"""Scoring many files, for `antrum predict`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from monai_bundle.core.errors import DataError
from monai_bundle.core.private_files import create_private_file
from monai_bundle.core.results import FrameResult, StudyResult
from monai_bundle.core.threads import map_in_threads
from monai_bundle.frames.capture_order import read_capture_positions
from monai_bundle.frames.discovery import find_images
from monai_bundle.frames.loader import load_frame
from monai_bundle.inference.heat_maps import draw_heat_map
from monai_bundle.inference.procedure import resolve_sites

if TYPE_CHECKING:
    from monai_bundle.inference.scorer import Scorer


def expand_paths(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by the image files under it.

    Raises DataError for a path that does not exist, and for a directory without images.
    """
    files = []
    for path in paths:
        if not path.exists():
            raise DataError(f"{path} does not exist.")
        image_paths = find_images(path) if path.is_dir() else [path]
        if not image_paths:
            raise DataError(f"{path} contains no images or DICOM files.")
        files += image_paths
    return files


def predict_files(
    scorer: Scorer, paths: Sequence[Path], heat_map_directory: Path | None = None
) -> Iterator[tuple[Path, FrameResult]]:
    """Yield (path, result) for each scored frame judged alone, in the order of `paths`."""
    write_heat_map = _create_heat_map_writer(paths, heat_map_directory)

    def process_file(path: Path) -> list[FrameResult]:
        results = scorer.score_file(path)
        for result in results:
            write_heat_map((path, result))
        return results

    for path, results in zip(paths, map_in_threads(process_file, paths), strict=True):
        for result in results:
            yield path, result


def predict_studies(
    scorer: Scorer, paths: Sequence[Path], heat_map_directory: Path | None = None
) -> Iterator[tuple[str, StudyResult]]:
    """Yield (Study Instance UID or directory, result) for each study, as the service does."""
    write_heat_map = _create_heat_map_writer(paths, heat_map_directory)
    positions = read_capture_positions(paths)
    images = [(position.study, path) for path, position in positions.items() if position.is_capture]
    scored_files = map_in_threads(scorer.score_frames, [path for _, path in images])
    for study, files in groupby(zip(images, scored_files, strict=True), lambda file: file[0][0]):
        frames = [
            (path, digest, frame)
            for (_, path), scored_frames in files
            for digest, frame in scored_frames
        ]
        classifications = resolve_sites([frame.classification for *_, frame in frames])
        distinct: dict[object, tuple[Path, FrameResult]] = {}  # exact copies count once
        for (path, digest, frame), classification in zip(frames, classifications, strict=True):
            result = scorer.scope.apply(frame.result, classification)
            distinct.setdefault(digest or path, (path, result))
        if heat_map_directory:
            list(map_in_threads(write_heat_map, distinct.values()))
        results = [result for _, result in distinct.values()]
        yield study, scorer.decision_config.classify_study(results)


def _create_heat_map_writer(
    paths: Sequence[Path], directory: Path | None
) -> Callable[[tuple[Path, FrameResult]], None]:
    """`directory` mirrors the directories of `paths`, so that equal names do not collide."""
    common_root = os.path.commonpath([os.path.abspath(path.parent) for path in paths])

    def write_heat_map(frame: tuple[Path, FrameResult]) -> None:
        path, result = frame
        if directory and result.regions:
            name = f"{os.path.relpath(path, common_root)}.frame-{result.frame}.png"
            heat_map = draw_heat_map(load_frame(path, result.frame), result.regions)
            with create_private_file(directory / name) as file:
                Image.fromarray(heat_map).save(file, "PNG", compress_level=1)

    return write_heat_map
