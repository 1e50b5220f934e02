import shutil

import numpy as np
import pytest
from PIL import Image

from monai_bundle.core.results import RejectionReason
from monai_bundle.frames.loader import load_frame
from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import Bundle
from plugin.demo.drawing import draw_frame
from testkit import dicom, frame_sets, requirements
from testkit.processes import ANY_FRAME, invoke_command


@pytest.fixture(scope="module")
def data_directory():
    return requirements.require_data("zju-gastric").parent


@pytest.fixture(scope="module")
def white_light_scorer(data_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("white-light") / "bundle"
    return frame_sets.train_white_light_scorer(data_directory, output_directory, step=2)


def get_rejection_reason(scorer, pixels):
    return frame_sets.score_pixels(scorer, [pixels])[0].result.reason


def measure_assessed_fraction(scorer, frames):
    scored_frames = frame_sets.score_pixels(scorer, frames)
    return frame_sets.count_assessed(scorer, scored_frames) / len(scored_frames)


@pytest.mark.parametrize(
    ("category", "step", "minimum", "maximum"),
    [
        ("stomach", 3, 0.8, 1),
        ("colon", 3, 0, 0.15),
        ("narrow-band light", 1, 0, 0),
        ("dye", 4, 0, 0.1),
    ],
)
def test_atrophy_bundle_assesses_only_stomach_in_white_light(
    white_light_scorer, data_directory, category, step, minimum, maximum
):
    paths_by_set = frame_sets.list_real_frames(data_directory)[category]
    frames = (load_frame(path) for paths in paths_by_set.values() for path in paths[::step])
    assert minimum <= measure_assessed_fraction(white_light_scorer, frames) <= maximum


@pytest.mark.parametrize("name", frame_sets.DEGRADATIONS)
def test_atrophy_bundle_rejects_degraded_frames(white_light_scorer, data_directory, name):
    frames = frame_sets.iter_degraded_frames(data_directory, frame_sets.DEGRADATIONS[name], step=50)
    assert measure_assessed_fraction(white_light_scorer, frames) == 0


def test_atrophy_bundle_rejects_non_endoscopic_images(white_light_scorer, data_directory):
    frames = frame_sets.iter_non_endoscopic_frames(data_directory)
    assert measure_assessed_fraction(white_light_scorer, frames) == 0


def test_filter_rejects_wrong_colour_space(bundle):
    scorer = load_scorer(Bundle.open(bundle))
    assert (
        get_rejection_reason(scorer, dicom.get_frame_pixels()[..., ::-1])
        == RejectionReason.COLOUR_OUTLIER
    )


def test_filter_rejects_views_labelled_other(drawn, tmp_path):
    def draw_other_view(seed):
        y, x = np.ogrid[:512, :640]
        rings = 0.9 + 0.1 * np.sin(np.hypot(x - 300 - seed % 50, y - 250) / 9)
        return (draw_frame(seed, positive=False) * rings[..., None]).astype(np.uint8)

    data = shutil.copytree(drawn, tmp_path / "data")
    for seed in range(700, 712):
        (data / f"other/o{seed % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(draw_other_view(seed)).save(data / f"other/o{seed % 4}/{seed}.png")
    invoke_command("train", data, "--out", tmp_path / "bundle", "--no-evaluate", *ANY_FRAME)
    bundle = Bundle.open(tmp_path / "bundle")
    scorer = load_scorer(bundle)
    assert bundle.manifest.checks_site
    reasons = [get_rejection_reason(scorer, draw_other_view(seed)) for seed in range(800, 804)]
    assert reasons == [RejectionReason.OTHER_VIEW] * 4
    reasons = [
        get_rejection_reason(scorer, dicom.get_frame_pixels(seed, seed % 2 == 0))
        for seed in range(4)
    ]
    assert reasons == [None] * 4
