"""Drawing random text on crops of text-free frames, as a video processor overlays it."""

import string
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from monai_bundle.frames.pixels import Pixels
from monai_bundle.redaction.text_detector import CELL_SIZE

CROP_SIZE = 96

_ALPHABETS = (
    string.digits * 3 + "//::.-- ",
    string.digits * 3 + "//::.-- ",
    string.ascii_uppercase + string.digits + "  ,.:-",
    string.ascii_letters + "   ,.:",
    "".join(map(chr, range(0x410, 0x450))) + "    ",  # Cyrillic
    "".join(map(chr, (*range(0x4E00, 0x6000), *range(0x30A1, 0x30F7), *range(0xAC00, 0xB000)))),
)
_COLOURS = ((255, 255, 0), (0, 255, 0), (0, 255, 255), (255, 190, 0), (60, 110, 255), (0, 0, 0))


class TextSynthesiser:
    """Generates training samples. Only `cjk_font_path` needs glyphs beyond Latin and Cyrillic."""

    def __init__(
        self,
        backgrounds: Sequence[Pixels],
        font_paths: Sequence[Path],
        cjk_font_path: Path,
        seed: int,
    ) -> None:
        self._backgrounds, self._font_paths = backgrounds, [*font_paths, cjk_font_path]
        self._rng = np.random.default_rng(seed)

    def generate_sample(self) -> tuple[Pixels, np.ndarray]:
        """Return a crop of CROP_SIZE pixels a side, and the fraction of text in each cell."""
        rng = self._rng
        image, target = self._crop_background(), np.zeros((CROP_SIZE, CROP_SIZE), np.float32)
        if rng.random() < 0.6:
            alpha = self._draw_lines(target)[..., None]
            if rng.random() < 0.3:  # an outline or a shadow
                outline = cv2.dilate(alpha, np.ones(rng.integers(2, 4, 2), np.uint8))[..., None]
                image *= 1 - outline * rng.uniform(0.4, 1)
            is_grey = rng.random() < 0.75
            colour = (
                rng.uniform(175, 255) + rng.normal(0, 6, 3) if is_grey else rng.choice(_COLOURS)
            )
            image += alpha * rng.uniform(0.6, 1) * (colour - image)
        cell_count = CROP_SIZE // CELL_SIZE
        cells = cv2.resize(target, (cell_count, cell_count), interpolation=cv2.INTER_AREA)
        return self._degrade_image(image), cells

    def _crop_background(self) -> np.ndarray:
        rng = self._rng
        source = self._backgrounds[int(rng.integers(len(self._backgrounds)))]
        side = min(int(CROP_SIZE * rng.uniform(0.5, 1.4)), *source.shape[:2])
        corners = rng.integers(0, np.subtract(source.shape[:2], side - 1), (4, 2))
        crops = [source[top : top + side, left : left + side] for top, left in corners]
        # Glare is what resembles text most, so crops with much of it are preferred.
        crop = (
            max(crops, key=lambda each: each[::2, ::2, 2].std()) if rng.random() < 0.5 else crops[0]
        )
        crop = cv2.resize(np.rot90(crop, rng.integers(4)), (CROP_SIZE, CROP_SIZE))
        image = crop * (rng.uniform(0.7, 1.3) * rng.uniform(0.85, 1.15, 3)).astype(np.float32)
        if rng.random() < 0.2:  # the border of the field of view
            rows, columns = np.ogrid[:CROP_SIZE, :CROP_SIZE]
            angle = rng.integers(8) * np.pi / 4
            distances = (columns - 48) * np.cos(angle) + (rows - 48) * np.sin(angle)
            image[distances > rng.uniform(0, 45)] = rng.uniform(0, 16)
        return np.asarray(image.clip(0, 255))

    def _draw_lines(self, target: np.ndarray) -> np.ndarray:
        """Return the opacity of one to three lines of text, and set their boxes in `target`."""
        rng = self._rng
        alphabet = _ALPHABETS[rng.integers(len(_ALPHABETS))]
        font_index = -1 if alphabet is _ALPHABETS[-1] else rng.integers(len(self._font_paths))
        size = round(np.exp(rng.uniform(np.log(9), np.log(44))))
        font = _load_font(self._font_paths[font_index], size)
        width = round(CROP_SIZE * rng.uniform(0.85, 1.7))  # most processors have condensed glyphs
        canvas, boxes = Image.new("L", (width, CROP_SIZE)), Image.new("L", (width, CROP_SIZE))
        draw, top = ImageDraw.Draw(canvas), rng.integers(-size // 3, CROP_SIZE - size * 4 // 5)
        draw.fontmode = "1" if rng.random() < 0.4 else "L"
        for _ in range(rng.integers(1, 4)):
            text = "".join(
                alphabet[i] for i in rng.integers(len(alphabet), size=rng.integers(3, 16))
            )
            position = int(rng.integers(-size, width * 3 // 5)), int(top)
            draw.text(position, text.strip(), 255, font)
            ImageDraw.Draw(boxes).rectangle(draw.textbbox(position, text.strip(), font), 1)
            top += round(size * rng.uniform(1, 2))
        size_2d = CROP_SIZE, CROP_SIZE
        target[:] = cv2.resize(np.asarray(boxes), size_2d)
        return np.asarray(cv2.resize(np.asarray(canvas), size_2d) / np.float32(255))

    def _degrade_image(self, image: np.ndarray) -> Pixels:
        rng = self._rng
        if rng.random() < 0.6:
            blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.0))
            image = blurred if rng.random() < 0.6 else image + rng.uniform(0, 2) * (image - blurred)
        parameters = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(45, 100))]
        _, encoded = cv2.imencode(
            ".jpg", image.clip(0, 255).astype(np.uint8)[..., ::-1], parameters
        )
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))


@cache
def _load_font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
