"""Time and memory of `antrum train`, evaluation included, at the paper's size and at EGID's.

    python -m benchmarks.training DATA [IMAGES]

The images are rotated and zoomed frames of zju-gastric at 830x720, with arbitrary labels.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from plugin.cli.output import print_table


def write_augmented_images(
    data_directory: Path, directory: Path, image_count: int, patient_count: int
) -> Path:
    """Write <label>/<patient>/<image> below `directory`, and return `directory`."""
    rng = np.random.default_rng(0)
    paths = sorted((data_directory / "zju-gastric").glob("*/*.jpg"))
    for number in range(image_count):
        patient = number % patient_count
        affine_matrix = cv2.getRotationMatrix2D(
            (282, 242), rng.uniform(0, 360), rng.uniform(1.5, 1.9)
        )
        affine_matrix[:, 2] += rng.normal((133, 118), 25)
        source = cv2.imread(str(paths[number % len(paths)]))
        frame = cv2.warpAffine(
            source, affine_matrix, (830, 720), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
        )
        # An unsharp mask compensates for the blur of the zoom.
        frame = cv2.addWeighted(frame, 2, cv2.GaussianBlur(frame, (0, 0), 2), -1, 0)
        target = directory / ("normal" if patient % 5 < 2 else "arbitrary") / str(patient)
        target.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(target / f"{number}.jpg"), frame)
    return directory


def measure_training(
    data_directory: Path, image_count: int, patient_count: int
) -> tuple[int, int, str, str]:
    """Return the image count, the patient count, the seconds, and the peak RSS in GB."""
    with tempfile.TemporaryDirectory() as name:
        directory = write_augmented_images(
            data_directory, Path(name, "data"), image_count, patient_count
        )
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "plugin", "train", directory, "--out", Path(name, "bundle")]
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("Training failed.")
        return (
            image_count,
            patient_count,
            f"{time.perf_counter() - start:.0f}",
            f"{usage.ru_maxrss / 1e6:.2f}",
        )


if __name__ == "__main__":
    sizes = [(20, 20), (int(sys.argv[2]) if len(sys.argv) > 2 else 6000, 229)]
    rows = [measure_training(Path(sys.argv[1]), *size) for size in sizes]
    print_table(("images", "patients", "seconds", "peak GB"), rows)
