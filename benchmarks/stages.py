"""The time per image of each scoring stage in a worker, on one core, with `--whole-frame`.

python -m benchmarks.stages DATA
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
from threadpoolctl import threadpool_limits

from benchmarks.environment import measure_seconds, open_environment
from monai_bundle.frames import dicom, dicom_file, preprocessing
from monai_bundle.inference.frame_classifier import FrameClassifier
from monai_bundle.inference.frame_encoder import FrameEncoder
from monai_bundle.inference.graphs import OnnxFeatureExtractor, OnnxHead
from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import Bundle
from monai_bundle.inference.out_of_distribution import FrameDescriptor, OutOfDistributionFilter
from plugin.cli.output import print_table

STAGES = {
    "reading the header": [(dicom_file, "_read_header")],
    "decoding JPEG": [(dicom, "decode_frame")],
    "finding and scaling the view": [
        (preprocessing, n) for n in ("remove_combing", "find_field_of_view")
    ],
    "masks, regions and focus": [
        (preprocessing, n) for n in ("ArtifactMasks", "place_regions", "measure_focus")
    ],
    "contrast, network and head": [(OnnxFeatureExtractor, "__call__"), (OnnxHead, "__call__")],
    "site and light": [(FrameClassifier, "classify_frame")],
    "whole-frame features": [(FrameEncoder, "encode_tiles")],
    "gate": [
        (OutOfDistributionFilter, "find_rejection_reason"),
        (FrameDescriptor, "from_features"),
    ],
}

seconds_by_stage: dict[str, float] = defaultdict(float)


def wrap_with_timer(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a wrapper of `function` that adds its run time to `seconds_by_stage[stage]`."""

    def call_timed(*arguments: Any, **options: Any) -> Any:
        results = []
        seconds_by_stage[stage] += measure_seconds(
            lambda: results.append(function(*arguments, **options))
        )
        return results[0]

    return call_timed


if __name__ == "__main__":
    with open_environment(Path(sys.argv[1])) as environment, threadpool_limits(1):
        cv2.setNumThreads(1)
        scorer = load_scorer(Bundle.open(environment.train_bundle("--whole-frame")))
        files = environment.save_images(environment.build_studies(4))
        scorer.score_file(files[0])  # the first call loads the graphs
        for stage, targets in STAGES.items():
            for owner, name in targets:
                setattr(owner, name, wrap_with_timer(stage, getattr(owner, name)))
        total_seconds = sum(measure_seconds(scorer.score_file, file) for file in files)
    rows = [
        *seconds_by_stage.items(),
        ("the rest", total_seconds - sum(seconds_by_stage.values())),
        ("all", total_seconds),
    ]
    print_table(
        ("stage", "ms an image"),
        ((stage, f"{1000 * seconds / len(files):.1f}") for stage, seconds in rows),
    )
