"""Contact sheets, on which a person checks exported frames for text that was missed."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from monai_bundle.core.private_files import create_private_file
from monai_bundle.frames.image_operations import limit_image_size
from monai_bundle.frames.pixels import Pixels

TILE_SIZE = 400  # at which a processor's text is still legible
_CAPTION_HEIGHT = 20
_COLUMN_COUNT, _ROW_COUNT = 6, 8


class ContactSheetWriter:
    """Writes numbered pages to `directory`, and keeps only the current page in memory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tiles: list[tuple[Image.Image, str]] = []
        self.page_count = 0

    def add_frame(self, pixels: Pixels, caption: str) -> None:
        self._tiles.append((Image.fromarray(limit_image_size(pixels, TILE_SIZE)), caption))
        if len(self._tiles) == _COLUMN_COUNT * _ROW_COUNT:
            self.flush()

    def flush(self) -> None:
        """Write the frames that are on no page yet."""
        if not self._tiles:
            return
        row_height = TILE_SIZE + _CAPTION_HEIGHT
        row_count = -(-len(self._tiles) // _COLUMN_COUNT)
        page = Image.new("RGB", (_COLUMN_COUNT * TILE_SIZE, row_count * row_height), "#303030")
        draw, font = ImageDraw.Draw(page), ImageFont.load_default(14)
        for index, (tile, caption) in enumerate(self._tiles):
            row, column = divmod(index, _COLUMN_COUNT)
            left, top = column * TILE_SIZE, row * row_height
            draw.text((left + 4, top + 2), caption, "white", font)
            page.paste(tile, (left, top + _CAPTION_HEIGHT))
        self.page_count += 1
        self._tiles.clear()
        with create_private_file(
            self._directory / f"contact-sheet-{self.page_count:03}.jpg"
        ) as file:
            page.save(file, "JPEG", quality=90)
