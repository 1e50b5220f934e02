"""Real frames that the frame classifier was not trained on, and degraded ones, by category."""

import csv

import cv2
import numpy as np
import simplejpeg
from matplotlib.cbook import get_sample_data
from sklearn.datasets import load_sample_images

from monai_bundle.core.threads import map_in_threads
from monai_bundle.frames.loader import load_frame
from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import Bundle, Finding
from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.labelled_image import LabelledImage
from monai_bundle.training.train import train_bundle

_OESOPHAGUS_VIEWS = ("barretts", "esophagitis", "z-line")
_STOMACH_VIEWS = ("pylorus", "retroflex-stomach")
_DIAGONAL_KERNEL = np.eye(25, dtype=np.float32) / 25


def simulate_red_out(pixels):
    """The lens touches the mucosa: a featureless red glow, with sensor noise."""
    glow = cv2.blur(pixels, (151, 151)) * np.float32([1.1, 0.5, 0.45])
    noise = np.random.default_rng(0).normal(0, 4, pixels.shape[:2])[..., None]
    is_lit = cv2.blur(pixels, (9, 9))[..., :1] > 25
    return ((glow + noise) * is_lit).clip(0, 255).astype(np.uint8)


DEGRADATIONS = {
    "dark (x 0.3)": lambda pixels: (0.3 * pixels).astype(np.uint8),
    "blurred (sigma 3 px)": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 3),
    "smeared (21 px)": lambda pixels: cv2.blur(pixels, (21, 1)),
    "smeared diagonally": lambda pixels: cv2.filter2D(pixels, -1, _DIAGONAL_KERNEL),
    "red-out": simulate_red_out,
    "grey": lambda pixels: cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, 2),
    "red and blue swapped": lambda pixels: pixels[..., ::-1],
    "YCbCr read as RGB": lambda pixels: cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]],
}


def train_white_light_scorer(data_directory, output_directory, step=1):
    """Return a scorer trained on every `step`th odd exam of zju-gastric, with arbitrary labels."""
    exams = sorted((data_directory / "zju-gastric").glob("exam*"))[1 :: 2 * step]
    images = [
        LabelledImage.from_user_input(path, ("normal", "atrophic")[index % 2], exam.name)
        for index, exam in enumerate(exams)
        for path in sorted(exam.iterdir())
    ]
    finding = Finding.from_label("atrophic")
    train_bundle(images, output_directory, TrainingConfig(), finding, evaluate=False)
    return load_scorer(Bundle.open(output_directory))


def list_labelled_paths(data_directory, label_file, **allowed_values):
    """Return the paths of the rows whose value in each named column is one of those allowed."""
    with (data_directory / label_file).open(newline="") as file:
        return [
            (data_directory / label_file).parent / row["path"]
            for row in csv.DictReader(file)
            if all(row[column] in values for column, values in allowed_values.items())
        ]


def list_real_frames(data_directory):
    """Return paths by category, and then by data set."""

    def list_rows(label_file, **allowed_values):
        return list_labelled_paths(data_directory, label_file, **allowed_values)

    def list_views(*prefixes):
        return [path for path in views if path.parent.name.startswith(prefixes)]

    views = sorted(data_directory.glob("gi-views/*/*"))
    atlas_colon = sorted(data_directory.glob("endoatlas/colon-polyp/*"))
    return {
        "stomach": {
            "egid": list_rows("egid/labels.csv", light=["white"]),
            "endoatlas": sorted(set(data_directory.glob("endoatlas/*/*")) - set(atlas_colon)),
            "gastrohun": list_rows("gastrohun/labels.csv"),
            "gi-views": list_views(*_STOMACH_VIEWS),
            "lag": list_rows("lag/all.csv", light=["WLI"]),
            "whole-exams": list_rows("whole-exams/labels.csv", organ=["stomach"], light=["white"]),
        },
        "colon": {
            "endoatlas": atlas_colon,
            "gi-views": sorted(set(views) - set(list_views(*_OESOPHAGUS_VIEWS, *_STOMACH_VIEWS))),
        },
        "oesophagus or duodenum": {
            "gi-views": list_views(*_OESOPHAGUS_VIEWS),
            "whole-exams": list_rows(
                "whole-exams/labels.csv", organ=["oesophagus", "duodenum"], light=["white"]
            ),
        },
        "narrow-band light": {
            "egid": list_rows("egid/labels.csv", light=["enhanced"]),
            "whole-exams": list_rows("whole-exams/labels.csv", light=["enhanced"]),
        },
        "dye": {"chgastro": list_rows("chgastro/labels.csv")},
        "linked colour": {"lag": list_rows("lag/all.csv", light=["LCI"])},
    }


def iter_degraded_frames(data_directory, degrade, step):
    """Yield every `step`th frame of zju-gastric after `degrade` and JPEG compression."""
    for path in sorted(data_directory.glob("zju-gastric/exam*/*"))[::step]:
        pixels = np.ascontiguousarray(degrade(load_frame(path)))
        yield simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(pixels, 90))


def iter_non_endoscopic_frames(data_directory):
    """Yield photographs, test patterns, noise and pages of text."""
    yield from load_sample_images().images
    with get_sample_data("grace_hopper.jpg") as file:
        yield simplejpeg.decode_jpeg(file.read())
    for name in (
        "cs3d_TestPattern_RGB",
        "pdd_HTJ2K_08_RGB",
        "pyd_examples_ybr_color",
        "pyd_GDCMJ2K_TextGBR",
    ):
        yield load_frame(data_directory / f"dicom/{name}.dcm")
    rng = np.random.default_rng(0)
    for colour in ((128, 128, 128), (200, 115, 90)):
        yield rng.normal(colour, 20, (512, 512, 3)).clip(0, 255).astype(np.uint8)
    for background in ((255, 255, 255), (215, 130, 105)):
        page = np.full((900, 700, 3), background, np.uint8)
        for y in range(60, 860, 32):
            cv2.putText(page, "Gastroscopy report: findings", (40, y), 0, 0.9, (20, 20, 20), 2)
        yield page


def score_pixels(scorer, frames):
    """Return the ScoredFrame of each RGB array in `frames`."""

    def score_frame(pixels):
        return scorer.score_image(pixels).scores[0]

    return list(map_in_threads(score_frame, frames))


def count_assessed(scorer, scored_frames):
    """Return how many frames have a probability when each is judged alone."""
    return sum(scorer.scope.apply(*frame).probability is not None for frame in scored_frames)
