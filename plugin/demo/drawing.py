"""Synthetic frames. They test the integration, and are no evidence of clinical accuracy."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from monai_bundle.frames.pixels import Pixels

FINDING = "pale patches"

_WIDTH, _HEIGHT, _RADIUS = 640, 512, 290
# Synthetic frames vary so little that an unseen JPEG setting would be out of distribution.
_JPEG_OPTIONS: tuple[dict[str, Any], ...] = (
    {"quality": 90, "subsampling": "4:2:0"},
    {"quality": 95, "subsampling": "4:2:2"},
    {"quality": 100, "subsampling": "4:4:4"},
)


def draw_frame(seed: int, *, positive: bool) -> Pixels:
    """Return a synthetic RGB frame of shape (512, 640, 3).

    It shows pink mucosa, a dark lumen and specular highlights. A positive frame is pale, with fine
    vessels.
    """
    rng = np.random.default_rng([seed, positive])

    def generate_noise(cell_count: int) -> np.ndarray:
        noise = rng.normal(size=(cell_count, cell_count * 5 // 4)).astype(np.float32)
        return np.asarray(cv2.resize(noise, (_WIDTH, _HEIGHT), interpolation=cv2.INTER_CUBIC))

    colour = np.full((_HEIGHT, _WIDTH, 3), rng.normal((205, 112, 88), 3), np.float32)
    if positive:
        pallor = np.clip(0.9 + 0.8 * generate_noise(4), 0, 1)
        vessels = np.exp(-((generate_noise(24) / 0.12) ** 2)) * pallor
        colour += pallor[..., None] * (8, 26, 24) - vessels[..., None] * (22, 52, 42)

    y, x = np.ogrid[:_HEIGHT, :_WIDTH]
    lumen_distance = np.hypot(x - rng.uniform(220, 420), y - rng.uniform(140, 370))
    illumination = (1 - 0.92 * np.exp(-((lumen_distance / 48) ** 4))) * (
        0.72 + 0.3 * np.tanh(lumen_distance / 200)
    )
    illumination *= (
        1
        + 0.05 * np.sin(lumen_distance / 15 + generate_noise(4))
        + 0.04 * generate_noise(8)
        + 0.022 * generate_noise(160)
    )
    frame = np.clip(colour * illumination[..., None], 0, 255).astype(np.uint8)
    for highlight_centre in rng.integers((80, 60), (560, 450), (5, 2)).tolist():
        cv2.circle(frame, highlight_centre, 2, (255, 255, 255), -1, cv2.LINE_AA)
    frame[np.hypot(x - _WIDTH / 2, y - _HEIGHT / 2) > _RADIUS] = 0
    cv2.putText(
        frame, "DRAWN", (8, 24), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA
    )
    return frame


def draw_data_set(directory: Path, patients: int, frames: int, first_seed: int = 0) -> Path:
    """Write <label>/<patient>/<image> below `directory`, and return `directory`.

    Each label has `patients` patients, and each patient has `frames` JPEG files.
    """
    seed = first_seed
    for label in ("normal", FINDING):
        for patient_index in range(patients):
            patient_directory = directory / label / f"{label[0]}{patient_index}"
            patient_directory.mkdir(parents=True)
            for _ in range(frames):
                frame = draw_frame(seed := seed + 1, positive=label == FINDING)
                Image.fromarray(frame).save(
                    patient_directory / f"{seed}.jpg", **_JPEG_OPTIONS[seed % len(_JPEG_OPTIONS)]
                )
    return directory
