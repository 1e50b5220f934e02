"""Fonts, line breaking and text drawing for the images among the result objects."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

import matplotlib
from PIL import ImageDraw, ImageFont

CJK_FONT_PATH = Path(__file__).parent / "fonts" / "wqy-microhei.ttc"
"""WenQuanYi Micro Hei: Chinese, Japanese, Korean, Latin, Greek and Cyrillic, in one weight."""

_DEJAVU_DIRECTORY = Path(matplotlib.get_data_path(), "fonts", "ttf")
_CJK_CHARACTER = re.compile("[\u1100-\u11ff\u2e80-\ud7ff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uffef]")
_ELLIPSIS = "…"
_LINE_SPACING = 1.3


@dataclass(frozen=True)
class Paragraph:
    """Lines of text in one font."""

    lines: list[str]
    font: ImageFont.FreeTypeFont

    @property
    def line_height(self) -> int:
        return round(_LINE_SPACING * self.font.size)

    @property
    def height(self) -> int:
        return self.line_height * len(self.lines)

    def draw(self, draw: ImageDraw.ImageDraw, x: int, y: int, colour: str) -> int:
        """Draw the lines downwards from (x, y), and return the y coordinate below the last."""
        for index, line in enumerate(self.lines):
            draw.text((x, y + index * self.line_height), line, colour, self.font)
        return y + self.height


def layout_paragraph(
    text: str, size: int, width: int, *, bold: bool = False, max_lines: int | None = None
) -> Paragraph:
    """Return `text` in a font of `size` pixels, in lines of at most `width` pixels.

    Text beyond `max_lines` is replaced by an ellipsis. Text with CJK characters is never bold.
    """
    font = _select_font(text, size, bold=bold)
    remaining_lines = _iter_lines(text, font, width)
    lines = list(islice(remaining_lines, max_lines))
    if next(remaining_lines, None) is not None:
        length = _count_fitting_characters(lines[-1], font, width - font.getlength(_ELLIPSIS))
        lines[-1] = lines[-1][:length] + _ELLIPSIS
    return Paragraph(lines, font)


def _iter_lines(text: str, font: ImageFont.FreeTypeFont, width: int) -> Iterator[str]:
    """Yield the lines of `text`, broken between words, or within one that exceeds `width`."""
    space_width = font.getlength(" ")
    line, line_width = "", 0.0
    for word in text.split():
        word_width = font.getlength(word)
        if line and width < line_width + space_width + word_width and word_width <= width:
            yield line
            line = ""
        line_width = line_width + space_width + word_width if line else word_width
        line = f"{line} {word}" if line else word
        if word_width > width:
            while (length := _count_fitting_characters(line, font, width)) < len(line):
                yield line[:length]
                line = line[length:].lstrip()
            line_width = font.getlength(line)
    if line:
        yield line


def _count_fitting_characters(text: str, font: ImageFont.FreeTypeFont, width: float) -> int:
    """Return the length of the longest prefix of `text` that fits `width`, and at least 1."""
    lengths = range(1, min(len(text), int(width)) + 1)
    return max(1, bisect_right(lengths, width, key=lambda length: font.getlength(text[:length])))


def _select_font(text: str, size: int, *, bold: bool) -> ImageFont.FreeTypeFont:
    """Return the CJK font if `text` needs it, or else DejaVu Sans, which has Arabic and Hebrew."""
    if _CJK_CHARACTER.search(text):
        return _load_font(CJK_FONT_PATH, size, ImageFont.Layout.BASIC)
    path = _DEJAVU_DIRECTORY / ("DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf")
    # None selects Raqm where it is installed, which is slower but lays out right-to-left scripts.
    return _load_font(path, size, ImageFont.Layout.BASIC if text.isascii() else None)


@cache
def _load_font(path: Path, size: int, layout: ImageFont.Layout | None) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size, layout_engine=layout)
