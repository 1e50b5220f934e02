"""Finding the image files under a directory."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from monai_bundle.core.errors import DataError
from monai_bundle.frames.dicom_file import is_dicom_file
from monai_bundle.frames.loader import RASTER_FORMATS

_IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".dcm", ".dicom"}
# Thumbnails, deleted files and snapshots of NAS systems, Windows and macOS.
_SYSTEM_NAMES = {
    "#recycle",
    "#snapshot",
    "$recycle.bin",
    "@__thumb",
    "@eadir",
    "@recently-snapshot",
    "@recycle",
    "@tmp",
    "@transcode",
    "__macosx",
    "dicomdir",
    "lost+found",
    "network trash folder",
    "recycler",
    "system volume information",
    "thumbnails",
    "~snapshot",
}


def find_images(directory: Path) -> list[Path]:
    """Return the sorted files under `directory` with image content or suffix, through symlinks.

    Hidden and system files are left out. Raises DataError for a broken link, and for a directory or
    file that cannot be read, which may hold images.
    """
    try:
        return list(_iter_images(directory, frozenset()))
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from error


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, without hidden and system ones."""
    return [
        path
        for path in sorted(directory.iterdir())
        if not (path.name.startswith(".") or path.name.casefold() in _SYSTEM_NAMES)
    ]


def _iter_images(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if (target := directory.resolve()) in ancestors:  # a link to a directory that is being listed
        return
    for path in list_entries(directory):
        if path.is_dir():
            yield from _iter_images(path, ancestors | {target})
        elif path.is_file() and _is_image_file(path):
            yield path
        elif path.is_symlink() and not path.exists():
            raise DataError(f"{path} is a link to {path.readlink()}, which does not exist.")


def _is_image_file(path: Path) -> bool:
    if path.suffix.lower() in _IMAGE_SUFFIXES or is_dicom_file(path):
        return True
    try:
        Image.open(path, formats=RASTER_FORMATS).close()
    except UnidentifiedImageError:
        return False
    return True
